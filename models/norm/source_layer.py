"""The convolution or linear layer whose output is normalized, as x_j = <W_j, p> + bias_j over input patches p."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.convolution import Conv, select_convolution
from ...ops.mean_patch import add_mean_patch


@dataclass(frozen=True)
class SourceLayer:
    """Not a module, so that a norm layer can refer to its source without owning it.

    A patch is (groups, C_in / groups, *kernel_size), and `rows` has the weight's shape.
    """

    layer: Conv | nn.Linear

    @property
    def weight(self) -> Tensor:
        return self.layer.weight.detach()

    @property
    def groups(self) -> int:
        return getattr(self.layer, "groups", 1)

    @property
    def patch_size(self) -> int:
        return self.groups * math.prod(self.layer.weight.shape[1:])

    def view_patch(self, flat: Tensor) -> Tensor:
        return flat.view(*self.layer.weight.shape[2:], self.groups, -1).movedim((-2, -1), (0, 1))

    def view_rows(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.weight.shape, torch.empty_like(self.weight, device="meta").stride())

    def add_mean_patch(self, inputs: Tensor, flat: Tensor, use_triton: bool) -> None:
        """Add E[p] over `inputs` to `flat`."""
        if isinstance(conv := self.layer, nn.Linear):
            flat.add_(inputs.mean(0, dtype=flat.dtype))
        else:
            inputs, padding = pad_inputs(conv, inputs)
            add_mean_patch(use_triton, inputs, flat, conv.kernel_size, conv.stride, padding, conv.dilation)

    def compute_weight_gradient(self, dy: Tensor, inputs: Tensor) -> Tensor:
        """Return Σ dy_j · p over all positions of `inputs`."""
        if isinstance(conv := self.layer, nn.Linear):
            return dy.T @ inputs
        inputs, padding = pad_inputs(conv, inputs)
        return select_convolution(conv, inputs, padding).compute_weight_gradient(dy, inputs)

    def compute_output_mean(self, patch: Tensor, out: Tensor) -> None:
        """Write the layer's output for `patch` to `out`, (C,)."""
        weight, groups = self.weight.to(patch.dtype), self.groups
        if not weight.is_contiguous():  # In channels-last order, flattening it needs no copy.
            weight, patch = weight.movedim(1, -1), patch.movedim(1, -1)
        filters = weight.reshape(groups, len(out) // groups, -1)
        torch.bmm(filters, patch.reshape(groups, -1, 1), out=out.view(groups, -1, 1))
        if self.layer.bias is not None:
            out.add_(self.layer.bias.detach())

    def dot_with_weight(self, rows: Tensor, out: Tensor) -> None:
        """Write <rows_j, W_j> to `out`, (C,)."""
        torch.sum(rows * self.weight, tuple(range(1, rows.ndim)), out=out)


def pad_inputs(conv: Conv, inputs: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return `inputs` with any padding applied that is not symmetric zeros, and the zero padding that remains."""
    if conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
        return inputs, conv.padding
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    return F.pad(inputs, conv._reversed_padding_repeated_twice, mode), (0,) * len(conv.stride)


def broadcast_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return `values` (C,) in a shape that scales each of `rows`."""
    return values.view(-1, *[1] * (rows.ndim - 1))


def add_outer_product(rows: Tensor, values: Tensor, patch: Tensor) -> None:
    """Add values_j times the patch of j's group to rows_j."""
    patch = patch.contiguous() if rows.is_contiguous() else patch  # In the rows' order, the loop is vectorized.
    grouped = rows.view(len(patch), -1, *rows.shape[1:])
    grouped.addcmul_(values.view(len(patch), -1, *[1] * (rows.ndim - 1)), patch[:, None])
