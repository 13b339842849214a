"""The published alternatives for small mini-batches, reimplemented from their papers, at mini-batch 1."""

import torch
from torch import Tensor, nn

from cmbn.models.norm.layer import MOMENTUM_PER_IMAGE

from .simulation import SimulatedNorm, average_window, scan_ema


class BatchRenorm(SimulatedNorm):
    """Ioffe, 2017. It starts as BN, and relaxes its limits to r ≤ 3 and d ≤ 5 at the paper's fractions of the run."""

    def compute_affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        max_r = 1 + 2 * min(max((self.progress - 0.04) / 0.27, 0), 1)
        max_d = 5 * min(max((self.progress - 0.04) / 0.15, 0), 1)
        running_std = (scan_ema(self.running_var, variance, MOMENTUM_PER_IMAGE)[:-1] + self.eps).sqrt()
        r = ((variance + self.eps).sqrt() / running_std).clamp(1 / max_r, max_r)
        d = ((mean - scan_ema(self.running_mean, mean, MOMENTUM_PER_IMAGE)[:-1]) / running_std).clamp(-max_d, max_d)
        return self.weight * r, self.bias + self.weight * d


class MovingAverageBN(SimulatedNorm):
    """MABN (Yan et al., 2020): it divides by an EMA of the mean square, with moving averages in the backward pass.

    The paper centers each filter in every pass. Centering it in place is the same under SGD.
    """

    WINDOW, MOMENTUM, MAX_RATIO = 16, 0.02, 5.0
    previous_moments = previous_sums = None

    def record_inputs(self, conv: nn.Conv2d, args: tuple[Tensor]) -> None:
        conv.weight.data -= conv.weight.data.mean((1, 2, 3), keepdim=True)

    def pool_moments(self, x: Tensor, moments: Tensor) -> Tensor:
        moments[:, 0] = 0
        pooled, self.previous_moments = average_window(self.previous_moments, moments, self.WINDOW), moments
        self.mean_square_emas = scan_ema(self.running_var, moments[:, 1], self.MOMENTUM)[1:]
        return pooled

    def compute_affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        ratio = ((variance + self.eps) / (self.mean_square_emas + self.eps)).sqrt()
        return self.weight * ratio.clamp(1 / self.MAX_RATIO, self.MAX_RATIO), self.bias.expand_as(mean)

    def update_running_statistics(self, mean: Tensor, variance: Tensor) -> None:
        self.running_var.copy_(self.mean_square_emas[-1])

    def pool_sums(self, sums: Tensor, weight: Tensor) -> Tensor:
        sums = sums * weight * torch.tensor([[1], [0]]).to(sums)
        pooled, self.previous_sums = average_window(self.previous_sums, sums, self.WINDOW), sums
        return pooled
