"""Mini-batch 1 at a whole batch's speed.

Within a batch the weights are fixed, and an image's statistics depend only on the images before it. So all images can
pass through a layer together, with a triangular matrix in place of the loop. `tests/models/norm/test_simulation.py`
holds the result equal to the product's.

Moments are (N, 2, C): each image's mean and mean square. Sums are (N, 2, C): each image's Σ dy·x̂ and Σ dy.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cmbn.models.norm import Phase
from cmbn.models.norm.layer import MOMENTUM_PER_IMAGE


class SimulatedNorm(nn.BatchNorm2d):
    """BN of each image by itself. The other methods are subclasses."""

    phase, min_fraction, progress = Phase.ACCUMULATE, 0.0, 0.0

    def __init__(self, conv: nn.Conv2d, norm: _BatchNorm) -> None:
        super().__init__(norm.num_features, norm.eps, device=norm.weight.device, dtype=norm.weight.dtype)
        self.weight, self.bias = norm.weight, norm.bias
        vars(self)["conv"] = conv  # not a submodule
        self.hook = conv.register_forward_pre_hook(self.record_inputs)

    def record_inputs(self, conv: nn.Conv2d, args: tuple[Tensor]) -> None:
        self.inputs = args[0].detach()

    def set_schedule(self, phase: Phase, min_fraction: float, progress: float) -> None:
        vars(self).update(phase=phase, min_fraction=min_fraction, progress=progress)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.phase == Phase.FROZEN:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        rows = flatten_positions(x.detach())
        self.value_count = rows.shape[1]
        self.image_moments = torch.stack((rows.mean(1), rows.square().mean(1)), 1)
        moments = self.pool_moments(x.detach(), self.image_moments.clone())
        mean, variance = moments[:, 0], (moments[:, 1] - moments[:, 0].square()).clamp_min(0)
        weight, bias = self.compute_affine(mean, variance)
        self.update_running_statistics(mean, variance)
        return SimulatedFunction.apply(x, weight, bias, self.conv.weight, mean, (variance + self.eps).rsqrt(), self)

    def pool_moments(self, x: Tensor, moments: Tensor) -> Tensor:
        """Return the moments that normalize each image."""
        return moments

    def compute_affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return each image's weight and bias."""
        return self.weight.expand_as(mean), self.bias.expand_as(mean)

    def update_running_statistics(self, mean: Tensor, variance: Tensor) -> None:
        if type(self) is SimulatedNorm or self.phase == Phase.WARMUP:
            variance = variance * self.value_count / (self.value_count - 1)
        for running, values in ((self.running_mean, mean), (self.running_var, variance)):
            running.copy_(scan_ema(running, values, MOMENTUM_PER_IMAGE)[-1])

    def pool_sums(self, sums: Tensor, weight: Tensor) -> Tensor:
        """Return the sums that each image's gradient subtracts, times `weight`."""
        return sums * weight

    def compute_source_gradient(self, product: Tensor, total: Tensor) -> Tensor | None:
        """Return what to add to the convolution's weight gradient, given the batch's Σ dx·x and Σ dx."""
        return None


def simulate_method(model: nn.Module, kind: type[SimulatedNorm]) -> list[SimulatedNorm]:
    """Replace each BN layer of `model`, whose parent must start with its convolution, and return the new layers."""
    layers = []
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, _BatchNorm):
                layers.append(kind(next(parent.children()), child))
                setattr(parent, name, layers[-1])
    return layers


class SimulatedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, _: Tensor, mean: Tensor, inverse_std: Tensor, layer: Any
    ) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x, weight, mean, inverse_std)
        gain = weight * inverse_std
        return torch.addcmul((bias - mean * gain)[..., None, None], x, gain[..., None, None])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        layer, gain = ctx.layer, weight * inverse_std
        d_bias, products = flatten_positions(dy).sum(1), flatten_positions(x * dy).sum(1)
        d_weight = (products - mean * d_bias) * inverse_std
        applied = layer.pool_sums(torch.stack((d_weight, d_bias), 1), weight[:, None])
        slope, shift = (applied * inverse_std[:, None] / -layer.value_count).unbind(1)
        slope = slope * inverse_std
        shift = shift - slope * mean
        x_sums, square_sums = (layer.image_moments * layer.value_count).unbind(1)
        d_source = layer.compute_source_gradient(
            (gain * products + slope * square_sums + shift * x_sums).sum(0),
            (gain * d_bias + slope * x_sums + shift * layer.value_count).sum(0),
        )
        dx = torch.addcmul(shift[..., None, None], x, slope[..., None, None])
        return dx.addcmul_(dy, gain[..., None, None]), d_weight, d_bias, d_source, None, None, None


def flatten_positions(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def scan_ema(initial: Tensor, values: Tensor, rate: float) -> Tensor:
    """Return the N + 1 states of an EMA, from `initial` through each of the N `values`."""
    rows = torch.cat((initial[None], values))
    return (get_ema_matrix(len(rows), rate).to(rows) @ rows.view(len(rows), -1)).view(rows.shape)


@cache
def get_ema_matrix(size: int, rate: float) -> Tensor:
    indices = torch.arange(size)
    matrix = ((1 - rate) ** (indices[:, None] - indices)).tril()
    matrix[:, 1:] *= rate
    return matrix


def average_window(previous: Tensor | None, values: Tensor, window: int) -> Tensor:
    """Return the mean of the last `window` rows up to each of `values`, which follow the rows of `previous`."""
    rows = values if previous is None else torch.cat((previous, values))
    return (get_window_matrix(len(rows), window)[-len(values) :].to(rows) @ rows.flatten(1)).view(values.shape)


@cache
def get_window_matrix(size: int, window: int) -> Tensor:
    band = torch.ones(size, size).tril().triu(1 - window)
    return band / band.sum(1, keepdim=True)
