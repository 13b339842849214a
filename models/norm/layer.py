"""The norm layer of every method that is plain BN at inference."""

from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ...ops.convolution import Conv
from .accumulators import PassSize
from .methods import METHODS, Method, Phase
from .source_layer import SourceLayer

if TYPE_CHECKING:
    from .norm_pass import LayerPass

MOMENTUM_PER_IMAGE = 0.01  # PyTorch's 0.1 would be too noisy at one image.


class CmBNBase(_BatchNorm):
    """BN whose statistics cover a window of images, however few of them each forward pass holds."""

    running_mean: Tensor
    running_var: Tensor
    method: Method
    window: int
    source: SourceLayer | None = None
    has_pretrained_statistics = False  # If so, it skips the warm-up.

    def detect_pretrained_statistics(self) -> None:
        """Call after loading values."""
        mean, variance = self.running_mean, self.running_var
        self.has_pretrained_statistics = not mean.is_meta and bool(mean.any() | (variance != 1).any())

    @property
    def method_name(self) -> str:
        return next((name for name, method in METHODS.items() if method == self.method), "custom")

    def extra_repr(self) -> str:
        return f"{self.num_features}, method={self.method_name}, window={self.window}, eps={self.eps}"

    def select_phase(self, scheduled: Phase, image_count: int, has_single_value: bool = False) -> Phase:
        """Return the layer's phase for a mini-batch of `image_count`, when the run is in the `scheduled` one.

        Plain BN cannot normalize a single value per channel.
        """
        if self.method.is_frozen:
            return Phase.FROZEN
        if self.method.is_windowed and image_count >= self.window:
            return Phase.WARMUP
        if scheduled == Phase.FROZEN:
            return Phase.FROZEN
        is_ready = scheduled == Phase.ACCUMULATE or self.has_pretrained_statistics or has_single_value
        return Phase.ACCUMULATE if is_ready and self.method.accumulator else Phase.WARMUP

    def describe_pass(self, size: PassSize, min_fraction: float, has_single_value: bool) -> PassSize:
        """Return `size` with the layer's part in the warm-up, which it skips where `select_phase` does."""
        is_pretrained = self.has_pretrained_statistics
        min_fraction = 0.0 if is_pretrained or has_single_value else min_fraction
        return size._replace(min_fraction=min_fraction, has_pretrained_statistics=is_pretrained)

    def select_momentum(self, image_count: int, max_momentum: float) -> float:
        """Return the momentum of the running statistics for a mini-batch of `image_count`."""
        limit = max_momentum if image_count >= self.window else MOMENTUM_PER_IMAGE * image_count
        return self.method.momentum or min(max_momentum, limit)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if f"{prefix}running_mean" in state_dict:
            self.detect_pretrained_statistics()


class CmBN(CmBNBase):
    """The layer of a network that knows its sources and updates. Outside a `NormController`'s pass it is plain BN."""

    layer_pass: "LayerPass | None" = None

    def __init__(self, conv: Conv, method: Method = METHODS["cmbn"], window: int = 16, eps: float = 1e-5) -> None:
        super().__init__(conv.out_channels, eps, device=conv.weight.device, dtype=conv.weight.dtype)
        self.method, self.window, self.source = method, window, SourceLayer(conv)

    def forward(self, x: Tensor) -> Tensor:
        momentum = self.select_momentum(len(x), self.momentum or 0.0) if self.training else 0.0
        is_training = self.training and not self.method.is_frozen
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, is_training, momentum, self.eps)
