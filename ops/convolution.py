"""Three algorithms for a convolution and its gradients, and the choice between them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .winograd import WinogradTransform, select_winograd_transform

MAX_IM2COL_POSITIONS = 256

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d


@dataclass
class DirectConvolution:
    """Torch's own. A subclass may work on other forms of the weight, its gradient and `dy`."""

    conv: Conv
    padding: tuple[int, ...]  # zeros

    @property
    def geometry(self) -> tuple[Any, ...]:
        conv = self.conv
        return conv.stride, self.padding, conv.dilation, False, conv.output_padding, conv.groups

    def transform_weight(self, weight: Tensor) -> Tensor:
        return weight

    def transform_output_gradient(self, dy: Tensor) -> Any:
        return dy

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.convolution(x, weight, None, *self.geometry)

    def compute_input_gradient(self, dy: Any, x: Tensor, weight: Tensor) -> Tensor:
        dx: Tensor = torch.ops.aten.convolution_backward(dy, x, weight, None, *self.geometry, (True, False, False))[0]
        return dx

    def compute_weight_gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        """Return the gradient of one pass in the weight's shape. `dy` is not transformed."""
        weight = torch.empty_like(self.conv.weight, dtype=x.dtype)  # Only its shape and layout are read.
        dw: Tensor = torch.ops.aten.convolution_backward(dy, x, weight, None, *self.geometry, (False, True, False))[1]
        return dw

    def accumulate_weight_gradient(self, dy: Any, x: Tensor, gradient: Tensor) -> None:
        """Add one pass's gradient to `gradient`, at the latest when `flush_weight_gradient` is called."""
        gradient.add_(self.compute_weight_gradient(dy, x))

    def flush_weight_gradient(self, gradient: Tensor) -> None:
        pass


class Im2colConvolution(DirectConvolution):
    """A matrix product over the input patches.

    On a CPU, oneDNN repacks the weight on every call, and with few positions that costs more than the arithmetic.
    """

    def get_indices(self, x: Tensor) -> Tensor:
        return get_patch_indices(len(x), *x.shape[2:], self.conv.kernel_size, self.conv.stride, self.padding)

    @property
    def is_pointwise(self) -> bool:
        return (self.conv.kernel_size, self.conv.stride, self.padding) == ((1, 1), (1, 1), (0, 0))

    def extract_patches(self, x: Tensor) -> Tensor:
        """Return (output positions, patch size), in the order of a channels-last weight's row."""
        rows = flatten_positions(x)
        if self.is_pointwise:
            return rows
        indices = self.get_indices(x)
        return F.pad(rows, (0, 0, 0, 1)).index_select(0, indices.flatten()).view(indices.shape[:3].numel(), -1)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        y = self.extract_patches(x) @ flatten_filters(weight).T
        return y.view(*self.get_indices(x).shape[:3], -1).permute(0, 3, 1, 2).detach()  # A view cannot change in place.

    def compute_input_gradient(self, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        rows = (flatten_positions(dy) @ flatten_filters(weight)).view(-1, x.shape[1])
        if not self.is_pointwise:
            total = rows.new_zeros(x.numel() // x.shape[1] + 1, x.shape[1])
            rows = total.index_add_(0, self.get_indices(x).flatten(), rows)[:-1]
        return rows.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)

    def compute_weight_gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        rows = flatten_positions(dy).T @ self.extract_patches(x)
        return rows.view(len(rows), *self.conv.kernel_size, -1).permute(0, 3, 1, 2)

    def accumulate_weight_gradient(self, dy: Tensor, x: Tensor, gradient: Tensor) -> None:
        if gradient.dtype == x.dtype and gradient.is_contiguous(memory_format=torch.channels_last):
            flatten_filters(gradient).addmm_(flatten_positions(dy).T, self.extract_patches(x))
        else:
            super().accumulate_weight_gradient(dy, x, gradient)


def flatten_positions(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


def flatten_filters(weight: Tensor) -> Tensor:
    return weight.permute(0, 2, 3, 1).flatten(1)


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # Validation and training share the cache.
def get_patch_indices(
    image_count: int, height: int, width: int, size: tuple[int, ...], stride: tuple[int, ...], padding: tuple[int, ...]
) -> Tensor:
    """Return (N, rows, columns, *size): the input position of each patch element. Padding is one past the last."""
    positions = torch.arange(count := image_count * height * width).view(image_count, height, width)
    padded = F.pad(positions, (padding[1], padding[1], padding[0], padding[0]), value=count)
    return padded.unfold(1, size[0], stride[0]).unfold(2, size[1], stride[1]).contiguous()


@dataclass
class WinogradConvolution(DirectConvolution):
    """The weight gradient is summed in the transformed domain, and transformed back once per update."""

    transform: WinogradTransform
    deferred_gradient: Tensor | None = None

    def transform_weight(self, weight: Tensor) -> Tensor:
        return self.transform.transform_weight(weight)

    def transform_output_gradient(self, dy: Tensor) -> list[Tensor]:
        return list(self.transform.flipped.transform_input(dy))  # The chunks serve both gradients.

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.transform.convolve(x, weight)

    def compute_input_gradient(self, dy: Iterable[Tensor], x: Tensor, weight: Tensor) -> Tensor:
        return self.transform.flipped.inverse_transform_tiles((chunk @ weight for chunk in dy), x, x.shape[1])

    def compute_weight_gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        flipped = self.transform.flipped
        return flipped.inverse_transform_weight_gradient(flipped.correlate_tiles(flipped.transform_input(dy), x))

    def accumulate_weight_gradient(self, dy: Iterable[Tensor], x: Tensor, gradient: Tensor) -> None:
        self.deferred_gradient = self.transform.flipped.correlate_tiles(dy, x, self.deferred_gradient)

    def flush_weight_gradient(self, gradient: Tensor) -> None:
        if self.deferred_gradient is not None:
            gradient.add_(self.transform.inverse_transform_weight_gradient(self.deferred_gradient))
            self.deferred_gradient = None


def select_convolution(conv: Conv, x: Tensor, padding: tuple[int, ...]) -> DirectConvolution:
    """Return the fastest algorithm for `conv` on `x`, to which it adds `padding` zeros."""
    if transform := select_winograd_transform(conv, x):
        return WinogradConvolution(conv, padding, transform)
    is_dense = x.is_cpu and conv.groups == 1 and conv.dilation == (1, 1)
    if is_dense and x.numel() // x.shape[1] <= MAX_IM2COL_POSITIONS * conv.stride[0] * conv.stride[1]:
        return Im2colConvolution(conv, padding)
    return DirectConvolution(conv, padding)
