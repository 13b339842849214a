"""Flat buffers that hold the statistics of several layers, so that one vector operation serves them all."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...ops.norm_act import merge_variance
from .source_layer import SourceLayer


class NormLayer(Protocol):
    num_features: int
    eps: float
    window: int
    running_mean: Tensor
    running_var: Tensor
    source: SourceLayer | None


class Moments:
    """The mean input patches, the means and the biased variances of some images, as views of `data`."""

    def __init__(self, data: Tensor, channel_count: int) -> None:
        self.data = data
        self.patch, self.mean, self.variance = data.split_with_sizes(
            (data.shape[0] - 2 * channel_count, channel_count, channel_count)
        )

    def merge_with(self, other: "Moments", fraction: Tensor, out: "Moments") -> "Moments":
        """Write to `out` the moments of both sets as one, of which `other` makes up `fraction`."""
        difference = other.mean - self.mean
        torch.lerp(self.data, other.data, fraction, out=out.data)
        merge_variance(out.variance, difference, fraction)
        return out


class FlatLayout:
    """Where each of `layers` lies in a flat buffer. Either all of them have a source, or none is used."""

    def __init__(self, layers: Sequence[NormLayer], uses_sources: bool) -> None:
        self.layers, first = layers, layers[0]
        self.eps, self.window = first.eps, first.window
        self.device = first.running_mean.device
        self.dtype = torch.promote_types(first.running_mean.dtype, torch.float32)
        self.sources = [layer.source for layer in layers if layer.source and uses_sources]
        self.channel_counts = [layer.num_features for layer in layers]
        self.patch_sizes = [source.patch_size for source in self.sources]
        self.weight_sizes = [source.weight.numel() for source in self.sources]
        self.channel_count = sum(self.channel_counts)
        self.moments_size = sum(self.patch_sizes) + 2 * self.channel_count

    def allocate_zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def allocate_moments(self) -> Moments:
        return Moments(self.allocate_zeros(self.moments_size), self.channel_count)

    def split_channels(self, flat: Tensor) -> Sequence[Tensor]:
        return flat.split_with_sizes(self.channel_counts, -1) if len(self.layers) > 1 else (flat,)

    def split_patches(self, flat: Tensor) -> list[Tensor]:
        return list(map(SourceLayer.view_patch, self.sources, flat.split_with_sizes(self.patch_sizes)))

    def split_rows(self, flat: Tensor) -> list[Tensor]:
        return list(map(SourceLayer.view_rows, self.sources, flat.split_with_sizes(self.weight_sizes)))

    def split_moments(self, name: str, moments: Moments) -> dict[str, Sequence[Tensor]]:
        """Return each layer's views of `moments`, under the keys of a state dict."""
        return {
            f"{name}.mean": self.split_channels(moments.mean),
            f"{name}.variance": self.split_channels(moments.variance),
            f"{name}.patch": self.split_patches(moments.patch),
        }
