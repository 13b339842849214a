"""Our methods as `SimulatedNorm`, written from docs/normalization-rule.md. The batch must equal the window."""

from functools import cache

import torch
from torch import Tensor

from cmbn.models.norm import Phase
from cmbn.models.norm.accumulators import GRADIENT_EMA_RATE, HISTORY_BATCH_COUNT, SAMPLE_IMAGE_COUNT, SAMPLE_INTERVAL
from cmbn.models.norm.baselines import SLOT_COUNT
from cmbn.ops.mean_patch import get_averaging_matrix

from .baselines import BatchRenorm, MovingAverageBN
from .simulation import SimulatedNorm, average_window, flatten_positions, scan_ema


@cache
def get_patch_matrix(axes: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Return the matrix that maps an image's positions to the mean that each tap of a kernel reads."""
    return torch.kron(*(torch.mul(*get_averaging_matrix(axis, torch.float32, device)) for axis in axes))


class SimulatedCmBN(SimulatedNorm):
    covariance = gradient_ema = None
    previous_count = 0

    def pool_moments(self, x: Tensor, moments: Tensor) -> Tensor:
        weight, patches = self.conv.weight.detach().contiguous(), self.compute_patches()
        is_first = self.covariance is None
        window = self.pool_rows(moments, 0 if is_first else self.compensate_moments(weight))
        window_patches = self.pool_rows(patches, 0 if is_first else self.patch)
        self.sample_covariance(x, moments[:, 0], window[:, 0], window_patches)
        self.mean, mean_square = window[-1]
        self.variance, self.patch = (mean_square - self.mean.square()).clamp_min(0), window_patches[-1]
        self.projection = (self.covariance * weight).sum((1, 2, 3))
        fractions = 1 / self.count_images(x)
        self.fractions = (fractions + self.min_fraction * (1 - fractions))[:, None, None]
        self.previous_count = min(self.previous_count + len(x), HISTORY_BATCH_COUNT * len(x))
        return window.lerp(moments, self.min_fraction)

    def compute_divisor(self) -> Tensor:
        return torch.maximum(self.projection, self.variance / 4 + self.eps)

    def count_images(self, rows: Tensor) -> Tensor:
        """Return how many images the statistics of each image cover."""
        return torch.arange(1, len(rows) + 1).to(rows) + self.previous_count

    def pool_rows(self, rows: Tensor, previous: Tensor | int) -> Tensor:
        counts = self.count_images(rows).view(-1, *[1] * (rows.ndim - 1))
        return (rows - previous).cumsum_(0).div_(counts).add_(previous)

    def compute_patches(self) -> Tensor:
        conv, inputs = self.conv, self.inputs
        axes = zip(inputs.shape[2:], conv.kernel_size, conv.stride, conv.padding, conv.dilation, strict=True)
        matrix = get_patch_matrix(tuple(axes), inputs.device).expand(len(inputs), -1, -1)
        return torch.bmm(matrix, flatten_positions(inputs)).mT.unflatten(2, conv.kernel_size).contiguous()

    def compensate_moments(self, weight: Tensor) -> Tensor:
        gain = 1 + ((self.covariance * weight).sum((1, 2, 3)) - self.projection) / self.compute_divisor()
        self.covariance = self.covariance * gain.view(-1, 1, 1, 1)
        mean = (self.patch * weight).sum((1, 2, 3))
        return torch.stack((mean, self.variance * gain.square() + mean.square()))

    def sample_covariance(self, x: Tensor, means: Tensor, window_means: Tensor, window_patches: Tensor) -> None:
        conv, sampled, rate = self.conv, slice(None, None, SAMPLE_INTERVAL), 1 / SAMPLE_IMAGE_COUNT
        shares = rate * (1 - rate) ** torch.arange(len(x) // SAMPLE_INTERVAL).flip(0).to(x)
        if self.covariance is None:
            self.covariance, shares[0] = 0, shares[0] / rate
        centered = (x[sampled] - window_means[sampled, :, None, None]) * (shares / self.value_count).view(-1, 1, 1, 1)
        total = torch.nn.grad.conv2d_weight(
            self.inputs[sampled], conv.weight.shape, centered, conv.stride, conv.padding, conv.dilation
        ).contiguous()
        offsets = (means - window_means)[sampled].T * shares
        total -= (offsets @ window_patches[sampled].flatten(1)).view(total.shape)
        self.covariance = total + self.covariance * (1 - shares.sum())

    def pool_sums(self, sums: Tensor, weight: Tensor) -> Tensor:
        initial = torch.zeros_like(sums[0]) if self.gradient_ema is None else self.gradient_ema
        emas = scan_ema(initial, sums, GRADIENT_EMA_RATE / len(sums))
        self.gradient_ema = emas[-1]
        return emas[:-1].lerp(sums, self.fractions) * weight

    def compute_source_gradient(self, product: Tensor, total: Tensor) -> Tensor:
        scale = (product - total * self.mean) / self.compute_divisor()
        return -(self.covariance * scale.view(-1, 1, 1, 1) + total.view(-1, 1, 1, 1) * self.patch)


class SimulatedExactCmBN(SimulatedCmBN):
    def count_images(self, rows: Tensor) -> Tensor:
        return rows.new_full((len(rows),), len(rows))

    def pool_rows(self, rows: Tensor, previous: Tensor | int) -> Tensor:
        return rows.mean(0).expand_as(rows)

    def update_running_statistics(self, mean: Tensor, variance: Tensor) -> None:
        count = len(mean) * self.value_count
        self.running_mean.lerp_(mean[0], self.momentum)
        self.running_var.lerp_(variance[0] * count / (count - 1), self.momentum)


class SimulatedDarknetCmBN(SimulatedNorm):
    def pool_moments(self, x: Tensor, moments: Tensor) -> Tensor:
        moments[:, 1] *= self.value_count / (self.value_count - 1)
        return average_window(None, moments, len(moments))


class SimulatedCBN(SimulatedNorm):
    history = None

    def pool_moments(self, x: Tensor, moments: Tensor) -> Tensor:
        self.fractions, previous = x.new_ones(len(x)), None
        if self.phase == Phase.WARMUP:
            return moments
        if self.history:
            conv, (inputs, old_x, old_moments) = self.conv, self.history
            new_x = conv._conv_forward(inputs, conv.weight.detach(), None)
            mean = new_x.mean((2, 3))
            mean_square = 2 * (old_x * new_x).mean((2, 3)) - old_moments[:, 1]
            previous = torch.stack((mean, mean_square.maximum(mean.square())), 1)
        self.fractions /= (self.fractions.cumsum(0) + SLOT_COUNT * bool(self.history)).clamp_max(SLOT_COUNT + 1)
        self.history = [each[-SLOT_COUNT:] for each in (self.inputs, x, moments)]
        return average_window(previous, moments, SLOT_COUNT + 1)

    def pool_sums(self, sums: Tensor, weight: Tensor) -> Tensor:
        return sums * self.fractions[:, None, None] * weight


SIMULATED_METHODS = {
    "bn": SimulatedNorm,
    "cmbn": SimulatedCmBN,
    "cmbn-exact": SimulatedExactCmBN,
    "cmbn-darknet": SimulatedDarknetCmBN,
    "cbn": SimulatedCBN,
    "renorm": BatchRenorm,
    "mabn": MovingAverageBN,
}
