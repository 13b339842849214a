"""Darknet's `.data` file."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...cfg.class_names import check_name_count, read_names
from ...cfg.values import MAX_CLASSES, parse_positive_int
from ...utils.errors import MAX_LISTED_ERRORS, InputError, format_suggestion, raise_if_errors
from ...utils.files import MAX_CONFIG_MB, read_text
from ..dataset import DatasetIndex, Diagnostics, Sample
from ..paths import PathResolver, iter_list_entries, list_images, parse_path
from ..splits import SPLIT_BY_SPELLING, SPLIT_SPELLINGS
from .yolo_labels import build_yolo_index, read_yolo_sample

KEYS = (
    "classes",
    "names",
    "train",
    "valid",
    "test",
    "difficult",
    "backup",
    "results",
    "eval",
    "saveweights",
    "savelast",
)


@dataclass(frozen=True)
class DataFileOptions:
    """The keys that only `cmbn detector` reads."""

    backup: Path = Path("backup")
    results: Path = Path("results")
    eval: str = "voc"
    saveweights: int | None = None
    savelast: int = 100


def read_options(path: Path) -> DataFileOptions:
    """Return the options in `path`, or the defaults if it is not a `.data` file."""
    entries = read_entries(path) if path.suffix.lower() == ".data" else {}
    parsers = {
        "backup": parse_local_path,
        "results": parse_local_path,
        "eval": str.lower,
        "saveweights": parse_positive_int,
        "savelast": parse_positive_int,
    }
    values: dict[str, Any] = {}
    for key in parsers.keys() & entries.keys():
        try:
            values[key] = parsers[key](entries[key][0])
        except ValueError as error:
            raise InputError(f"{entries[key][1]}: {key}: {error}") from error
    return DataFileOptions(**values)


def parse_local_path(written: str) -> Path:
    return Path(parse_path(written))


def read_darknet(path: Path) -> DatasetIndex:
    """Index the dataset that the `.data` file `path` describes."""
    entries = read_entries(path)
    resolve_path = PathResolver(path, Path(), path.parent)
    names = read_names(resolve_path(*entries["names"])) if "names" in entries else None
    difficult: dict[Path, Path] = {}

    def list_split(split: str) -> list[Path]:
        images = list_images(resolve_path(*entries[split]), path.parent)
        if split == "val" and "difficult" in entries:
            # Its lines parallel those of `valid`. The images that they name need not exist, only their label files.
            lines = [line for line, _ in iter_list_entries(resolve_path(*entries["difficult"]))]
            if len(lines) != len(images):
                raise InputError(f"{entries['difficult'][1]}: lists {len(lines)} images, and valid {len(images)}.")
            difficult.update(zip(images, map(parse_local_path, lines), strict=True))
        return images

    def describe_labels() -> str:
        with suppress(InputError, KeyError, ValueError):
            samples = (read_yolo_sample(MAX_CLASSES, image, Diagnostics()) for image in list_split("train"))
            return f", and the labels need {1 + max(int(row[0]) for sample in samples for row in sample.labels)}"
        return ""

    if "classes" in entries:
        names = check_name_count(names, *entries["classes"], describe_labels)
    if names is None:
        raise InputError(f"{path}: needs a line names=FILE, for a file with one class name per line.")
    index = build_yolo_index(
        names, {split: partial(list_split, split) for split in SPLIT_SPELLINGS if split in entries}
    )

    def read_sample(image: Path, diagnostics: Diagnostics) -> Sample:
        sample = index.read_sample(image, diagnostics)
        if image not in difficult:
            return sample
        return replace(sample, ignored=index.read_sample(difficult[image], diagnostics).labels)

    def is_label_file(file: Path) -> bool:
        return file.stem not in get_difficult_stems() and index.is_label_file(file)

    get_difficult_stems = cache(lambda: {image.stem for image in difficult.values()})
    return replace(index, read_sample=read_sample, is_label_file=is_label_file)


def read_entries(path: Path) -> dict[str, tuple[str, str]]:
    """Return the value and source location of each key in `path`. A split's key is its canonical name."""
    entries: dict[str, tuple[str, str]] = {}
    errors: list[str] = []
    for line_number, raw_line in enumerate(read_text(path, MAX_CONFIG_MB).split("\n"), 1):
        line = re.split(r"(?:^|\s)#", raw_line)[0].strip()
        origin = f"{path}:{line_number}"
        key, equals, value = (part.strip() for part in line.partition("="))
        key = key.lower()
        name = key if key == "eval" else SPLIT_BY_SPELLING.get(key, key)
        if not line or line.startswith(";") or len(errors) > MAX_LISTED_ERRORS:
            continue
        if not equals:
            errors.append(f"{origin}: expected key=value, not {line[:40]!r}.")
        elif key not in KEYS and key not in SPLIT_BY_SPELLING:
            errors.append(f"{origin}: the key {key} is not supported.{format_suggestion(key, KEYS) or ' Remove it.'}")
        elif value and entries.setdefault(name, (value, origin))[0] != value:
            errors.append(f"{origin}: {key} is already set, at {entries[name][1]}. Keep one line.")
    raise_if_errors(errors)
    return entries
