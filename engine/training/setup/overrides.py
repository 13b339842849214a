"""The arguments of `fit` that replace values of the cfg."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Self

from ....cfg import Config, Net
from ....cfg.config import build_config
from ....cfg.heads import Head
from ....cfg.layers import Layer, Shortcut, Upsample
from ....cfg.overrides import Size, override_layers
from ....cfg.sections import DARKNET_CASE, Option, Section, Settings, format_value
from ....utils.errors import InputError, format_suggestion
from ....utils.logging import log_message

# These cfg keys have an argument of their own, which also adapts the settings that depend on them.
ARGUMENT_NAMES = {
    "max_batches": "iterations",
    "batch": "batch",
    "subdivisions": "subdivisions",
    "learning_rate": "lr",
    "norm": "norm",
}


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """None keeps the cfg's value or the automatic one."""

    iterations: int | None = None
    epochs: float | None = None
    batch: int | None = None
    subdivisions: int | None = None
    img_size: Size | None = None
    tile_size: Size | None = None
    norm: str | None = None
    lr: float | None = None
    freeze: int | str | None = None
    values: Mapping[str, str] = field(default_factory=dict)  # of `--set`, as cfg text by key

    def __post_init__(self) -> None:
        if self.iterations is not None and self.epochs is not None:
            raise InputError("Pass iterations or epochs, not both.")
        if self.iterations is not None and self.iterations < 1:
            raise InputError(f"iterations {self.iterations}: expected 1 or more.")
        for name, value in (("epochs", self.epochs), ("lr", self.lr)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} {value}: expected a number above 0.")

    def add_values(self, values: Mapping[str, object], config: Config) -> Self:
        """Return a copy with the cfg keys in `values`, which must be valid for `config`."""
        texts = {
            DARKNET_CASE.get(key.lower(), key.lower()): "".join(
                format_value(int(value) if isinstance(value, bool) else value).split()
            )
            for key, value in values.items()
        }
        net = apply_values(config, texts).net
        arguments = {name: getattr(net, key) for key, name in ARGUMENT_NAMES.items() if key in texts}
        for key, name in (ARGUMENT_NAMES | {"width": "img_size", "height": "img_size"}).items():
            if key in texts and getattr(self, name) is not None:
                raise InputError(f"--set {key} conflicts with --{name.replace('_', '-')}. Pass one of them.")
        return replace(self, **arguments, values={key: texts[key] for key in texts if key not in ARGUMENT_NAMES})


def get_declared_keys(settings_type: type[Settings]) -> set[str]:
    return {declaration.metadata["name"] or declaration.name for declaration in fields(settings_type)}


def apply_values(config: Config, values: Mapping[str, str]) -> Config:
    """Return `config` with each key of `values` set in [net], or else in every head."""
    net_keys = get_declared_keys(Net)
    head_keys = get_declared_keys(type(config.last_head)) - get_declared_keys(Layer) - {"classes", "mask"}
    for key in values.keys() - net_keys - head_keys:
        hint = format_suggestion(key, sorted(net_keys | head_keys)) or " Edit a copy of a run's model.cfg instead."
        raise InputError(f"--set {key}: expected a key of [net], or one that all heads can share.{hint}")

    def set_options(section: Section, keys: set[str]) -> Section:
        options = [Option(key, value, "--set") for key, value in values.items() if key in keys]
        kept = section.override_options(**{option.key: None for option in options}).options
        return replace(section, options=(*kept, *options))

    layers = (set_options(node.section, head_keys if isinstance(node.layer, Head) else set()) for node in config.nodes)
    return build_config([set_options(config.net_section, net_keys), *layers])


def count_backbone_layers(config: Config) -> int:
    """Return the number of layers up to the last residual block or downsampling before any upsampling or head."""
    layer_count = 0
    for index, node in enumerate(config.nodes):
        if isinstance(node.layer, Upsample | Head):
            break
        if isinstance(node.layer, Shortcut) or node.shape.stride > node.inputs[0].stride:
            layer_count = index + 1
    return layer_count


def freeze_layers(config: Config, freeze: int | str) -> Config:
    """Return `config` in which exactly the first `freeze` layers, or those of the "backbone", are never trained."""
    max_count = max(config.heads) - 1
    if freeze != "backbone" and not (str(freeze).isdecimal() and int(freeze) <= max_count):
        raise InputError(f"freeze {freeze}: expected backbone, or a layer count from 0 to {max_count}.")
    layer_count = count_backbone_layers(config) if freeze == "backbone" else int(freeze)
    log_message(f"Freezing the first {layer_count} of {len(config.nodes)} layers.")
    return override_layers(config, lambda index, _: {"stopbackward": 1 if index == layer_count - 1 else None})
