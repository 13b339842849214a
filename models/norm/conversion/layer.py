"""A user's BN layer after conversion. It stays an instance of its own class, and runs its own forward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..layer import CmBNBase
from ..methods import Method
from ..migration import FORMAT_1_PREFIX, migrate_layer_state
from .driver import LayerDriver

STATE_KEY = "norm_state"


class ConvertedNorm(CmBNBase):
    original_class: type[_BatchNorm]

    def enable_cmbn(self, method: Method, window: int, warmup_steps: int) -> None:
        self.method, self.window = method, window
        self.detect_pretrained_statistics()
        self.driver = LayerDriver(warmup_steps)

    def restore_original_class(self) -> None:
        for name in ("method", "window", "source", "has_pretrained_statistics", "driver"):
            vars(self).pop(name, None)
        self.__class__ = self.original_class  # type: ignore[assignment]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward_in_training(*args, **kwargs) if self.training else super().forward(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward_in_training(self, *args: Any, **kwargs: Any) -> Any:
        with BatchNormInterceptor(self):
            return super().forward(*args, **kwargs)

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        self.has_pretrained_statistics = False
        self.driver.reset_state()

    # The state is no set of buffers: its shape depends on the source, and each process of a group has its own.
    # It travels in a state dict's metadata, so that the keys stay those of the unconverted model.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.driver = self.driver.copy_unbound()
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata") and (state := self.driver.state_dict()):
            state["has_pretrained_statistics"] = torch.tensor(self.has_pretrained_statistics, device="cpu")
            destination._metadata[prefix[:-1]][STATE_KEY] = state

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        old_keys = [key for key in state_dict if key.startswith(prefix + FORMAT_1_PREFIX)]
        old_state = {key.removeprefix(prefix + FORMAT_1_PREFIX): state_dict.pop(key) for key in old_keys}
        state = dict(metadata.get(STATE_KEY) or migrate_layer_state(old_state))
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        if state:
            self.has_pretrained_statistics = bool(state.pop("has_pretrained_statistics"))
        if state or f"{prefix}running_mean" in state_dict:
            self.driver = LayerDriver(self.driver.warmup_steps, {key: value.clone() for key, value in state.items()})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__() | {"driver": self.driver.copy_unbound()}  # type: ignore[no-untyped-call]
        return create_uninitialized, (self.original_class,), state


class BatchNormInterceptor(TorchFunctionMode):
    """Replaces the layer's own call of `F.batch_norm`, so that whatever a subclass does around it is kept."""

    def __init__(self, layer: ConvertedNorm) -> None:
        self.layer = layer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer, kwargs = self.layer, kwargs or {}
        if func is F.batch_norm and kwargs["training"] and args[1] is layer.running_mean:
            if isinstance(x := args[0], torch.fx.Proxy):
                raise RuntimeError("torch.fx cannot trace into a converted layer in training. Call cmbn.revert first.")
            if x.numel() and not torch.is_inference_mode_enabled():
                kind = "cuda" if x.is_cuda else "cpu"
                with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
                    return layer.driver.normalize_input(layer, x, kwargs["momentum"])
        return func(*args, **kwargs)


class UnsynchronizedBatchNorm(_BatchNorm):
    """What `SyncBatchNorm` becomes: the window does its job, with no exchange between processes."""

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions is accepted."""


@cache
def get_converted_class(original_class: type[_BatchNorm]) -> type[ConvertedNorm]:
    base = UnsynchronizedBatchNorm if original_class is nn.SyncBatchNorm else original_class
    # torch.fx decides by `__module__` whether to keep a layer whole.
    attributes = {"original_class": original_class, "__module__": original_class.__module__}
    return type(f"CmBN{original_class.__name__}", (ConvertedNorm, base), attributes)


def create_uninitialized(original_class: type) -> ConvertedNorm:
    """For pickle and deepcopy, which cannot find a class that was made at run time."""
    return object.__new__(get_converted_class(original_class))
