"""Normalization and activation as one operator, for every method that is plain BN at inference.

The caller selects the method and the phase through `mode` and the prior. `x` is (N, C, ...), with n values per channel.

    mean, variance = the moments of `x` with weight `fraction`, merged with the prior's
    y = activation(weight · (x - mean) / √(variance + eps) + bias)

With dz the gradient before the activation and d = (Σ dz·x̂, Σ dz), the backward pass needs only `x`:

    applied = fraction · d + (1 - fraction) · gradient_ema[:2] · min(‖d‖ / gradient_ema[2], MAX_GRADIENT_RATIO)
    dx = weight / σ · (dz - (applied[1] + x̂ · applied[0]) / n)

`workspace` is (2, C) zeros, in which the Triton kernels sum. They take 4-dimensional input in channels-last order.
"""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from .activations import ACTIVATIONS
from .registry import register_operator

# Unlimited, the ratio would let one outlying image multiply its own gradient at every layer, by 1e14 through yolov4.
MAX_GRADIENT_RATIO = 1.0


class Mode(IntEnum):
    BATCH = 0  # Plain BN: the moments of `x`, with their whole gradient.
    MERGED = 1
    DARKNET = 2  # MERGED, with the raw sum of squares divided by n - 1 and the whole gradient, as Darknet does it.
    FIXED = 3  # The prior alone, as a constant.


def merge_variance(variance: Tensor, mean_difference: Tensor, fraction: Tensor) -> Tensor:
    """Add the variance between the means of two sets, of which one makes up `fraction`, to `variance` in place.

    E[x²] - E[x]² would cancel to noise in a channel whose mean is far larger than its standard deviation.
    """
    part = mean_difference * fraction
    return variance.addcmul_(part, mean_difference.sub_(part))


def compute_moments(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the (2, C) mean and biased variance of `x`. BN's own reduction is ten times as fast as `var_mean`."""
    unused = x.new_zeros(2, x.shape[1], dtype=dtype)  # It only sets the result's dtype.
    return torch.stack(torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0))


def normalize(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Return weight · (x - mean) / √(variance + eps) + bias in one pass, in the dtype and layout of `x`."""
    return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]


def compute_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    prior_mean: Tensor,
    prior_variance: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    fraction: Tensor | None,
    workspace: Tensor | None,
    mode: int,
    activation: str,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Return y and (5, C) statistics: the mean and variance of `x`, those that normalized it, and 1 / σ."""
    degrees_of_freedom = max(x.numel() // x.shape[1] - 1, 1)
    if mode == Mode.FIXED:
        batch_mean, batch_variance = prior_mean, prior_variance
    else:  # One overflow must not corrupt the statistics for good.
        batch_mean, batch_variance = compute_moments(x, weight.dtype).nan_to_num_(0, 0, 0).unbind()
    if mode == Mode.DARKNET:
        batch_variance = batch_variance + batch_variance.addcmul(batch_mean, batch_mean) / degrees_of_freedom
    mean, variance = batch_mean, batch_variance
    if fraction is not None:
        mean = prior_mean.lerp(batch_mean, fraction)
        variance = merge_variance(prior_variance.lerp(batch_variance, fraction), batch_mean - prior_mean, fraction)
    if momentum:
        estimate = variance * (1 + 1 / degrees_of_freedom) if mode == Mode.BATCH else variance
        running_mean.lerp_(mean.type_as(running_mean), momentum)
        running_var.lerp_(estimate.type_as(running_var), momentum)
    y = ACTIVATIONS[activation].module.forward(normalize(x, mean, variance, weight, bias, eps))
    return y, torch.stack((batch_mean, batch_variance, mean, variance, (variance + eps).rsqrt_()))


def compute_backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    gradient_ema: Tensor | None,
    fraction: Tensor | None,
    workspace: Tensor | None,
    mode: int,
    activation: str,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Return dx and d, (2, C). With `gradient_ema`, three more rows hold ‖d‖, Σ dx·x and Σ dx.

    If the activation's gradient depends only on the sign, the output `y` can be given, to spare recomputing it.
    """
    _, _, mean, variance, inverse_std = statistics.unbind()
    if activation != "linear":
        dy = ACTIVATIONS[activation].backward(dy, normalize(x, mean, variance, weight, bias, eps) if y is None else y)
    is_plain = mode in (Mode.BATCH, Mode.DARKNET)
    dx, *sums = torch.ops.aten.native_batch_norm_backward(
        dy, x, weight, None, None, mean, inverse_std, True, eps, (is_plain, True, True)
    )
    gradients = torch.stack(sums)
    if is_plain:
        return dx, gradients
    gain = weight * inverse_std
    dy_gain = gain.to(dy.dtype).view(-1, *[1] * (x.ndim - 2))
    if fraction is None:
        return dy * dy_gain, gradients
    if gradient_ema is None:
        applied = gradients * fraction
    else:  # Scaled to this gradient's norm, the EMA follows an unknown loss scale down. A zero norm EMA turns that off.
        norm = torch.linalg.vector_norm(gradients)
        ratio = (norm / gradient_ema[2]).clamp_max_(MAX_GRADIENT_RATIO).nan_to_num_(MAX_GRADIENT_RATIO)
        applied = (gradient_ema[:2] * ratio).lerp_(gradients, fraction)
    # The small terms come first, so that rounding keeps them.
    scale, shift = (applied * gain).mul_(-x.shape[1] / x.numel()).unbind()
    dx = normalize(x, mean, variance, scale, shift, eps).addcmul_(dy, dy_gain)
    if gradient_ema is None:
        return dx, gradients
    return dx, torch.stack((*sums, norm.expand_as(gain), *sum_input_gradient(sums, applied, weight, statistics)))


def sum_input_gradient(
    sums: Sequence[Tensor], applied: Tensor, weight: Tensor, statistics: Tensor
) -> tuple[Tensor, Tensor]:
    """Return Σ dx·x and Σ dx, from the moments of `x`, without a pass over it."""
    batch_mean, batch_variance, mean, _, inverse_std = statistics.unbind()
    applied_weight, applied_bias = applied.unbind()
    offset = (batch_mean - mean).mul_(inverse_std)  # the mean of x̂
    subtracted = applied_bias.addcmul(applied_weight, offset)
    total = (sums[1] - subtracted).mul_(inverse_std).mul_(weight)
    product = sums[0].addcmul(applied_weight * batch_variance, inverse_std.square(), value=-1)
    return product.addcmul_(offset, subtracted, value=-1).mul_(weight).addcmul_(total, mean), total


norm_act = register_operator(
    "norm_act(bool use_triton, Tensor x, Tensor weight, Tensor bias, Tensor prior_mean, Tensor prior_variance, "
    "Tensor(a!) running_mean, Tensor(b!) running_var, Tensor? fraction, Tensor(c!)? workspace, int mode, "
    "str activation, float momentum, float eps) -> (Tensor, Tensor)",
    compute_forward,
    lambda x, weight, *_: (torch.empty_like(x), weight.new_empty(5, len(weight))),
)
norm_act_backward = register_operator(
    "norm_act_backward(bool use_triton, Tensor dy, Tensor x, Tensor? y, Tensor weight, Tensor bias, "
    "Tensor statistics, Tensor? gradient_ema, Tensor? fraction, Tensor(a!)? workspace, int mode, "
    "str activation, float eps) -> (Tensor, Tensor)",
    compute_backward,
    lambda _dy, x, _y, weight, _bias, _statistics, ema, *_: (
        torch.empty_like(x),
        x.new_empty(2 if ema is None else 5, len(weight), dtype=weight.dtype),
    ),
)
