"""Keeping training images out of validation. Images are identified by content, so they may be moved or renamed."""

import hashlib
from collections.abc import Sequence, Set
from dataclasses import replace

from ...data.dataset import DatasetSplits, Sample
from ...utils.errors import InputError
from ...utils.files import StrPath
from ...utils.logging import log_message, show_progress


def hash_images(samples: Sequence[Sample]) -> list[int]:
    """Return a 64-bit hash of the image file of each of `samples`."""
    return [
        int.from_bytes(hashlib.sha256(sample.image.read_bytes()).digest()[:8])
        for sample in show_progress(samples, "Hashing images", unit="image")
    ]


def exclude_training_images(
    dataset: DatasetSplits, split: str, training_image_hashes: Set[int], data: StrPath
) -> DatasetSplits:
    """Return `dataset`, read from `data`, without the images of `split` that are in `training_image_hashes`."""
    if not training_image_hashes:
        return dataset
    samples = dataset.splits[split]
    pairs = zip(samples, hash_images(samples), strict=True)
    unseen = [sample for sample, image_hash in pairs if image_hash not in training_image_hashes]
    if not any(len(sample.labels) for sample in unseen):
        raise InputError(
            f"{data}: the model was trained on all labeled images of the {split} split, so they cannot validate it. "
            "Add new images to that split. To score the training images, use `cmbn val --split train`."
        )
    if excluded_count := len(samples) - len(unseen):
        log_message(f"{data}: excluded {excluded_count:,} of {len(samples):,} {split} images: they were trained on.")
    return replace(dataset, splits={**dataset.splits, split: unseen})
