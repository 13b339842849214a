"""The mean input patch of a convolution: for each weight of a filter, the mean of the input values that it reads."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from .registry import register_operator


def count_outputs(length: int, kernel_size: int, stride: int, padding: int, dilation: int) -> int:
    """Return a convolution's output length along one axis."""
    return (length + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1


@cache  # Never evicted: a CUDA graph may point at the matrix.
@torch.inference_mode(False)
def get_averaging_matrix(axis: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, float]:
    """Return a (kernel_size, length) matrix and a factor, which together average what each tap reads along `axis`.

    The matrix holds a power of two, which half precision stores exactly and sums without overflow.
    """
    length, kernel_size, stride, padding, dilation = axis
    output_count = count_outputs(*axis)
    offset = (
        torch.arange(length, device=device) + padding - dilation * torch.arange(kernel_size, device=device)[:, None]
    )
    is_read = (offset % stride == 0) & (offset >= 0) & (offset < output_count * stride)
    power = 2 ** output_count.bit_length()
    return is_read.to(dtype) / power, power / output_count


def accumulate_patch(inputs: Tensor, out: Tensor, *geometry: Sequence[int]) -> None:
    """Add the mean patch of `inputs` (N, C, ...) to `out`, a flat (*kernel_size, C).

    Averaging is separable, so it takes one thin matrix product per axis and never forms the patches.
    """
    image_count, _, *lengths = inputs.shape
    mean, row_count, factor = inputs.movedim(1, -1), image_count, 1 / image_count
    for axis in zip(lengths, *geometry, strict=True):
        matrix, axis_factor = get_averaging_matrix(axis, mean.dtype, mean.device)
        mean = torch.bmm(matrix.expand(row_count, -1, -1), mean.reshape(row_count, axis[0], -1)).to(out.dtype)
        row_count *= axis[1]
        factor *= axis_factor
    out.add_(mean.view(-1) if image_count == 1 else mean.view(image_count, -1).sum(0), alpha=factor)


add_mean_patch = register_operator(
    "add_mean_patch(bool use_triton, Tensor inputs, Tensor(a!) out, int[] kernel_size, int[] stride, int[] padding, "
    "int[] dilation) -> ()",
    accumulate_patch,
    lambda *_: None,
)
