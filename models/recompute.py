"""Saving memory by recomputing normalization and activation in the backward pass.

A layer then keeps only its convolution's output. Whatever saves a later tensor of that layer, such as the next
convolution, saves a function that recomputes it instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

RecomputeFunction = Callable[[], Tensor]

FUNCTIONS: ContextVar[WeakIdKeyDictionary | None] = ContextVar("recompute_functions", default=None)


@contextmanager
def enable_recompute() -> Iterator[None]:
    """Forward passes in this block save the registered functions in place of their results."""
    functions = WeakIdKeyDictionary()
    token = FUNCTIONS.set(functions)
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: functions.get(x) or x.detach(), unpack_saved_tensor):
            yield
    finally:
        FUNCTIONS.reset(token)


def unpack_saved_tensor(saved: Tensor | RecomputeFunction) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    with torch.no_grad():
        return saved()


def is_recomputing() -> bool:
    return FUNCTIONS.get() is not None


def register_recompute(tensor: Tensor, function: RecomputeFunction) -> Tensor:
    """Return `tensor`. Under `enable_recompute`, `function` is saved in its place."""
    if (functions := FUNCTIONS.get()) is not None:
        functions[tensor] = function
    return tensor
