"""Fitting a training into the GPU's memory. The batch never changes, only its subdivisions."""

from bisect import bisect_left

import torch

from ...cfg import Config
from ...cfg.overrides import override_batch, override_net, override_size, resolve_norm
from ...data.loader import MiniBatch
from ...data.multiscale import get_max_input_size
from ...models.norm import Phase
from ...utils.errors import InputError
from ...utils.logging import log_message
from .trainer import Trainer

TARGET_ROW_COUNT = 64


def round_up_subdivisions(batch: int, world_size: int, minimum: int) -> int | None:
    """Return the fewest subdivisions, from `minimum` on, that divide `batch` and that `world_size` divides."""
    return next((count for count in range(minimum, batch + 1) if batch % count == 0 == count % world_size), None)


def set_subdivisions(trainer: Trainer, subdivisions: int) -> None:
    """Continue with `subdivisions`. Where plain BN would then fail, fall back to CmBN."""
    requested = override_batch(trainer.network.config, None, subdivisions)
    config = resolve_norm(requested, None)
    if config.net.norm != requested.net.norm:
        hint = "--norm bn, or norm=bn in [net], keeps BN"
        log_message(f"Plain BN fails at a mini-batch of {config.net.mini_batch}, so this run uses cmbn. {hint}.")
    if config.net != trainer.net:
        trainer.set_config(config)


def fits_in_memory(trainer: Trainer, config: Config, mini_batch_count: int | None = None) -> bool:
    """Try a step at the largest size that `config` will draw, in the phase that takes the most memory."""
    net, (width, height) = config.net, get_max_input_size(config)
    images = torch.zeros(net.mini_batch, height, width, net.channels, dtype=torch.uint8)
    mini_batch = MiniBatch(images, torch.zeros(net.mini_batch, TARGET_ROW_COUNT, 5))
    settings = trainer.get_settings(net.max_batches)._replace(phase=Phase.ACCUMULATE)
    repeat_count = 2 if trainer.runner.graphs else 1  # Both kinds of pass, eagerly and then in the graphs' pool
    try:
        for _ in range(repeat_count):
            with trainer.dry_run_step(settings, [mini_batch] * (mini_batch_count or repeat_count)):
                pass
    except torch.OutOfMemoryError:
        return False
    return True


def find_subdivisions(trainer: Trainer, has_failed: bool = False) -> None:
    """Raise subdivisions, and at one image turn recomputing on, until a step fits.

    `has_failed` says that a step has just run out of memory.
    """
    distributed, before = trainer.distributed, (trainer.net.subdivisions, trainer.recompute)
    while has_failed or not all(distributed.all_gather(fits_in_memory(trainer, trainer.network.config))):
        has_failed, net = False, trainer.net
        trainer.runner.release_memory()
        if subdivisions := round_up_subdivisions(net.batch, distributed.world_size, net.subdivisions + 1):
            set_subdivisions(trainer, subdivisions)
        elif not trainer.recompute:
            trainer.recompute = True
        else:
            raise InputError(format_memory_error(trainer))
    config, count = trainer.network.config, trainer.net.subdivisions // distributed.world_size
    if trainer.schedule.method.is_exact and not all(distributed.all_gather(fits_in_memory(trainer, config, count))):
        log_message(
            f"The pass of cmbn-exact over batch={config.net.batch} does not fit in memory, so this run uses cmbn."
        )
        trainer.set_config(override_net(config, norm="cmbn"))
    if before != (trainer.net.subdivisions, trainer.recompute):
        net, flag = trainer.net, ", with --recompute" * trainer.recompute
        log_message(f"To fit in memory, this uses subdivisions={net.subdivisions}: {net.mini_batch} at a time{flag}.")


def format_memory_error(trainer: Trainer) -> str:
    config = trainer.network.config
    net, stride = config.net, config.stride
    longer = max(net.width, net.height)
    widths, heights = (
        [max(round(length * side / longer / stride), 1) * stride for side in range(stride, longer, stride)]
        for length in (net.width, net.height)
    )
    sizes = list(zip(widths, heights, strict=True))
    count = bisect_left(sizes, True, key=lambda size: not fits_in_memory(trainer, override_size(config, size)))
    fix = "The largest size that fits is --img-size {}x{}.".format(*sizes[count - 1]) if count else "No size fits."
    return (
        f"The GPU is out of memory at {net.width}x{net.height}, even one image at a time with --recompute. {fix} "
        "Otherwise use a smaller network, or close other programs that use the GPU."
    )
