"""Finding the files of a dataset that would go unused or cannot be decoded."""

import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path

from ..utils.errors import InputError
from ..utils.images import SUFFIXES, UNSUPPORTED_SUFFIXES, read_image
from ..utils.logging import show_progress
from .dataset import DatasetIndex


def find_unused_files(index: DatasetIndex, images: Collection[Path]) -> Iterator[str]:
    """Yield a warning for each image and label file of `index` that `images`, those of all splits, do not cover."""
    # A list may reach one directory by several paths, so files are compared by their real directory and name.
    directories = {directory: directory.resolve() for directory in {image.parent for image in images}}

    def get_key(file: Path) -> tuple[Path, str]:
        if (directory := file.parent) not in directories:
            directories[directory] = directory.resolve()
        return directories[directory], file.name

    siblings = (file for directory in list(directories) for file in directory.glob("[!.]*"))
    candidates = index.all_images or [
        file for file in siblings if file.suffix.lower() in SUFFIXES | UNSUPPORTED_SUFFIXES
    ]
    listed = {get_key(image): image for image in [*images, *index.excluded]}
    unlisted = sorted({key: image for image in candidates if (key := get_key(image)) not in listed}.values())
    for image in unlisted:
        if image.suffix.lower() in SUFFIXES:
            yield f"{image}: this image is in no split, so it is not used."
        else:
            yield f"{image}: this image type is not supported, so it is not used. Convert it to JPEG or PNG."

    owners: dict[tuple[Path, str], Path] = {}
    for image in [*listed.values(), *unlisted]:
        with suppress(InputError):  # Reading the sample reports it.
            if (file := index.find_label_file(image)) and (owner := owners.setdefault(get_key(file), image)) != image:
                yield f"{file}: labels both {owner} and {image}. Rename one of the images."
    for file in sorted(index.list_label_files(images)):
        if get_key(file) not in owners and index.is_label_file(file):
            yield f"{file}: this label file belongs to no image that was read."


def find_corrupt_images(images: Sequence[Path]) -> list[str]:
    """Decode `images`, and return an error for each that is unreadable or incomplete."""

    def find_error(image: Path) -> str | None:
        try:
            read_image(image, verify=True)
        except InputError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        # One future per image of a large dataset would take more memory than its labels.
        errors = (error for batch in batched(images, 1000) for error in pool.map(find_error, batch))
        return list(filter(None, show_progress(errors, "Checking images", total=len(images), unit="image")))
