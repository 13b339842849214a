"""The initial network of a run: random values, overwritten by pretrained weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...cfg import Config
from ...cfg.class_names import make_placeholder_names
from ...cfg.heads import Head
from ...cfg.overrides import override_classes, to_darknet_config
from ...utils.errors import InputError
from ...utils.logging import log_message
from ..network import Network
from .checkpoint import Model, build_darknet_model, is_checkpoint, read_checkpoint
from .class_matching import match_classes
from .darknet_weights import iter_weight_tensors, load_weights
from .download import is_timm_name
from .imagenet import read_timm_backbone
from .weights_file import WeightsFile


@dataclass(frozen=True)
class Pretrained:
    path: Path
    model: Model
    layer_count: int  # Only the first layers of `model` are loaded if the file is a backbone.

    def match_head_classes(self, names: Sequence[str]) -> dict[int, int]:
        """Map indices of `names` to the pretrained classes that initialize them. If empty, the heads are new."""
        if self.layer_count < min(self.model.network.config.heads):
            return {}
        class_map = match_classes(self.model.names, names)
        if len(names) == len(self.model.names) and all(new == old for new, old in class_map.items()):
            return {index: index for index in range(len(names))}  # No class has moved, so the others were renamed.
        return class_map


def read_pretrained(weights: Path, config: Config, cfg_class_count: int) -> Pretrained:
    """Read `weights` for the layers of `config`. `cfg_class_count` is `classes` as the cfg file states it."""
    if is_timm_name(weights):
        return Pretrained(weights, *read_timm_backbone(weights))
    if is_checkpoint(weights):
        return Pretrained(weights, read_checkpoint(weights).model, len(config.nodes))
    file = WeightsFile(weights)
    # A backbone ends before the first head, so its size does not depend on the class count.
    if file.size not in file.get_layer_offsets(config)[: min(config.heads) - 1]:
        config = override_classes(config, file.infer_class_count(config) or cfg_class_count)
    network = Network(to_darknet_config(config))
    layer_count = load_weights(file, network)
    return Pretrained(weights, build_darknet_model(file, network), layer_count)


def build_network(config: Config, cfg_class_count: int, weights: Path | None) -> Network:
    """Return `initialize_network` for `config` and the file `weights`, for callers that have no class names."""
    pretrained = read_pretrained(weights, config, cfg_class_count) if weights else None
    return initialize_network(config, pretrained, make_placeholder_names(config.classes))


def initialize_network(config: Config, pretrained: Pretrained | None, names: Sequence[str]) -> Network:
    """Return the network of `config` for the classes `names`, with random values where `pretrained` has none."""
    network = Network(config)
    network.initialize_weights()
    if pretrained:
        load_pretrained(network, pretrained, names)
    elif frozen_count := config.count_frozen_layers(config.net.max_batches):
        log_message(f"stopbackward keeps the first {frozen_count} layers at their random values. Pass --weights.")
    return network


def load_pretrained(network: Network, pretrained: Pretrained, names: Sequence[str]) -> None:
    """Copy the tensors of `pretrained` into `network`. In the heads, each of `names` gets the rows of its class."""
    config = network.config
    source = pretrained.model.network
    class_map = pretrained.match_head_classes(names)
    source_tensors = {(index, name): tensor for index, name, tensor in iter_weight_tensors(source)}
    for index, name, tensor in iter_weight_tensors(network):
        head = config.heads.get(index + 1)
        is_absent = "running" in name and not source.config.net.has_running_statistics
        if index >= pretrained.layer_count or is_absent or (head and not class_map):
            continue
        row_count = head.get_filter_count(source.config.classes) if head else len(tensor)
        source_tensor = source_tensors.get((index, name))
        if source_tensor is None or source_tensor.shape != (row_count, *tensor.shape[1:]):
            raise InputError(f"{pretrained.path}: layer {index} differs from the cfg's. Pass the cfg it was made with.")
        if head:
            copy_head_rows(tensor, source_tensor, head, class_map)
        else:
            tensor.copy_(source_tensor)
    for layer in network.norm_layers.values():
        layer.detect_pretrained_statistics()
    heads = f" The heads keep {len(class_map)} of the {len(names)} classes." if class_map else " The heads are new."
    log_message(f"{pretrained.path}: loaded {pretrained.layer_count} of {len(config.nodes)} layers.{heads}")


def copy_head_rows(destination: Tensor, source: Tensor, head: Head, class_map: dict[int, int]) -> None:
    """For each anchor of `head`, copy the box rows, the objectness row and the class rows in `class_map`."""
    offset = head.BOX_ENTRIES + 1
    pairs = [(row, row) for row in range(offset)] + [(offset + new, offset + old) for new, old in class_map.items()]
    destination_rows, source_rows = torch.tensor(pairs).T
    shape = len(head.anchor_mask), -1
    destination.unflatten(0, shape)[:, destination_rows] = source.unflatten(0, shape)[:, source_rows]
