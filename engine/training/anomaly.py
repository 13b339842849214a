"""Locating the source of a NaN in training."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ...data.loader import MiniBatch
from ...models.network import Network
from .step import Backend
from .trainer import Trainer


def find_non_finite_layer(network: Network) -> int | None:
    """Return the index of the first layer of `network` with a parameter or buffer that is not finite."""
    for index, layer in enumerate(network.layers):
        if not all(value.isfinite().all() for value in (*layer.parameters(), *layer.buffers())):
            return index
    return None


def locate_first_nan(trainer: Trainer, iteration: int, batch: Sequence[MiniBatch]) -> str:
    """Describe the first value of `batch`'s step that is not finite, going forward and then backward."""
    network, locations = trainer.network, list[str]()

    def check_value(kind: str, index: int, value: Tensor) -> None:
        if not locations and not value.isfinite().all():
            locations.append(f"the {kind} of layer {index} ({network.config.nodes[index].section.origin})")

    def check_output(index: int, _layer: object, _inputs: object, output: Tensor) -> None:
        check_value("output", index, output)

    trainer.runner.set_backend(Backend())  # A graph calls no hooks.
    hooks = [layer.register_forward_hook(partial(check_output, index)) for index, layer in enumerate(network.layers)]
    try:
        with trainer.dry_run_step(trainer.get_settings(iteration), batch):
            for index, layer in reversed(list(enumerate(network.layers))):
                for gradient in (each.grad for each in layer.parameters() if each.grad is not None):
                    check_value("gradient", index, gradient)
    finally:
        for hook in hooks:
            hook.remove()
    return locations[0] if locations else "the loss"
