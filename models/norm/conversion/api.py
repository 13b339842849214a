"""Converting the BN layers of any PyTorch network, and reverting them."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from tabulate import tabulate
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from ..accumulators import CmBNAccumulator
from ..layer import CmBNBase
from ..methods import METHODS
from .hooks import is_supported_source, record_source_hook
from .layer import ConvertedNorm, get_converted_class

DEFAULT_BURN_IN = 50  # updates, without `steps`. The warm-up must end in a short run too.


def convert[Model: nn.Module](
    model: Model,
    steps: int | None = None,
    *,
    method: str = "cmbn",
    window: int = 16,
    burn_in: int | None = None,
    exclude: str | nn.Module | Iterable[str | nn.Module] = (),
) -> Model:
    """Make every BatchNorm layer of `model` accumulate statistics over at least `window` images, in place.

    The training loop, the parameters and every evaluation output stay as they are.

    Args:
        steps: The run's length in optimizer updates. It only sizes the warm-up.
        method: `cmbn`, `cmbn-exact`, `cmbn-darknet`, `cbn`, `cbn-naive`, `bn` or `frozen`.
        burn_in: The update at which the warm-up is half over. Pretrained layers skip it.
        exclude: Modules to leave alone, with all inside them: the modules, their names, or patterns like `head.*`.
    """
    if method not in METHODS:
        raise ValueError(f"method={method!r}: expected {', '.join(METHODS)}. No other keeps the model's outputs.")
    for name, value, minimum in (("steps", steps, 1), ("window", window, 1), ("burn_in", burn_in, 0)):
        if value is not None and not (value >= minimum and value == int(value)):
            raise ValueError(f"{name}={value!r}: expected an integer, {minimum} or more.")
    if burn_in is None:
        fraction = METHODS[method].warmup_fraction
        burn_in = round(fraction * steps) if steps else DEFAULT_BURN_IN * bool(fraction)
    excluded = find_excluded_modules(model, exclude)

    revert(model)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, _BatchNorm)}
    skipped = {
        name: reason for name, layer in layers.items() if layer not in excluded and (reason := get_skip_reason(layer))
    }
    if skipped or not layers:
        reasons = "; ".join(f"{name or 'the model'}, which {reason}" for name, reason in skipped.items())
        warnings.warn(f"cmbn.convert skipped {reasons or 'the model, which has no BatchNorm layer'}.", stacklevel=2)
    for name, layer in layers.items():
        if layer not in excluded and name not in skipped:
            layer.__class__ = get_converted_class(type(layer))  # type: ignore[arg-type]
            assert isinstance(layer, ConvertedNorm)
            layer.enable_cmbn(METHODS[method], int(window), int(burn_in))
    for module in filter(is_supported_source, model.modules()):
        module.register_forward_hook(record_source_hook, prepend=True)
    return model


def revert[Model: nn.Module](model: Model) -> Model:
    """Turn the converted layers of `model` back into what they were, with their trained values. Works in place."""
    for module in model.modules():
        if isinstance(module, ConvertedNorm):
            module.restore_original_class()
        for key in [key for key, hook in module._forward_hooks.items() if hook is record_source_hook]:
            del module._forward_hooks[key]
    return model


@contextmanager
def collect_statistics(model: nn.Module) -> Iterator[None]:
    """In this block, a forward pass of the converted `model` takes the statistics of a whole batch, without gradients.

    Until the next weight update, every mini-batch is then normalized by them, as BN on that batch would.
    """
    layers = [each for each in model.modules() if isinstance(each, ConvertedNorm)]
    if not layers or any(layer.method.accumulator is not CmBNAccumulator for layer in layers):
        raise ValueError("collect_statistics needs a model from cmbn.convert, with method='cmbn' or 'cmbn-exact'.")
    try:
        for layer in layers:
            layer.driver.is_collecting = True
        with torch.no_grad():
            yield
    finally:
        for layer in layers:
            layer.driver.is_collecting = False


def summarize(model: nn.Module) -> str:
    """Return a table of the BN layers of `model`, with what each did in its latest training pass."""
    names, rows = {module: name for name, module in model.named_modules()}, []
    for layer, name in names.items():
        if isinstance(layer, ConvertedNorm):
            phase, image_count = layer.driver.last_pass if layer.training else ("evaluation", 0)
            source = "none: no compensation" if layer.driver.is_compensation_disabled else "not yet known"
            source = names.get(layer.source.layer, "outside the model") if layer.source else source
            rows.append((name, layer.method_name, phase, f"{min(image_count, layer.window)}/{layer.window}", source))
        elif isinstance(layer, _BatchNorm):
            rows.append((name, "not converted", "", "", ""))
    return tabulate(rows, ("layer", "method", "phase", "window", "source layer"), disable_numparse=True)


def find_excluded_modules(model: nn.Module, exclude: str | nn.Module | Iterable[str | nn.Module]) -> set[nn.Module]:
    named = dict(model.named_modules(remove_duplicate=False))
    excluded: set[nn.Module] = set()
    for each in [exclude] if isinstance(exclude, str | nn.Module) else exclude:
        roots = [
            one for name, one in named.items() if one is each or (isinstance(each, str) and fnmatchcase(name, each))
        ]
        if not roots:
            raise ValueError(f"exclude: the model has no module {each!r}. Its names are in model.named_modules().")
        excluded.update(module for root in roots for module in root.modules())
    return excluded


def get_skip_reason(layer: _BatchNorm) -> str | None:
    if isinstance(layer, CmBNBase):
        return "uses CmBN already"
    if isinstance(layer, LazyModuleMixin):
        return "is lazy: run the model once first"
    if not layer.track_running_stats:
        return "keeps no running statistics"
    if isinstance(layer, nn.SyncBatchNorm) and type(layer) is not nn.SyncBatchNorm:
        return "is a subclass of SyncBatchNorm: convert the model before it is made so"
    return None
