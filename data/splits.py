"""The names of the splits, and keeping the training images apart from the validation images."""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from .dataset import Sample

SPLIT_SPELLINGS = {
    "train": ("train", "training", "trainval"),
    "val": ("val", "valid", "validation", "validate", "eval", "evaluation"),
    "test": ("test", "testing"),
}
SPLIT_BY_SPELLING = {spelling: split for split, spellings in SPLIT_SPELLINGS.items() for spelling in spellings}
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_BY_SPELLING)})(?![a-z])", re.IGNORECASE)
AFFIX = r"(?:[-_ ]?(?:\d{4}|obj|set|dataset|data|split|list|images?|imgs?)[-_ ]?)*"
SPLIT_NAME = re.compile(rf"{AFFIX}({'|'.join(SPLIT_BY_SPELLING)}){AFFIX}", re.IGNORECASE | re.ASCII)

HELD_OUT_FRACTION = 0.1
ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-z]+\.\w+", re.IGNORECASE)


def find_split(*names: str) -> str | None:
    """Return the split that the first of `names` to name one stands for, as `Validation` or `train2017` do."""
    return next((SPLIT_BY_SPELLING[match[1].lower()] for name in names if (match := SPLIT_NAME.fullmatch(name))), None)


def find_file_split(file: Path) -> str | None:
    """Return the split that a word in the name of the annotation `file`, or else its directory, stands for."""
    return find_split(*SPLIT_WORD.findall(file.stem), file.parent.name)


def split_train_val[T: (Sample, Path)](
    items: Sequence[T], has_boxes: Callable[[Path], bool] | None = None
) -> tuple[list[T], list[T]]:
    """Partition `items`, samples or image paths, into training items and a held-out tenth.

    The partition depends on the file names, not on the order of `items` or the location of the dataset. Roboflow's
    augmented copies of one photo stay together. If the tenth has no boxes it cannot be scored, so one labeled image
    is added: samples carry their labels, and for paths `has_boxes` tells.
    """
    images = [item.image if isinstance(item, Sample) else item for item in items]
    if has_boxes is None:
        has_boxes = {item.image for item in items if isinstance(item, Sample) and len(item.labels)}.__contains__
    photos: dict[Path, list[Path]] = {}
    for image in images:
        photos.setdefault(Path(copy[1]) if (copy := ROBOFLOW_COPY.fullmatch(image.name)) else image, []).append(image)
    groups = [photos[key] for key in sorted(photos, key=lambda key: (zlib.crc32(os.fsencode(key.name)), key))]
    held_out = {image for group in groups[: max(1, round(HELD_OUT_FRACTION * len(groups)))] for image in group}
    held_out.update(next((group for group in groups if any(map(has_boxes, group))), ()))
    by_image = dict(zip(images, items, strict=True))
    train = [item for image, item in zip(images, items, strict=True) if image not in held_out]
    return train, [by_image[image] for image in sorted(held_out)]


def find_duplicates(images: Iterable[Path], references: Iterable[Path]) -> dict[Path, Path]:
    """Map each of `images` to the one of `references` with the same bytes, if any. Reads only files of equal size."""
    groups = [{path: path.stat().st_size for path in paths if path.is_file()} for paths in (images, references)]
    common_sizes = set(groups[0].values()) & set(groups[1].values())
    digests, reference_digests = (
        {path: hashlib.sha256(path.read_bytes()).digest() for path, size in sizes.items() if size in common_sizes}
        for sizes in groups
    )
    by_digest = {digest: path for path, digest in reference_digests.items()}
    return {path: by_digest[digest] for path, digest in digests.items() if digest in by_digest}
