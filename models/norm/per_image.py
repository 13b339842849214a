"""The methods whose statistics come from one image, in training and at inference alike."""

from collections.abc import Callable, Mapping

import torch.nn.functional as F
from torch import Tensor, nn


def count_groups(channels: int) -> int:
    """Return the GN paper's 32, or fewer where a group would have under 4 of the `channels`."""
    return next(count for count in range(max(min(32, channels // 4), 1), 0, -1) if channels % count == 0)


PER_IMAGE: Mapping[str, Callable[[int], int]] = {"gn": count_groups, "ln": lambda _: 1, "in": lambda channels: channels}


class ImageNorm(nn.GroupNorm):
    def __init__(self, method: str, channels: int) -> None:
        super().__init__(PER_IMAGE[method](channels), channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)
