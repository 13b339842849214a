"""The Triton kernels of `norm_act`, `norm_act_backward` and `add_mean_patch`, whose references define the arguments.

An activation in channels-last order is a matrix of `row_count` rows by `channel_count` columns. Each direction reads
it twice: one kernel sums the columns into `workspace`, and the next applies the result. All arithmetic is in float32.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .activations import SELU_ALPHA, SELU_SCALE
from .mean_patch import count_outputs
from .norm_act import MAX_GRADIENT_RATIO, Mode

TILE_SIZE = 2048  # elements that a program loads at a time
MAX_SUM_PROGRAMS = 528  # More would queue on the atomic additions.
MAX_APPLY_PROGRAMS = 2112

BATCH, MERGED, DARKNET, FIXED = (constexpr(int(mode)) for mode in Mode)
ELU_ALPHA, ELU_SCALE = constexpr(SELU_ALPHA), constexpr(SELU_SCALE)
MAX_RATIO = constexpr(MAX_GRADIENT_RATIO)

Pair = tuple[tensor, tensor]  # Quoted where it is used, since Triton would take it for a global of the kernel.


@triton.jit
def compute_activation(z: tensor, NAME: constexpr) -> "Pair":
    """Return the activation of `z` and its derivative."""
    if NAME == "mish":
        e = tl.exp(tl.minimum(z, 20.0))
        n = e * (e + 2)
        r = 1 / (n + 2)
        y, slope = z * (n * r), n * r + 4 * z * (e * r) * ((e + 1) * r)
    elif NAME == "swish":
        s = tl.sigmoid(z)
        y, slope = z * s, s * (1 + z * (1 - s))
    elif NAME == "gelu":
        s = tl.sigmoid(1.5957691216057308 * z * (1 + 0.044715 * z * z))
        y, slope = z * s, s * (1 + z * (1 - s) * 1.5957691216057308 * (1 + 0.134145 * z * z))
    elif NAME == "logistic":
        y = tl.sigmoid(z)
        slope = y * (1 - y)
    elif NAME == "tanh":
        y = 2 * tl.sigmoid(2 * z) - 1
        slope = 1 - y * y
    elif NAME == "elu" or NAME == "selu":
        alpha, scale = (ELU_ALPHA if NAME == "selu" else 1.0), (ELU_SCALE if NAME == "selu" else 1.0)
        e = tl.exp(tl.minimum(z, 0.0)) * alpha
        y, slope = tl.where(z <= 0, e - alpha, z) * scale, tl.where(z <= 0, e, 1.0) * scale
    elif NAME == "relu6":
        y, slope = tl.where(z <= 0, 0.0, tl.where(z >= 6, 6.0, z)), tl.where((z > 0) & (z < 6), 1.0, 0.0)
    else:
        tl.static_assert(NAME == "leaky" or NAME == "relu" or NAME == "linear")
        slope = tl.where(z > 0, 1.0, 0.1 if NAME == "leaky" else (0.0 if NAME == "relu" else 1.0))
        y = z * slope
    return y, slope


@triton.jit
def get_channels(channel_count: int, COLUMNS: constexpr) -> "Pair":
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return channels, channels < channel_count


@triton.jit
def locate_tile(start: int, row_count: int, stride: int, channels: tensor, mask: tensor, ROWS: constexpr) -> "Pair":
    """Return the offsets and the mask of the tile at row `start`. Offsets can exceed 2³¹."""
    rows = tl.arange(0, ROWS)[:, None]
    offsets = tl.cast(start, tl.int64) * stride + (rows * stride + channels[None, :])
    return offsets, (start + rows < row_count) & mask[None, :]


@triton.jit
def load_pair(pointers: tensor, stride: int, mask: tensor) -> "Pair":
    return tl.load(pointers, mask, 0.0), tl.load(pointers + stride, mask, 0.0)


@triton.jit
def store_pair(pointers: tensor, stride: int, mask: tensor, first: tensor, second: tensor) -> None:
    tl.store(pointers, first, mask)
    tl.store(pointers + stride, second, mask)


@triton.jit
def add_column_sums(pointers: tensor, stride: int, mask: tensor, first: tensor, second: tensor) -> None:
    tl.atomic_add(pointers, tl.sum(first, 0), mask, sem="relaxed")
    tl.atomic_add(pointers + stride, tl.sum(second, 0), mask, sem="relaxed")


@triton.jit(do_not_specialize=["sums_stride", "row_count"])
def sum_moments(
    x: tensor, sums: tensor, sums_stride: int, row_count: int, channel_count: int, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    channels, mask = get_channels(channel_count, COLUMNS)
    shift = tl.load(x + channels, mask, 0.0).to(tl.float32)  # Shifted sums do not cancel at mean 300, deviation 1.
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        offsets, valid = locate_tile(start, row_count, channel_count, channels, mask, ROWS)
        shifted = tl.where(valid, tl.load(x + offsets, valid).to(tl.float32) - shift[None, :], 0.0)
        total += shifted
        squares += shifted * shifted
    add_column_sums(sums + channels, sums_stride, mask, total, squares)


@triton.jit(do_not_specialize=["sums_stride", "row_count"])
def apply_forward(
    x: tensor, y: tensor, weight: tensor, bias: tensor, prior_mean: tensor, prior_variance: tensor,
    running_mean: tensor, running_var: tensor, fraction: tensor, statistics: tensor, sums: tensor,
    sums_stride: int, row_count: int, channel_count: int, momentum: float, eps: float,
    MODE: constexpr, ACTIVATION: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    channels, mask = get_channels(channel_count, COLUMNS)
    correction = 1.0 / tl.maximum(row_count - 1, 1)
    if MODE == FIXED:
        batch_mean = tl.load(prior_mean + channels, mask, 0.0)
        batch_variance = tl.load(prior_variance + channels, mask, 0.0)
    else:
        total, squares = load_pair(sums + channels, sums_stride, mask)
        shifted_mean = total / row_count
        batch_mean = tl.load(x + channels, mask, 0.0).to(tl.float32) + shifted_mean
        batch_variance = tl.maximum(squares / row_count - shifted_mean * shifted_mean, 0.0)
    if MODE == DARKNET:
        batch_variance += (batch_variance + batch_mean * batch_mean) * correction
    mean, variance = batch_mean, batch_variance
    if fraction is not None:
        s = tl.load(fraction)
        difference = batch_mean - tl.load(prior_mean + channels, mask, 0.0)
        mean -= (1 - s) * difference
        variance = s * variance + (1 - s) * (
            tl.load(prior_variance + channels, mask, 0.0) + s * difference * difference
        )
    inverse_std = tl.rsqrt(variance + eps)
    if tl.program_id(0) == 0:
        store_pair(statistics + channels, channel_count, mask, batch_mean, batch_variance)
        store_pair(statistics + 2 * channel_count + channels, channel_count, mask, mean, variance)
        tl.store(statistics + 4 * channel_count + channels, inverse_std, mask)
        if momentum > 0:
            estimate = variance * (1 + correction) if MODE == BATCH else variance
            old_mean = tl.load(running_mean + channels, mask)
            old_variance = tl.load(running_var + channels, mask)
            tl.debug_barrier()  # Several threads load each channel, and one stores it.
            tl.store(running_mean + channels, old_mean + momentum * (mean - old_mean), mask)
            tl.store(running_var + channels, old_variance + momentum * (estimate - old_variance), mask)
    gain = tl.load(weight + channels, mask, 0.0) * inverse_std
    shift = tl.load(bias + channels, mask, 0.0)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        offsets, valid = locate_tile(start, row_count, channel_count, channels, mask, ROWS)
        z = (tl.load(x + offsets, valid, 0.0).to(tl.float32) - mean[None, :]) * gain[None, :] + shift[None, :]
        tl.store(y + offsets, compute_activation(z, ACTIVATION)[0], valid)


@triton.jit
def compute_norm(sums: tensor, stride: int, channel_count: int) -> tensor:
    squares = tl.zeros((512,), tl.float32)
    for start in range(0, channel_count, 512):
        channels = start + tl.arange(0, 512)
        first, second = load_pair(sums + channels, stride, channels < channel_count)
        squares += first * first + second * second
    return tl.sqrt(tl.sum(squares))


@triton.jit(do_not_specialize=["sums_stride", "ema_stride", "row_count"])
def run_backward(
    x: tensor, dy: tensor, dx: tensor, weight: tensor, bias: tensor, statistics: tensor, ema: tensor,
    fraction: tensor, gradients: tensor, sums: tensor,
    sums_stride: int, ema_stride: int, dy_stride: int, row_count: int, channel_count: int,
    IS_FIXED: constexpr, ACTIVATION: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Without `dx`, add to `sums`. With it, read them and write `dx` and `gradients`."""
    channels, mask = get_channels(channel_count, COLUMNS)
    gamma = tl.load(weight + channels, mask, 0.0)
    beta = tl.load(bias + channels, mask, 0.0)
    mean, inverse_std = load_pair(statistics + 2 * channel_count + channels, 2 * channel_count, mask)
    gain = gamma * inverse_std
    if dx is None:
        gamma_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        beta_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    else:
        d_gamma, d_beta = load_pair(sums + channels, sums_stride, mask)
        writes = channels < tl.where(tl.program_id(0) == 0, channel_count, 0)
        store_pair(gradients + channels, channel_count, writes, d_gamma, d_beta)
        s = 0.0 if IS_FIXED else 1.0
        if fraction is not None:
            s = tl.load(fraction)
        applied_gamma, applied_beta = s * d_gamma, s * d_beta
        if ema is not None:
            norm, ema_norm = compute_norm(sums, sums_stride, channel_count), tl.load(ema + 2 * ema_stride)
            ratio = (1 - s) * tl.where(norm < MAX_RATIO * ema_norm, norm / tl.maximum(ema_norm, 1e-30), MAX_RATIO)
            ema_gamma, ema_beta = load_pair(ema + channels, ema_stride, mask)
            applied_gamma += ratio * ema_gamma
            applied_beta += ratio * ema_beta
            tl.store(gradients + 2 * channel_count + channels, norm, writes)
            batch_mean, batch_variance = load_pair(statistics + channels, channel_count, mask)
            offset = (batch_mean - mean) * inverse_std
            subtracted = applied_beta + applied_gamma * offset
            total = gain * (d_beta - subtracted)
            product = d_gamma - applied_gamma * batch_variance * inverse_std * inverse_std - offset * subtracted
            product = gamma * product + total * mean
            store_pair(gradients + 3 * channel_count + channels, channel_count, writes, product, total)
        applied_gamma, applied_beta = applied_gamma / row_count, applied_beta / row_count
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        offsets, valid = locate_tile(start, row_count, channel_count, channels, mask, ROWS)
        x_hat = (tl.load(x + offsets, valid, 0.0).to(tl.float32) - mean[None, :]) * inverse_std[None, :]
        dz = tl.load(dy + locate_tile(start, row_count, dy_stride, channels, mask, ROWS)[0], valid, 0.0).to(tl.float32)
        dz *= compute_activation(x_hat * gamma[None, :] + beta[None, :], ACTIVATION)[1]
        if dx is None:
            gamma_sums += dz * x_hat
            beta_sums += dz
        else:
            tl.store(dx + offsets, (dz - applied_beta[None, :] - x_hat * applied_gamma[None, :]) * gain[None, :], valid)
    if dx is None:
        add_column_sums(sums + channels, sums_stride, mask, gamma_sums, beta_sums)


@triton.jit
def is_read(
    position: tensor, tap: int, output_count: int, STRIDE: constexpr, PADDING: constexpr, DILATION: constexpr
) -> tensor:
    offset = position + PADDING - tap * DILATION
    return (offset >= 0) & (offset < output_count * STRIDE) & (offset % STRIDE == 0)


@triton.jit(do_not_specialize=["height", "width", "output_height", "output_width"])
def sum_patches(
    inputs: tensor, out: tensor, scale: float,
    height: int, width: int, output_height: int, output_width: int, channel_count: int,
    SIZE: constexpr, STRIDE: constexpr, PADDING: constexpr, DILATION: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """A program sums one image row for one horizontal tap, and adds that to the vertical taps that read the row."""
    channels, mask = get_channels(channel_count, COLUMNS)
    line, tap_x = tl.program_id(0) // SIZE, tl.program_id(0) % SIZE
    inputs += tl.cast(line, tl.int64) * width * channel_count
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, ROWS):
        offsets, valid = locate_tile(start, width, channel_count, channels, mask, ROWS)
        valid &= is_read(start + tl.arange(0, ROWS), tap_x, output_width, STRIDE, PADDING, DILATION)[:, None]
        total += tl.load(inputs + offsets, valid, 0.0).to(tl.float32)
    mean = tl.sum(total, 0) * scale
    for tap_y in tl.static_range(SIZE):
        if is_read(line % height, tap_y, output_height, STRIDE, PADDING, DILATION):
            tl.atomic_add(out + (tap_y * SIZE + tap_x) * channel_count + channels, mean, mask, sem="relaxed")


def plan_launch(row_count: int, channel_count: int, max_programs: int) -> tuple[tuple[int, int], dict[str, Any]]:
    """Return the grid and the tile's shape. There are only two shapes, since each is compiled on first use."""
    columns = 64 if channel_count % 64 == 0 else 32
    rows, column_blocks = TILE_SIZE // columns, triton.cdiv(channel_count, columns)
    row_blocks = min(triton.cdiv(row_count, rows), max(max_programs // column_blocks, 1))
    return (row_blocks, column_blocks), {"ROWS": rows, "COLUMNS": columns, "enable_fp_fusion": True}


def norm_act(
    x: Tensor, weight: Tensor, bias: Tensor, prior_mean: Tensor, prior_variance: Tensor, running_mean: Tensor,
    running_var: Tensor, fraction: Tensor | None, workspace: Tensor, mode: int, activation: str, momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x = x.contiguous(memory_format=torch.channels_last)
    y, statistics = torch.empty_like(x), weight.new_empty(5, len(weight))
    shape = x.numel() // len(weight), len(weight)
    if mode != Mode.FIXED:
        grid, tile = plan_launch(*shape, MAX_SUM_PROGRAMS)
        sum_moments[grid](x, workspace, workspace.stride(0), *shape, **tile)
    grid, tile = plan_launch(*shape, MAX_APPLY_PROGRAMS)
    apply_forward[grid](
        x, y, weight, bias, prior_mean, prior_variance, running_mean, running_var, fraction, statistics, workspace,
        workspace.stride(0), *shape, momentum, eps, mode, activation, **tile,
    )  # fmt: skip
    return y, statistics


def norm_act_backward(
    dy: Tensor, x: Tensor, _y: Tensor | None, weight: Tensor, bias: Tensor, statistics: Tensor,
    gradient_ema: Tensor | None, fraction: Tensor | None, workspace: Tensor, mode: int, activation: str, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x = x.contiguous(memory_format=torch.channels_last)
    shape = x.numel() // len(weight), len(weight)
    dy = dy.permute(0, 2, 3, 1).reshape(shape)  # a view, also of a slice of a concatenation
    dy = dy if dy.stride(1) == 1 else dy.contiguous()
    dx, gradients = torch.empty_like(x), weight.new_empty(2 if gradient_ema is None else 5, len(weight))
    sizes = workspace.stride(0), 0 if gradient_ema is None else gradient_ema.stride(0), dy.stride(0), *shape
    grid, tile = plan_launch(*shape, MAX_SUM_PROGRAMS)
    run_backward[grid](
        x, dy, None, weight, bias, statistics, None, None, None, workspace, *sizes, False, activation, **tile
    )
    grid, tile = plan_launch(*shape, MAX_APPLY_PROGRAMS)
    run_backward[grid](
        x, dy, dx, weight, bias, statistics, gradient_ema, None if mode == Mode.DARKNET else fraction, gradients,
        workspace, *sizes, mode == Mode.FIXED, activation, **tile,
    )  # fmt: skip
    return dx, gradients


def add_mean_patch(inputs: Tensor, out: Tensor, *geometry: Sequence[int]) -> None:
    """The geometry must be the same along both axes, as it is in a cfg."""
    image_count, channel_count, height, width = inputs.shape
    (axis,) = set(zip(*geometry, strict=True))
    output_height, output_width = count_outputs(height, *axis), count_outputs(width, *axis)
    (_, column_blocks), tile = plan_launch(width, channel_count, 1)
    sum_patches[image_count * height * axis[0], column_blocks](
        inputs.contiguous(memory_format=torch.channels_last), out, 1 / (image_count * output_height * output_width),
        height, width, output_height, output_width, channel_count, *axis, **tile,
    )  # fmt: skip
