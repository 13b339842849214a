"""From the `--data` argument to validated samples."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..utils.errors import InputError, raise_if_errors, truncate_lines
from ..utils.files import StrPath
from ..utils.logging import log_message, show_progress
from .audit import find_corrupt_images, find_unused_files
from .dataset import DatasetSplits, Diagnostics, Sample
from .formats.detection import read_dataset_index
from .splits import SPLIT_SPELLINGS, find_duplicates, split_train_val

__all__ = ["DatasetReader", "list_split_images", "read_dataset", "read_dataset_index", "split_train_val"]


def read_dataset(data: StrPath, *splits: str, decode: bool = True, hold_out: bool = True) -> DatasetSplits:
    """Read `splits` of the dataset `data`, or all of its splits as they are listed. Log the warnings.

    All errors in the lists and labels, and with `decode` in the images, are raised together. With `hold_out`, the
    training split contains no validation image, and a dataset without a validation split gets one.

    A dataset with only a validation split is partitioned if "train" is requested, and returned whole otherwise:
    only the caller knows whether its model was trained on it.
    """
    reader = DatasetReader(data, splits)
    dataset = reader.read_splits(decode=decode, hold_out=hold_out)
    for warning in truncate_lines(reader.diagnostics.warnings):
        log_message(f"warning: {warning}")
    return dataset


def list_split_images(data: StrPath, split: str) -> list[Path]:
    """Return the images of `split` in the dataset `data`, for commands that need no labels."""
    reader = DatasetReader(data, [split])
    images = reader.select_images(hold_out=True)
    raise_if_errors(reader.diagnostics.errors)
    return images[split]


class DatasetReader:
    """One reading of `splits`, or of all splits, of the dataset `data`, with its diagnostics."""

    def __init__(self, data: StrPath, splits: Sequence[str] = ()) -> None:
        self.data = data
        self.index = read_dataset_index(data, *splits)
        self.splits = splits
        self.sources: dict[str, Callable[[], list[Path]]] = {
            split: cache(self.index.splits[split]) for split in SPLIT_SPELLINGS if split in self.index.splits
        }
        self.diagnostics = Diagnostics(warnings=list(self.index.warnings))
        self.is_held_out = False

    def read_splits(self, *, decode: bool, hold_out: bool = True) -> DatasetSplits:
        """See `read_dataset`. The warnings remain in `diagnostics`."""
        splits = self.splits
        samples: dict[str, list[Sample]] = {}
        for split, images in self.select_images(hold_out).items():
            self.diagnostics.errors += find_corrupt_images(images) if decode else []
            samples[split] = self.read_samples(images, split, is_required=bool(splits) or split != "test")
        raise_if_errors(self.diagnostics.errors)
        if not splits or "train" in splits:  # Validation alone must not pay for listing the training split.
            listed = {image for split in self.sources for image in self.try_list_images(split)}
            self.diagnostics.warnings += find_unused_files(self.index, listed)
        return DatasetSplits(self.index.names, samples, self.is_held_out)

    def list_images(self, split: str) -> list[Path]:
        listed = self.sources[split]() if split in self.sources else []
        if not (images := [image for image in listed if image not in self.index.excluded]):
            raise InputError(f"{self.data}: has no images for the {split} split.")
        return images

    def try_list_images(self, split: str) -> list[Path]:
        with suppress(InputError):
            return self.list_images(split)
        return []

    def select_images(self, hold_out: bool) -> dict[str, list[Path]]:
        """Return the images by split. A split that cannot be listed is reported and omitted."""
        splits = self.splits
        if "train" in splits and "train" not in self.sources and "val" in self.sources:
            log_message(f"{self.data}: has no training split, so training uses the validation split.")
            self.sources["train"] = self.sources.pop("val")
        images = {}
        if (
            hold_out
            and "train" in self.sources
            and ("train" in splits or ("val" in splits and "val" not in self.sources))
        ):
            with self.diagnostics.collect_errors():
                images = self.separate_train_val()
        requested = splits or list(self.sources) or ["train"]
        for split in requested:
            try:
                if split not in images and not (split == "val" and self.is_held_out):
                    images[split] = self.list_images(split)
            except InputError as error:
                is_optional = split == "test" and not splits  # Exports often name a test split that they do not write.
                (self.diagnostics.warnings if is_optional else self.diagnostics.errors).extend(str(error).split("\n"))
        return {split: images[split] for split in requested if split in images}

    def separate_train_val(self) -> dict[str, list[Path]]:
        """Return the training images without any validation image, and the validation images if they are held out."""
        self.is_held_out = "val" not in self.sources
        train = self.list_images("train")
        val = self.try_list_images("val")
        duplicates = find_duplicates(train, val)
        if len(set(duplicates.values())) > 1 and duplicates.keys() == set(train):
            # As after `valid=train.txt`: there is one set of images, which is partitioned like any other.
            self.is_held_out = True
            train = val
        if self.is_held_out:
            image_count = len(train)
            train, val = split_train_val(train, self.has_boxes)
            if not train:
                raise InputError(f"{self.data}: has one image and no validation set. Add more images.")
            log_message(
                f"{self.data}: has no separate validation set, so {len(val)} of its {image_count} images are held out."
            )
            duplicates = find_duplicates(train, val)
        if distinct := [image for image in train if image not in duplicates]:
            train = distinct
            self.diagnostics.warnings += [
                f"{image}: is excluded from training, because it is identical to the validation image {reference}."
                for image, reference in duplicates.items()
            ]
        return {"train": train, "val": val} if self.is_held_out else {"train": train}

    def has_boxes(self, image: Path) -> bool:
        with suppress(InputError):  # Label errors are reported later, with all the others.
            return len(self.index.read_sample(image, Diagnostics()).labels) > 0
        return True

    def read_samples(self, images: Sequence[Path], split: str, is_required: bool) -> list[Sample]:
        """Read the labels of `images`. A `split` without any box is an error if it `is_required`."""
        diagnostics = Diagnostics(warnings=self.diagnostics.warnings)
        samples = []
        for image in show_progress(images, "Reading labels", unit="image"):
            with diagnostics.collect_errors():
                samples.append(self.index.read_sample(image, diagnostics))
        background_count = sum(not len(sample.labels) for sample in samples)
        if background_count == len(images) and not diagnostics.errors:
            (diagnostics.errors if is_required else diagnostics.warnings).append(
                f"{self.data} ({split}): no image has a box. The labels of {images[0]} belong in {images[0].stem}.txt, "
                "beside it or in a `labels` directory parallel to its `images` directory, or in an XML or JSON file."
            )
        self.diagnostics.errors += diagnostics.errors
        counts = {
            "boxes clipped to their image": diagnostics.clipped_count,
            "boxes dropped for having no area": diagnostics.dropped_count,
            "images without boxes, used as background": background_count,
        }
        if any(counts.values()) and not self.diagnostics.errors:
            log_message(f"{self.data} ({split}): {'; '.join(f'{key}: {n}' for key, n in counts.items() if n)}.")
        return samples
