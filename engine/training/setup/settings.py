"""Resolving the arguments of `fit` into a cfg and a data set. Nothing here writes a file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ....cfg import Config
from ....cfg.anchors import drop_unused_anchors
from ....cfg.overrides import (
    override_batch,
    override_classes,
    override_net,
    override_training_input,
    rescale_schedule,
    resolve_norm,
)
from ....data import synthetic
from ....data.dataset import DatasetSplits
from ....data.reader import read_dataset
from ....data.tiles import get_epoch_length
from ....models.io.pretrained import Pretrained, read_pretrained
from ....utils.files import StrPath
from ....utils.logging import log_message
from . import demo
from .defaults import get_default_epochs, refit_anchors, resolve_config
from .overrides import Overrides, apply_values, freeze_layers
from .runtime import Runtime, prepare_splits

# A run from scratch that is below both limits would do better from pretrained weights.
SMALL_DATASET_IMAGE_COUNT = 10_000
SHORT_RUN_IMAGES_SEEN = 500_000
SCHEDULE_KEYS = ("burn_in", "steps", "step", "sgdr_cycle", "gamma")  # `rescale_schedule` changes these.


@dataclass(frozen=True)
class RunSettings:
    name: str  # of the default run directory
    config: Config
    pretrained: Pretrained | None
    names: tuple[str, ...]
    dataset: DatasetSplits | None  # None if the data is still to be generated
    training_image_hashes: list[int]


def resolve_settings(
    cfg: StrPath | None,
    data: StrPath | None,
    weights: Path | None,
    overrides: Overrides,
    values: Mapping[str, object],
    runtime: Runtime,
) -> RunSettings:
    """Combine `cfg`, `weights`, `overrides` and the cfg `values` with the defaults for `data` and `runtime`."""
    use_auto_defaults = cfg is None or not Path(cfg).is_file()
    name, base_config = resolve_config(cfg, weights)
    overrides = overrides.add_values(values, base_config)
    config = apply_values(
        override_training_input(base_config, overrides.img_size, overrides.tile_size), overrides.values
    )
    subdivisions = overrides.subdivisions
    if data is None:
        keep_size = overrides.img_size is not None or bool(overrides.values.keys() & {"width", "height"})
        config = demo.configure_demo(config, runtime.device, runtime.precision, keep_size)
        config = apply_values(config, overrides.values)
    elif runtime.device.type == "cuda" and subdivisions is None and use_auto_defaults:
        subdivisions = 1  # The memory search raises it until the mini-batch fits.
    config = override_batch(config, overrides.batch, subdivisions)
    config = override_net(config, norm=overrides.norm) if overrides.norm else config
    config = override_net(config, learning_rate=overrides.lr) if overrides.lr else config
    config = config if overrides.freeze is None else freeze_layers(config, overrides.freeze)
    iterations = overrides.iterations
    epochs = overrides.epochs
    # Report errors in the cfg before the slow check of the images.
    rescale_schedule(
        resolve_norm(config, None), 1 if iterations or epochs else config.net.max_batches
    ).check_trainable()

    dataset = None if data is None else read_dataset(data, "train", "val", decode=runtime.distributed.is_main_process)
    names = dataset.names if dataset else synthetic.NAMES
    config = override_classes(config, len(names))
    if config.classes != base_config.classes:
        log_message(f"Resized the heads from {base_config.classes} classes to the data's {config.classes}.")
    pretrained = read_pretrained(weights, config, base_config.classes) if weights else None
    hashes = sorted(pretrained.model.training_image_hashes) if pretrained else []
    if data is not None and dataset:
        dataset, hashes = prepare_splits(dataset, data, hashes)
    image_count = (
        get_epoch_length(dataset.splits["train"], config.net.tile_size) if dataset else demo.IMAGE_COUNTS["train"]
    )
    if dataset and use_auto_defaults:
        if "anchors" not in overrides.values and not (pretrained and pretrained.match_head_classes(names)):
            config = refit_anchors(config, dataset.splits["train"])
        if not (iterations or epochs):
            epochs = get_default_epochs(image_count, is_fine_tuning=pretrained is not None)
    if epochs:
        iterations = math.ceil(epochs * image_count / config.net.batch)
    config = drop_unused_anchors(rescale_schedule(config, iterations) if iterations else config)
    config = apply_values(config, {key: value for key, value in overrides.values.items() if key in SCHEDULE_KEYS})
    resolve_norm(config, None).check_trainable()
    is_short = config.net.max_batches * config.net.batch < SHORT_RUN_IMAGES_SEEN
    if dataset and not pretrained and is_short and image_count < SMALL_DATASET_IMAGE_COUNT:
        log_message(
            f"On {image_count:,} images, fine-tuning usually beats a short run from scratch: "
            "try --weights timm/resnet18.a1_in1k, without --cfg."
        )
    return RunSettings(name, config, pretrained, names, dataset, hashes)
