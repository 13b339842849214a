"""Automatic settings: the cfg for fine-tuning, the length of the run and the anchors.

None of them applies to a cfg that is passed as a file.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from ....cfg import Config, load_config
from ....cfg.anchors import copy_anchors, drop_unused_anchors
from ....cfg.config import build_config
from ....cfg.heads import Region
from ....cfg.overrides import override_heads, override_layers, override_net
from ....data.anchors import compute_kmeans_anchors, compute_mean_best_iou
from ....data.check import get_input_anchors, get_input_box_sizes
from ....data.dataset import Sample
from ....models.io.checkpoint import find_sidecar_file, is_checkpoint, read_checkpoint
from ....models.io.download import is_timm_name
from ....models.io.imagenet import build_timm_config
from ....models.io.weights_file import WeightsFile
from ....utils.errors import InputError
from ....utils.files import StrPath
from ....utils.logging import log_message

FULL_CFG = "yolov4-cmbn.cfg"
TINY_CFG = "yolov4-tiny-cmbn.cfg"
REFERENCE_IMAGE_COUNT = 300
REFERENCE_EPOCHS = 300
FINE_TUNE_EPOCH_FRACTION = 1 / 3
FINE_TUNE_OVERRIDES = {"muon": None, "grow_from": None, "learning_rate": 0.001}  # Small steps preserve the features.
MIN_ANCHOR_IOU = 0.6  # the mean IoU of a box with its best anchor
MIN_ANCHOR_IOU_GAIN = 0.1
MIN_BOXES_PER_ANCHOR = 10  # distinct sizes; with fewer, k-means overfits the training set


def resolve_config(cfg: StrPath | None, weights: Path | None) -> tuple[str, Config]:
    """Return the run's name and config. Without `cfg`, it is that of `weights` or the built-in one that they match."""
    if cfg is not None and Path(cfg).is_file():
        return Path(cfg).stem, load_config(cfg)
    if weights and is_timm_name(weights):
        if cfg is not None:
            raise InputError(f"--cfg {cfg}: {weights} has its own layers. Remove --cfg.")
        return weights.stem, build_timm_config(weights)[0]
    pretrained = read_weights_config(weights) if weights else None
    if pretrained and cfg is None:
        return "fine-tuned", override_net(apply_default_hyperparameters(pretrained), **FINE_TUNE_OVERRIDES)
    cfg = cfg or (TINY_CFG if weights and matches_tiny_cfg(WeightsFile(weights)) else FULL_CFG)
    config = load_config(cfg)
    if pretrained:  # Trained heads depend on their anchors.
        config = copy_task_settings(copy_anchors(config, pretrained), pretrained)
    return Path(cfg).stem, override_net(config, **FINE_TUNE_OVERRIDES) if weights else config


def read_weights_config(weights: Path) -> Config | None:
    """Return the config in the checkpoint `weights`, or in the sidecar file of a Darknet file."""
    if is_checkpoint(weights):
        return read_checkpoint(weights).model.network.config
    return load_config(path) if (path := find_sidecar_file(weights, ".cfg")) else None


def matches_tiny_cfg(file: WeightsFile) -> bool:
    """Return whether `file` has the size of the tiny network at any class count, or of its first layers."""
    tiny = load_config(TINY_CFG)
    return file.size in file.get_layer_offsets(tiny) or file.infer_class_count(tiny) is not None


def apply_default_hyperparameters(source: Config) -> Config:
    """Keep the layers, input, loss and task settings of `source`, and take all others from the tiny cfg."""
    net = source.net
    tiny = load_config(TINY_CFG)
    net_section = tiny.net_section.override_options(width=net.width, height=net.height, channels=net.channels)
    config = build_config([net_section, *source.sections[1:]])
    config = override_heads(config, jitter=tiny.last_head.jitter, resize=tiny.last_head.resize, random=None)
    config = override_layers(config, lambda *_: {"stopbackward": None, "counters_per_class": None})
    return override_net(copy_task_settings(config, source), norm="cmbn" if net.has_running_statistics else net.norm)


def copy_task_settings(config: Config, source: Config) -> Config:
    """Copy from `source` to `config` the settings that say which changes to an image preserve its labels.

    Classes may depend on orientation, color, aspect ratio, position or size.
    """
    net = source.net
    color = {"channels": net.channels, "hue": net.hue, "saturation": net.saturation, "exposure": net.exposure}
    config = override_net(config, flip=int(net.flip), letter_box=int(net.letter_box), **color)
    config = override_net(config, flip_vertical=int(net.flip_vertical) or None, rotate90=int(net.rotate90) or None)
    if net.tile_size:  # The input size sets the scale of a tile.
        tiles = {"tile_size": net.tile_size, "tile_overlap": net.tile_overlap}
        config = override_net(config, width=net.width, height=net.height, **tiles)
    if "mosaic" in source.net_section.options_by_key and not net.mosaic:  # Older cfgs predate the key.
        config = override_net(config, mosaic=0)
    return config if source.last_head.jitter else override_heads(config, jitter=0, resize=source.last_head.resize)


def get_default_epochs(image_count: int, is_fine_tuning: bool) -> int:
    """Return 300 epochs for an `image_count` of 300, halved per factor of 16, and a third if `is_fine_tuning`."""
    fraction = FINE_TUNE_EPOCH_FRACTION if is_fine_tuning else 1
    epochs: int = math.ceil(REFERENCE_EPOCHS * (REFERENCE_IMAGE_COUNT / image_count) ** 0.25 * fraction)
    task = "fine-tuning" if is_fine_tuning else "training"
    log_message(f"The default for {task} on {image_count:,} images is {epochs} epochs. Pass --epochs to change it.")
    return epochs


def refit_anchors(config: Config, samples: Sequence[Sample]) -> Config:
    """Return `config` with k-means anchors for the boxes of `samples`, if its own anchors match them poorly."""
    sizes = get_input_box_sizes(config, samples)
    current_anchors = get_input_anchors(config)
    current_iou = compute_mean_best_iou(sizes, current_anchors)
    distinct_count = len(set(map(tuple, sizes.round())))
    if current_iou >= MIN_ANCHOR_IOU or distinct_count < MIN_BOXES_PER_ANCHOR * len(current_anchors):
        return config
    anchors = compute_kmeans_anchors(sizes, len(current_anchors))
    if anchors.iou < current_iou + MIN_ANCHOR_IOU_GAIN:
        return config
    log_message(f"Refitted the anchors, from mean IoU {current_iou:.2f} to {anchors.iou:.2f}: {anchors.format_sizes()}")
    new_sizes = anchors.sizes.round().clip(1).astype(int)
    if isinstance(config.last_head, Region):  # Its anchors are in cells.
        return override_heads(config, anchors=(new_sizes / config.nodes[max(config.heads)].shape.stride).tolist())
    return override_heads(drop_unused_anchors(config), anchors=new_sizes.tolist())
