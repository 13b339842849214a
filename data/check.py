"""Statistics and warnings for a dataset that was read without errors."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from ..cfg import Config
from ..cfg.anchors import get_used_anchor_indices
from ..cfg.heads import Region
from ..utils.boxes import Floats
from ..utils.images import read_image_geometry
from .anchors import compute_mean_best_iou, get_box_sizes
from .dataset import DatasetSplits, Sample
from .splits import find_duplicates

MAX_MEASURED_IMAGES = 2_000  # images, for the sizes of the boxes
MIN_MEAN_IOU = 0.5  # the mean IoU of a box with its best anchor
MIN_MEDIAN_BOX_SIDE = 12  # pixels
MIN_BOX_SIDE, MAX_SMALL_BOX_FRACTION = 3, 0.1  # pixels a side, and a fraction of the boxes


def count_classes(samples: Sequence[Sample], classes: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the box count and the image count in `samples` for each of the `classes` classes."""
    image_indices = np.repeat(np.arange(len(samples)), [len(sample.labels) for sample in samples])
    labels = np.concatenate([sample.labels[:, 0] for sample in samples]).astype(np.intp)
    return np.bincount(labels, minlength=classes), np.bincount(
        np.unique(image_indices * classes + labels) % classes, None, classes
    )


def get_input_box_sizes(config: Config, samples: Sequence[Sample]) -> Floats:
    """Return (N, 2) box sizes in the input pixels of `config`, from an evenly spaced subset of `samples`."""
    labeled = [sample for sample in samples if len(sample.labels)]
    net = config.net
    subset = labeled[:: len(labeled) // MAX_MEASURED_IMAGES + 1]
    return get_box_sizes(subset, net.width, net.height, net.letter_box, net.tile_size)


def get_input_anchors(config: Config) -> Floats:
    """Return the (K, 2) anchors of `config` in input pixels."""
    head = config.last_head
    stride = config.nodes[max(config.heads)].shape.stride
    sizes = np.array(head.sizes, np.float32)[get_used_anchor_indices(config)]
    return sizes * np.float32(stride if isinstance(head, Region) else 1)


def compute_downscale_factor(config: Config, samples: Sequence[Sample]) -> float:
    """Return the median ratio of the side of an image in `samples` to that of the input of `config`."""
    geometries = (read_image_geometry(sample.image) for sample in samples[:: len(samples) // MAX_MEASURED_IMAGES + 1])
    areas = [width * height for width, height, _ in geometries]
    return float(np.sqrt(np.median(areas) / (config.net.width * config.net.height)))


def find_dataset_warnings(dataset: DatasetSplits, config: Config) -> Iterator[str]:
    """Yield the warnings about training `config` on `dataset`."""
    yield from find_cross_split_duplicates(dataset)
    for split, samples in dataset.splits.items():
        boxes, _ = count_classes(samples, len(dataset.names))
        if absent := [name for name, count in zip(dataset.names, boxes, strict=True) if not count]:
            remainder = f" and {len(absent) - 5} more" * (len(absent) > 5)
            effect = "cannot be learned" if split == "train" else "cannot be scored"
            yield f"The {split} split has no boxes of {', '.join(absent[:5])}{remainder}, which therefore {effect}."
    samples = dataset.splits.get("train") or next(iter(dataset.splits.values()))
    sizes = get_input_box_sizes(config, samples)
    prefix = f"At {config.net.width}x{config.net.height},"
    small_fraction = (sizes.min(1) < MIN_BOX_SIDE).mean()
    median_side = np.median(np.sqrt(sizes.prod(1)))
    is_small = small_fraction > MAX_SMALL_BOX_FRACTION or median_side < MIN_MEDIAN_BOX_SIDE
    if is_small and not config.net.tile_size and (factor := compute_downscale_factor(config, samples)) >= 2:
        yield (
            f"{prefix} the images shrink {factor:.0f} times, and a median box to {median_side:.0f} pixels a side. "
            f"To keep their resolution, pass --tile-size {max(config.net.width, config.net.height)}."
        )
    elif small_fraction > MAX_SMALL_BOX_FRACTION:
        yield f"{prefix} {small_fraction:.0%} of the boxes are under {MIN_BOX_SIDE} pixels across. Increase --img-size."
    if (mean_iou := compute_mean_best_iou(sizes, get_input_anchors(config))) < MIN_MEAN_IOU:
        yield f"{prefix} the anchors fit badly, with a mean IoU of {mean_iou:.2f}. Run `cmbn anchors`."


def find_cross_split_duplicates(dataset: DatasetSplits) -> Iterator[str]:
    """Yield a warning for each pair of splits in `dataset` that contain identical files."""
    for a, b in combinations(dataset.splits, 2):
        if duplicates := find_duplicates(*([sample.image for sample in dataset.splits[split]] for split in (a, b))):
            example = " and ".join(dict.fromkeys(map(str, next(iter(duplicates.items())))))
            yield f"The {a} and {b} splits share {len(duplicates):,} images, such as {example}."
