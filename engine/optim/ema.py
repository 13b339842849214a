"""Darknet's exponential moving average of the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ...cfg import Net
from .parameters import FlatParameters


class ModelEMA:
    """It starts as a copy after the first of `net.ema_iterations`, and replaces the weights after the last."""

    def __init__(self, parameters: FlatParameters, net: Net) -> None:
        self.parameters, self.iterations, self.weight = parameters, net.ema_iterations, 1 - net.ema_alpha
        self.data = torch.zeros_like(parameters.data) if self.iterations else parameters.data.new_empty(0)
        self.values: list[Tensor] = []  # views of `data` by parameter, while it holds an average

    def is_averaging(self, iteration: int) -> bool:
        return bool(self.values) and iteration in self.iterations[:-1]

    def is_boundary(self, iteration: int) -> bool:
        """Return whether `cross_boundary` must be called after `iteration`."""
        return iteration in self.iterations and not self.is_averaging(iteration)

    def update_parameters(self, is_rejected: Tensor) -> None:
        self.data.lerp_(self.parameters.data, self.weight * ~is_rejected)

    def cross_boundary(self) -> bool:
        """Start the average, or end it. Return whether it replaced the weights."""
        if has_ended := bool(self.values):
            self.parameters.data.copy_(self.data)
        self.load_values([] if has_ended else self.parameters.parameters)
        return has_ended

    @torch.no_grad()
    def load_values(self, values: Sequence[Tensor]) -> None:
        self.values = self.parameters.split_views(self.data) if values and self.iterations else []
        for view, value in zip(self.values, values, strict=False):
            view.copy_(value)

    @contextmanager
    def use_ema_parameters(self) -> Iterator[None]:
        """In this block the network has the averaged parameters, with its own running statistics."""
        try:
            self.bind_parameters(self.data)
            yield
        finally:
            self.bind_parameters(self.parameters.data)

    def bind_parameters(self, flat: Tensor) -> None:
        for parameter, view in zip(self.parameters.parameters, self.parameters.split_views(flat), strict=True):
            parameter.data = view
