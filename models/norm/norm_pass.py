"""One mini-batch's way through the layers of an accumulator: the link between the rule and the operator."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...ops.norm_act import Mode, norm_act, norm_act_backward, normalize
from ...ops.streams import SideStreams
from .accumulators import Coefficients, StatisticsAccumulator, Variant

Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Kernels:
    """How the operators are launched."""

    use_triton: bool = False
    streams: SideStreams = field(default_factory=SideStreams)


class NormPass:
    """The order is: each layer's `normalize_input`, `end_forward`, the backward pass, `end_backward`."""

    def __init__(
        self, accumulator: StatisticsAccumulator, variant: Variant, coefficients: Coefficients, kernels: Kernels
    ) -> None:
        self.accumulator, self.variant, self.coefficients, self.kernels = accumulator, variant, coefficients, kernels
        layout = accumulator.layout
        count = len(layout.layers)
        self.statistics: list[Tensor | None] = [None] * count
        self.gradients: list[Tensor | None] = [None] * count
        self.means: Sequence[Tensor] = [layer.running_mean for layer in layout.layers]
        self.variances: Sequence[Tensor] = [layer.running_var for layer in layout.layers]
        self.gradient_emas: Sequence[Tensor | None] = [None] * count
        self.workspaces: list[Sequence[Tensor | None]] = [[None] * count] * 2  # forward and backward
        if variant.is_accumulating:
            self.moments = layout.allocate_moments()
            self.patches = self.moments.patch.split_with_sizes(layout.patch_sizes)
            self.means, self.variances = map(layout.split_channels, accumulator.compute_prior(variant, coefficients))
            if accumulator.gradient_ema is not None:
                self.gradient_emas = layout.split_channels(accumulator.gradient_ema)
        if kernels.use_triton:
            self.workspaces = list(map(layout.split_channels, layout.allocate_zeros(2, 2, layout.channel_count)))

    def end_forward(self) -> None:
        if self.variant.is_accumulating:
            self.kernels.streams.join()
            moments, statistics = self.moments, concatenate_channels(self.statistics)
            moments.patch.nan_to_num_(0, 0, 0)
            moments.mean.copy_(statistics[0])
            moments.variance.copy_(statistics[1])
            self.accumulator.add_moments(self.variant, self.coefficients, moments, self.kernels.streams)

    def end_backward(self) -> Tensor:
        """Return the gradients of the layers' weights and biases, (2, C). A layer without a backward pass has zeros."""
        layout, row_count = self.accumulator.layout, 2 if self.gradient_emas[0] is None else 5
        pairs = zip(self.gradients, layout.channel_counts, strict=True)
        gradients = concatenate_channels([layout.allocate_zeros(row_count, n) if g is None else g for g, n in pairs])
        if self.variant.is_accumulating:
            self.accumulator.add_gradients(self.variant, self.coefficients, gradients)
        return gradients[:2]


def concatenate_channels(parts: Sequence[Any]) -> Tensor:
    return torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]


@dataclass
class LayerPass:
    """The part of `norm_pass` that belongs to layer `index`. The gradients of the parameters bypass autograd."""

    norm_pass: NormPass
    index: int
    activation: str = "linear"
    saves_output: bool = False  # see `compute_backward`

    def normalize_input(
        self, x: Tensor, inputs: Tensor | None, weight: Tensor, bias: Tensor, *extra: Tensor | None
    ) -> Tensor:
        """Return the activated output for `x`, which the source layer computed from `inputs`."""
        y: Tensor = CmBNFunction.apply(self, x, weight, bias, *extra)
        norm_pass, variant, index = self.norm_pass, self.norm_pass.variant, self.index
        if variant.reads_patch and inputs is not None:
            source, inputs = norm_pass.accumulator.layout.sources[index], inputs.detach()
            with norm_pass.kernels.streams.fork(index, x, inputs):
                source.add_mean_patch(inputs, norm_pass.patches[index], norm_pass.kernels.use_triton)
                if variant.sample_weight:
                    self.sample_covariance(x.detach(), inputs)
        return y

    def sample_covariance(self, x: Tensor, inputs: Tensor) -> None:
        """It costs one weight-gradient pass. Standardized and divided by √n, `x` gives sums that fit half precision."""
        accumulator, factor = self.norm_pass.accumulator, (x.numel() // x.shape[1]) ** -0.5
        mean, _, _, variance, inverse_std = self.statistics.unbind()
        centered = normalize(x, mean, variance, torch.full_like(mean, factor), None, accumulator.layout.eps)
        total = accumulator.layout.sources[self.index].compute_weight_gradient(centered, inputs.to(x.dtype))
        accumulator.add_sample(self.norm_pass.variant, self.index, total, inverse_std, factor)

    @property
    def statistics(self) -> Tensor:
        statistics = self.norm_pass.statistics[self.index]
        assert statistics is not None
        return statistics

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """A second call recomputes the output of the first, and changes no state."""
        norm_pass, index = self.norm_pass, self.index
        layer, variant = norm_pass.accumulator.layout.layers[index], norm_pass.variant
        if is_first := norm_pass.statistics[index] is None:
            mode, momentum, prior = variant.mode, variant.momentum, (norm_pass.means[index], norm_pass.variances[index])
        else:
            mode, momentum, prior = Mode.FIXED, 0.0, (self.statistics[2], self.statistics[3])
        fraction = norm_pass.coefficients[0] if mode in (Mode.MERGED, Mode.DARKNET) else None
        y, statistics = norm_act(
            norm_pass.kernels.use_triton, x, weight, bias, *prior, layer.running_mean, layer.running_var, fraction,
            norm_pass.workspaces[0][index], mode, self.activation, momentum, layer.eps,
        )  # fmt: skip
        if is_first:
            norm_pass.statistics[index] = statistics
        return y  # type: ignore[no-any-return]

    def backward(self, dy: Tensor, x: Tensor, y: Tensor | None, weight: Tensor, bias: Tensor) -> Gradients:
        norm_pass, index = self.norm_pass, self.index
        fraction = norm_pass.coefficients[1] if norm_pass.variant.is_accumulating else None
        eps = norm_pass.accumulator.layout.eps
        dx, norm_pass.gradients[index] = norm_act_backward(
            norm_pass.kernels.use_triton, dy, x, y, weight, bias, self.statistics, norm_pass.gradient_emas[index],
            fraction, norm_pass.workspaces[1][index], norm_pass.variant.mode, self.activation, eps,
        )  # fmt: skip
        return dx, None, None


class CmBNFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer_pass: LayerPass, x: Tensor, weight: Tensor, bias: Tensor, *_: Tensor | None) -> Tensor:
        y = layer_pass.forward(x, weight, bias)
        ctx.save_for_backward(x, y if layer_pass.saves_output else None, weight, bias)
        ctx.layer_pass = layer_pass
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "CmBN has no second derivative, which create_graph=True asks for, as in a gradient penalty. "
                "Call cmbn.revert on the part of the model that it goes through."
            )
        return None, *ctx.layer_pass.backward(dy, *ctx.saved_tensors)
