"""The input size at each training iteration."""

import math
from statistics import fmean

from numpy.random import default_rng

from ..cfg import Config
from .augment import sample_scale_factor

SCALE_STREAM = 1  # This module's stream of the run's seed. The loader has the others.
RESIZE_END_FRACTION = 0.75  # of the run
MIN_PROGRESSIVE_SIDE = 160  # pixels a side


def get_input_size(config: Config, seed: int, iteration: int) -> tuple[int, int]:
    """Return the input (width, height) at `iteration` of a run of `config` with `seed`."""
    return apply_progressive_resize(config, scale_input_size(config, sample_scale(config, seed, iteration)), iteration)


def get_max_input_size(config: Config) -> tuple[int, int]:
    """Return the largest input (width, height) of a run of `config`."""
    return scale_input_size(config, sample_scale(config, 0, 0))


def sample_scale(config: Config, seed: int, iteration: int) -> float | None:
    """Darknet's `random`: a new scale every 10 iterations, and the maximum at the start and the end of the run."""
    if not (setting := config.last_head.random):
        return None
    max_scale = 1.4 if setting == 1 else setting
    period = iteration // 10
    is_random = 0 < period * 10 <= config.net.max_batches - 100
    return sample_scale_factor(max_scale, default_rng((seed, SCALE_STREAM, period))) if is_random else max_scale


def scale_input_size(config: Config, factor: float | None) -> tuple[int, int]:
    net = config.net
    step = math.lcm(config.net.resize_step, config.stride)
    if factor is None:
        return net.width, net.height
    width, height = (int(factor * side / step + 1.5) * step for side in (net.width, net.height))
    return (net.width, net.height) if factor < 1 and (width > net.width or height > net.height) else (width, height)


def apply_progressive_resize(config: Config, size: tuple[int, int], iteration: int) -> tuple[int, int]:
    """Shrink `size` for an early `iteration`, as `grow_from` requests. Small inputs train as well early on."""
    net = config.net
    step = config.stride
    factor = net.grow_from + (1 - net.grow_from) * iteration / (RESIZE_END_FRACTION * net.max_batches or 1)
    width, height = (min(max(round(max(factor * side, MIN_PROGRESSIVE_SIDE) / step), 1) * step, side) for side in size)
    return size if factor >= 1 else (width, height)


def compute_mean_area(config: Config, iterations: range) -> float:
    """Return the mean input area over `iterations` under progressive resizing, as a fraction of the full area."""
    full_size = config.net.width, config.net.height
    return fmean(
        math.prod(apply_progressive_resize(config, full_size, iteration))
        for iteration in iterations[:: len(iterations) // 100 + 1]
    ) / math.prod(full_size)
