"""The convolution, in the dtype of its input."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..ops.convolution import DirectConvolution, select_convolution
from ..ops.streams import SideStreams


@dataclass
class WeightCache:
    """A weight in the forms that one update computes with. Its gradient bypasses autograd."""

    weight: Tensor  # in the activations' dtype
    gradient: Tensor
    streams: SideStreams = field(default_factory=SideStreams)
    stream_key: int = 0
    algorithms: dict[torch.Size, tuple[DirectConvolution, Tensor]] = field(default_factory=dict)  # by input shape

    def get_algorithm(self, conv: nn.Conv2d, x: Tensor) -> tuple[DirectConvolution, Tensor]:
        """Return the algorithm for `x`, with its form of the weight."""
        if x.shape not in self.algorithms:
            assert isinstance(conv.padding, tuple)
            algorithm = select_convolution(conv, x, conv.padding)
            self.algorithms[x.shape] = algorithm, algorithm.transform_weight(self.weight)
        return self.algorithms[x.shape]

    def flush_gradient(self) -> None:
        """Complete `gradient`, and drop the transformed weights, which the update makes stale."""
        for algorithm, _ in self.algorithms.values():
            algorithm.flush_weight_gradient(self.gradient)
        self.algorithms.clear()


class Conv2d(nn.Conv2d):
    cache: WeightCache | None = None

    def reset_parameters(self) -> None:
        """Left to `Network.initialize_weights`: drawing 64 million values only to overwrite them is slow."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if self.cache is None:
            return F.conv2d(x, self.weight.to(x.dtype), bias, self.stride, self.padding, self.dilation, self.groups)
        # Evaluation, as in an adversarial pass, must add nothing to the weight gradient.
        y: Tensor = CachedConvolution.apply(x, self.weight if self.training else None, self)
        return y if bias is None else y + bias[:, None, None]


class CachedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _weight: Tensor | None, conv: Conv2d) -> Tensor:
        assert conv.cache
        ctx.save_for_backward(x)
        ctx.cache = conv.cache
        ctx.algorithm, ctx.weight = conv.cache.get_algorithm(conv, x)
        y: Tensor = ctx.algorithm.convolve(x, ctx.weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), cache, algorithm = ctx.saved_tensors, ctx.cache, ctx.algorithm
        dy = algorithm.transform_output_gradient(dy.contiguous(memory_format=torch.channels_last))
        if ctx.needs_input_grad[1]:
            with cache.streams.fork(cache.stream_key, x, dy):
                algorithm.accumulate_weight_gradient(dy, x, cache.gradient)
        return algorithm.compute_input_gradient(dy, x, ctx.weight) if ctx.needs_input_grad[0] else None, None, None
