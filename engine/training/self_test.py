"""Choosing the fastest backend that works, since the fast path will meet GPUs that it was never tested on."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ...cfg import Config, parse_config
from ...cfg.heads import Region
from ...cfg.layers import Convolutional, Dropout
from ...data.loader import MiniBatch
from ...models.network import Network
from ...models.norm import Phase
from ...utils.logging import log_message
from .step import Backend
from .trainer import Trainer

PROBE_SIDE = 128  # pixels, at least
PROBE_NOISE = 4  # gray levels. Its effect bounds that of rounding, however much the network amplifies both.
MIN_TOLERANCE = 0.05
SHALLOW_SIDE, SHALLOW_STEP_COUNT = 64, 7
GRADIENT_SAMPLE_SIZE = 2**20

Batch = Sequence[MiniBatch]


class MismatchError(Exception):
    pass


def find_unsupported_option(config: Config) -> str | None:
    """Return the first cfg option that depends on `iteration` or the CPU RNG and so prevents capture, or None."""
    layers = [node.layer for node in config.nodes]
    options = {
        "adversarial_lr": config.net.adversarial_lr,
        "dropblock": any(isinstance(layer, Dropout) and layer.dropblock for layer in layers),
        "[region]": any(isinstance(layer, Region) for layer in layers),
    }
    return next((name for name, is_present in options.items() if is_present), None)


def list_backends(config: Config, device: torch.device, cuda_graphs: bool) -> list[Backend]:
    """Return the backends to try on `device`, fastest first. The last is the eager reference."""
    if device.type != "cuda":
        return [Backend()]
    if cuda_graphs and (option := find_unsupported_option(config)):
        log_message(f"{option} cannot be captured in a CUDA graph, so this run launches its kernels one by one.")
        cuda_graphs = False
    backends = [Backend(True, cuda_graphs), Backend(False, cuda_graphs), Backend()]
    if not find_spec("triton"):
        log_message(
            "Triton is not installed, so the norm layers use torch's kernels. On Windows: pip install triton-windows"
        )
        del backends[0]
    return list(dict.fromkeys(backends))


def describe_backend(backend: Backend) -> str:
    kernels = "Triton" if backend.use_triton else "torch"
    return f"{kernels} kernels {'with' if backend.use_graphs else 'without'} CUDA graphs"


def verify_backend(trainer: Trainer) -> None:
    """Raise `MismatchError` unless the trainer's backend agrees with the eager reference on random images.

    A deep network amplifies rounding until only gross errors show, so a shallow one is also trained for a few steps.
    """
    if (backend := trainer.runner.backend) == Backend():
        return
    shallow = build_shallow_config(trainer.network.config)
    compare_backends(partial(train_shallow_network, trainer, shallow), backend, shallow)
    try:
        compare_backends(partial(run_dry_step, trainer), backend, trainer.network.config)
    finally:
        trainer.runner.set_backend(backend)


def compare_backends(probe: Callable[[Backend, Batch], dict[str, Tensor]], backend: Backend, config: Config) -> None:
    batch, noisy_batch = generate_probe_batches(config)
    actual, expected, perturbed = probe(backend, batch), probe(Backend(), batch), probe(Backend(), noisy_batch)
    for name, reference in expected.items():
        error, noise = (float((each[name] - reference).norm() / reference.norm()) for each in (actual, perturbed))
        # A reference that is not finite proves nothing. The loss scaler deals with that.
        if math.isfinite(noise) and not error <= MIN_TOLERANCE + 2 * noise:
            raise MismatchError(f"the {name} differs from the reference by {error:.0%}")


def build_shallow_config(config: Config) -> Config:
    """Return a small network with the optimizer, the norm methods and the activations of `config`."""
    layers = (node.layer for node in config.nodes if isinstance(node.layer, Convolutional) and node.layer.norm)
    kinds = {(layer.activation, 2 if layer.norm == "cmbn" else 1) for layer in layers}
    convolution = "[convolutional]\nfilters=32\nsize=3\nstride=2\npad=1\nactivation={}\nbatch_normalize={}\n"
    body = "".join(convolution.format(*kind) for kind in [("linear", 2), *sorted(kinds)[:4]])
    head = "[convolutional]\nfilters=6\nactivation=linear\n[yolo]\nclasses=1\nanchors=16,16\n"
    size = {"width": SHALLOW_SIDE, "height": SHALLOW_SIDE}
    # The learning rate rises steeply, so that one which a graph had captured as a constant would show.
    schedule = {"max_batches": 1000, "burn_in": SHALLOW_STEP_COUNT, "power": 16, "learning_rate": 1e-4}
    net = config.net_section.override_options(**size, **schedule, norm_burn_in=0, ema_alpha=None, adversarial_lr=None)
    return parse_config(f"{net.format_text()}\n{body}{head}", "the self-test")


def train_shallow_network(trainer: Trainer, config: Config, backend: Backend, batch: Batch) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = Network(config)
        network.initialize_weights()
    probe = Trainer(network, trainer.device, trainer.precision, trainer.recompute)
    probe.runner.set_backend(backend)
    start = probe.runner.parameters.data.clone()
    for iteration in range(1, SHALLOW_STEP_COUNT + 1):
        probe.train_step(iteration, batch)
    return read_results(probe) | {"weight change": (probe.runner.parameters.data - start).cpu()}


def generate_probe_batches(config: Config) -> tuple[list[MiniBatch], list[MiniBatch]]:
    """Return two mini-batches with one box in each image, and the same with noise."""
    generator, net = torch.Generator().manual_seed(0), config.net
    side = min(math.ceil(PROBE_SIDE / config.stride) * config.stride, net.width, net.height)
    shape = 2, net.mini_batch, side, side, net.channels
    images = torch.randint(PROBE_NOISE, 256 - PROBE_NOISE, shape, generator=generator)
    noisy_images = images + torch.randint(-PROBE_NOISE, PROBE_NOISE + 1, shape, generator=generator)
    targets = torch.tensor([0, 0.4, 0.6, 0.3, 0.4]).repeat(net.mini_batch, 1, 1)
    batch, noisy_batch = ([MiniBatch(each.byte(), targets) for each in pixels] for pixels in (images, noisy_images))
    return batch, noisy_batch


def run_dry_step(trainer: Trainer, backend: Backend, batch: Batch) -> dict[str, Tensor]:
    trainer.runner.set_backend(backend)
    settings = trainer.get_settings(trainer.net.max_batches)._replace(phase=Phase.ACCUMULATE, loss_scale=1.0)
    for _ in range(1 + backend.use_graphs):  # The second time, every graph is replayed.
        with trainer.dry_run_step(settings, batch):
            results = read_results(trainer)
    return results


def read_results(trainer: Trainer) -> dict[str, Tensor]:
    runner, gradient = trainer.runner, trainer.runner.parameters.gradient
    results = {"loss": runner.totals[:1], "gradient": gradient[:: len(gradient) // GRADIENT_SAMPLE_SIZE | 1]}
    if statistics := runner.norm.running_statistics:
        results["running mean"] = torch.cat(statistics[::2])
    return {name: value.to("cpu", torch.float64) for name, value in results.items()}
