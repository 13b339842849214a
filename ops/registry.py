"""Registration of the operators that have both a torch reference and Triton kernels."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

LIBRARY = torch.library.Library("cmbn", "DEF")


def register_operator(schema: str, reference: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Define `torch.ops.cmbn.NAME` from `schema`, whose first argument is `bool use_triton`.

    `reference` and `fake` take the other arguments, as does the function NAME in `triton_kernels`. That module is
    imported on first use, since Triton is optional.
    """
    name = LIBRARY.define(schema)

    def dispatch_call(use_triton: bool, *args: Any) -> Any:
        return (getattr(import_module(".triton_kernels", __package__), name) if use_triton else reference)(*args)

    LIBRARY.impl(name, dispatch_call, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cmbn::{name}", lambda _, *args: fake(*args), lib=LIBRARY)
    operator: Callable[..., Any] = getattr(torch.ops.cmbn, name).default
    return operator
