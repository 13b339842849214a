"""YOLO label files: one box per line, as `class x_center y_center width height`, normalized to the image."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from ...utils.errors import InputError
from ...utils.files import read_text
from ...utils.images import find_files
from ..dataset import DatasetIndex, Diagnostics, Sample
from ..paths import IMAGE_DIRECTORIES
from .annotations import sanitize_boxes

NUMERIC_ROW = re.compile(r"^\s*\d+(\.0*)?([ \t,;]+[-+.\d][-+.\de]*){4}", re.MULTILINE)


def build_yolo_index(
    names: tuple[str, ...], splits: Mapping[str, Callable[[], list[Path]]], keypoint_columns: int = 0
) -> DatasetIndex:
    """Index `splits` whose images have YOLO label files. Rows may end in `keypoint_columns` pose values."""
    read_sample = partial(read_yolo_sample, len(names), keypoint_columns=keypoint_columns)
    return DatasetIndex(names, splits, read_sample, find_labels, list_text_files, is_yolo_label_file)


@cache
def get_label_directories(directory: Path) -> list[Path]:
    """Return `directory`, and its counterpart under `labels` for each of its `images` or `JPEGImages` components."""
    parts = directory.parts
    return [
        directory,
        *(
            Path(*parts[:index], name, *parts[index + 1 :])
            for index, part in enumerate(parts)
            if part.lower() in IMAGE_DIRECTORIES
            for name in ("Labels", "labels")[part.islower() :]
        ),
    ]


def get_label_paths(image: Path) -> list[Path]:
    """Return the paths at which the label file of `image` may be."""
    return [directory / f"{image.stem}.txt" for directory in get_label_directories(image.parent)]


def get_new_label_path(image: Path) -> Path:
    """Return the path for a new label file of `image`: in the `labels` directory, if one exists."""
    return next(path for path in reversed(get_label_paths(image)) if path.parent.is_dir())


def find_labels(image: Path) -> Path | None:
    """Return the label file of `image`, or None."""
    files = [path for path in get_label_paths(image) if path.is_file()]
    for other in files[1:]:
        if read_text(files[0]).split() != read_text(other).split():
            raise InputError(f"{image}: has two label files that differ, {files[0]} and {other}. Remove one.")
    return files[0] if files else None


def list_text_files(images: Collection[Path]) -> set[Path]:
    """Return the `.txt` files beside `images`, and in or below the `labels` directories that parallel theirs."""
    files = set[Path]()
    for directory in {image.parent for image in images}:
        files.update(directory.glob("[!.]*.[tT][xX][tT]"))
        for parallel in get_label_directories(directory)[1:]:
            files.update(find_files(parallel, {".txt"}))
    return files


def has_yolo_rows(file: Path) -> bool:
    """Return whether the text `file` contains a row of five numbers, unlike a class list or a README."""
    with suppress(InputError):
        return bool(NUMERIC_ROW.search(read_text(file)))
    return False


def is_yolo_label_file(file: Path) -> bool:
    """Return whether `file` has YOLO rows, or is empty as for a background image."""
    return file.is_file() and (not file.stat().st_size or has_yolo_rows(file))


def read_yolo_sample(class_count: int, image: Path, diagnostics: Diagnostics, keypoint_columns: int = 0) -> Sample:
    """Read the label file of `image`. Each invalid line is an error in `diagnostics`."""
    file = find_labels(image)
    rows = {}
    for line_number, line in enumerate(read_text(file).split("\n") if file else (), 1):
        if text := line.partition("#")[0].strip(" \t,"):
            try:
                rows[line_number] = parse_row(text, class_count, keypoint_columns)
            except ValueError as error:
                diagnostics.errors.append(f"{file}:{line_number}: {error}")
    return Sample(image, sanitize_boxes(rows, diagnostics, lambda line_number: f"{file}:{line_number}: the box"))


def parse_row(text: str, class_count: int, keypoint_columns: int = 0) -> tuple[float, ...]:
    """Return the class and xyxy of the row `text`: a box, a polygon, or a box and `keypoint_columns` pose values."""
    fields = [field.strip() for field in text.split(",")] if "," in text else text.split()
    if any(len(field.split()) > 1 or ";" in field for field in fields) and "," in text:
        raise ValueError("mixes commas with other separators. If those are decimal commas, write 0.5, not 0,5.")
    try:
        class_id, *values = map(float, fields)
    except ValueError:
        raise ValueError(f"expected numbers, `class x y width height`, not {text[:50]!r}.") from None
    if keypoint_columns:
        if len(values) not in (4, 4 + keypoint_columns):
            raise ValueError(f"has {len(fields)} columns, but kpt_shape requires {5 + keypoint_columns}.")
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        hint = " Pose rows need kpt_shape in a YAML file." if len(values) > 5 else ""
        raise ValueError(f"has {len(fields)} columns. A box has 5: class x y width height.{hint}")
    if not (class_id.is_integer() and 0 <= class_id < class_count):
        raise ValueError(f"class {fields[0]} is out of range: the class indices are 0 to {class_count - 1}.")
    if not all(map(math.isfinite, values)):
        raise ValueError("contains NaN or infinity. Correct or remove the line.")
    if max(map(abs, values)) >= 2:
        if len(values) > 4 and len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}:
            raise ValueError("this looks like a pose row. Add kpt_shape to the dataset's YAML file.")
        raise ValueError("this looks like pixels. Divide by the image's width and height.")
    if len(values) > 4:
        return class_id, min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values
    if min(width, height) < 0:
        raise ValueError("the width or the height is negative. Correct or remove the line.")
    return class_id, x - width / 2, y - height / 2, x + width / 2, y + height / 2
