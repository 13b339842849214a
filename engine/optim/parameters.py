"""A network's parameters and gradients in flat buffers, at fixed addresses."""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor, nn

ALIGNMENT = 64  # elements. cuDNN's fastest algorithms need aligned weights.


class FlatParameters:
    """It rebinds the `data` of `parameters` to views of its own."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        sizes = (each.numel() + -each.numel() % ALIGNMENT for each in self.parameters)
        *self.offsets, total_size = accumulate(sizes, initial=0)
        self.data = self.parameters[0].new_zeros(total_size)
        for parameter, view in zip(self.parameters, self.split_views(self.data), strict=True):
            parameter.data = view.copy_(parameter.data)
        self.gradient = torch.zeros_like(self.data)
        self.gradients: dict[Tensor, Tensor] = dict(zip(self.parameters, self.split_views(self.gradient), strict=True))

    def split_views(self, flat: Tensor) -> list[Tensor]:
        """Return views of `flat`, which is laid out like `data`, in the parameters' shapes and memory formats."""
        pairs = zip(self.parameters, self.offsets, strict=True)
        return [flat.as_strided(each.shape, each.stride(), offset) for each, offset in pairs]

    def attach_gradients(self, trainable: Iterable[nn.Parameter]) -> None:
        """Set the `grad` of the `trainable` parameters. The others get None, so that optimizers skip them."""
        attached = set(trainable)
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient if parameter in attached else None
