"""Darknet's DropBlock: at most one square is zeroed in each channel of each image."""

import torch
from torch import Tensor, nn

from ..cfg.layers import Dropout

RAMP_END_FRACTION = 0.85  # of the run. Until then the squares grow, and become more likely.


class DropBlock(nn.Module):
    def __init__(self, settings: Dropout) -> None:
        super().__init__()
        self.settings, self.progress = settings, 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        settings, ramp, (images, channels, height, width) = (
            self.settings,
            min(self.progress / RAMP_END_FRACTION, 1),
            x.shape,
        )
        max_side = settings.dropblock_size_abs or settings.dropblock_size_rel * min(height, width) or 7
        side = min(max(int(ramp * max_side), 1), height, width)
        probability = 1 - (1 - ramp * settings.probability / side**2) ** (height * width)  # that any cell is a seed

        # The mask is built in the activations' own order, with the channels last.
        def sample_span(length: int) -> Tensor:
            start = torch.randint(length - side + 1, (images, 1, channels), device=x.device)
            cells = torch.arange(length, device=x.device)[:, None]
            return ((cells >= start) & (cells < start + side)).to(x.dtype)

        is_dropped = torch.rand(images, 1, 1, channels, device=x.device) < probability
        kept_fraction = 1 - is_dropped.float().mean(-1, keepdim=True) * side**2 / (height * width)
        scale = kept_fraction.clamp_min(1e-3).reciprocal().to(x.dtype).expand_as(is_dropped).contiguous()
        mask = torch.addcmul(
            scale, (scale * is_dropped) * sample_span(height)[:, :, None], sample_span(width)[:, None], value=-1
        )
        return x * mask.permute(0, 3, 1, 2)
