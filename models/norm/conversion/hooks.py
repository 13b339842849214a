"""Detecting, from inside a user's training loop, each layer's source and each weight update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..source_layer import SourceLayer

# A subclass with its own forward pass, such as one that standardizes its weight, is no plain <W, p>.
PLAIN_FORWARDS = {kind.forward for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)}

sources = WeakIdKeyDictionary()
optimizer_step_count = 0


def is_supported_source(module: nn.Module) -> bool:
    return type(module).forward in PLAIN_FORWARDS and "weight" in module._parameters


def record_source_hook(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """A forward hook. In evaluation it leaves a compiled graph whole."""
    if layer.training:
        record_source(layer, inputs, output)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def record_source(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    if inputs and output.ndim == layer.weight.ndim and not torch.is_inference_mode_enabled():
        sources[output] = SourceLayer(layer), inputs[0], output._version


def pop_source(x: Tensor) -> tuple[SourceLayer, Tensor] | tuple[None, None]:
    """Return the layer whose unmodified output `x` is, and that layer's input."""
    source, inputs, version = sources.pop(x, (None, None, None))
    return (source, inputs) if version == x._version else (None, None)


def count_optimizer_step(*_: object) -> None:
    global optimizer_step_count
    optimizer_step_count += 1


# Fused optimizers change a tensor without incrementing its version.
register_optimizer_step_post_hook(count_optimizer_step)


@dataclass
class UpdateDetector:
    versions: tuple[int, ...] | None = None
    values: list[Tensor] | None = None

    def has_changed(self, parameters: Sequence[Tensor]) -> bool:
        """Return whether `parameters` were updated since the last call. The first call returns True."""
        versions = (optimizer_step_count, *(parameter._version for parameter in parameters))
        if self.versions and versions != self.versions:
            self.versions, self.values = versions, None
            return True
        if self.versions and self.values is None:
            return False
        # A loop that writes to `.data` changes no version. Until one changes, compare values, which waits for a GPU.
        values = [parameter.detach()[:8].clone() for parameter in parameters if not parameter.is_meta]
        has_changed = self.values is None or not all(map(torch.equal, values, self.values))
        self.versions, self.values = versions, values
        return has_changed
