"""COCO JSON: one file per split, as COCO, Roboflow, CVAT and Label Studio write it."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.errors import InputError, raise_if_errors
from ...utils.files import MAX_COCO_JSON_MB
from ...utils.images import find_images
from ..dataset import DatasetIndex, Diagnostics, Sample
from ..paths import ImageFinder, parse_path, path_exists, resolve_entries
from ..splits import SPLIT_WORD, find_file_split, find_split
from .annotations import Annotation, PixelBox, SampleBuilder, add_annotation, parse_class_name, parse_number
from .syntax import FIELD_ERRORS, count_json_keys, describe_field_error, read_json

TABLES = ("categories", "images", "annotations")
# In descending priority: COCO's own directory also has captions and keypoints for the same images.
FILE_PATTERNS = ("instances*.json", "_annotations.coco.json", "annotations/*.json", "*")
ANNOTATION_DIRECTORY = re.compile("ann|label|json|coco|meta", re.IGNORECASE)


class CocoFile(NamedTuple):
    names: tuple[str, ...]
    images: list[tuple[str, Annotation]]  # with their file_name


def select_coco_files(json_files: Sequence[Path]) -> list[Path]:
    """Return those of `json_files` that hold COCO instances."""
    files = [file for file in json_files if count_json_keys(file, *TABLES) >= 2]
    return next(filter(None, ([file for file in files if file.match(pattern)] for pattern in FILE_PATTERNS)), [])


def find_other_splits(file: Path) -> list[Path]:
    """Return the files whose path differs from that of `file` only in the name of the split."""
    siblings = file.parent.parent.glob("*/*.json") if find_split(file.parent.name) else file.parent.glob("*.json")
    return [
        sibling
        for sibling in sorted(siblings)
        if SPLIT_WORD.sub("*", sibling.name) == SPLIT_WORD.sub("*", file.name)
        and find_file_split(sibling) not in (None, find_file_split(file))
        and "trainval" not in sibling.name
    ]


def read_coco(files: Sequence[Path], requested: Sequence[str], directory: Path | None = None) -> DatasetIndex:
    """Index the COCO `files`, and those of their other splits, for images anywhere in `directory`.

    The classes are those of the first `requested` split, ordered by id. Other splits are matched by class name.
    """
    by_split: dict[str, Path] = {}
    siblings = [file for file in find_other_splits(files[0]) if not directory or file.is_relative_to(directory)]
    for file in [*files, *siblings]:
        split = find_file_split(file) or "train"
        if (other := by_split.setdefault(split, file)) != file:
            raise InputError(f"{other} and {file} are both COCO files for the {split} split. Pass one as --data.")
    read_file = cache(read_coco_file)
    names_file = next(by_split[split] for split in (*requested, "train", *by_split) if split in by_split)
    names = read_file(names_file).names
    builders: dict[Path, SampleBuilder] = {}
    all_annotations: dict[Path, Annotation] = {}

    def list_images(file: Path) -> list[Path]:
        entries = read_file(file).images
        unknown = sorted({box.name for _, annotation in entries for box in annotation.boxes} - set(names))
        raise_if_errors(
            [f"{file}: has boxes of the class {name!r}, which {names_file.name} lacks." for name in unknown]
        )
        images = locate_images(file, [file_name for file_name, _ in entries], directory)
        for image, (_, annotation) in zip(images, entries, strict=True):
            add_annotation(all_annotations, image, annotation)
        builders.update(
            dict.fromkeys(images, SampleBuilder(names, {image: all_annotations[image] for image in images}))
        )
        return images

    def read_sample(image: Path, diagnostics: Diagnostics) -> Sample:
        return builders[image](image, diagnostics)

    return DatasetIndex(names, {split: partial(list_images, file) for split, file in by_split.items()}, read_sample)


def locate_images(file: Path, file_names: Sequence[str], root: Path | None) -> list[Path]:
    """Return the images for the `file_names` of `file`: from a conventional directory, or else by name in `root`."""
    paths = list(map(parse_path, file_names))
    stem = file.stem.removeprefix("instances_")
    for base in (file.parent, file.parent.parent):
        for directory in (base / name for name in (stem, f"images/{stem}", "", "images", "data")):
            if all(path_exists(directory / path) for path in paths):
                return [directory / path for path in paths]
    if root is None:
        is_subdirectory = ANNOTATION_DIRECTORY.search(file.parent.name) or find_split(file.parent.name)
        root = file.parent.parent if is_subdirectory else file.parent
    split = find_file_split(file) or "train"
    names = {path.name for path in paths}
    images = [image for image in find_images(root) if image.name in names]
    # Splits often number their images alike, so an image that is missing here must not be taken from another split.
    local = [image for image in images if find_split(*image.parts[len(root.parts) : -1]) in (split, None)]
    find_image = partial(ImageFinder(root, local or images), split)
    return resolve_entries(((file_name, str(file)) for file_name in file_names), find_image)


def read_coco_file(file: Path) -> CocoFile:
    """Parse and validate the COCO `file`."""
    content = read_json(file, MAX_COCO_JSON_MB, drop_unused_fields)
    if not (isinstance(content, dict) and all(isinstance(content.get(table), list) for table in TABLES)):
        raise InputError(f"{file}: COCO JSON needs the lists images, annotations and categories.")
    names: dict[int, str] = {}
    images: dict[str, tuple[str, Annotation]] = {}

    def add_category(record: Any) -> None:
        name = parse_class_name(record["name"], "name")
        if names.setdefault(int(record["id"]), name) != name:
            raise ValueError("its id is not unique")

    def add_image(record: Any) -> None:
        width, height = (parse_number(record.get(key) or 0, key) for key in ("width", "height"))
        entry = str(record["file_name"]), Annotation(file, (width, height), [])
        if images.setdefault(str(record["id"]), entry) != entry:
            raise ValueError("its id is not unique")

    def add_box(record: Any) -> None:
        if str(record["image_id"]) not in images or int(record["category_id"]) not in names:
            raise ValueError("its image_id or its category_id is not listed")
        if len(bbox := [parse_number(value, "bbox") for value in record["bbox"]]) != 4 or min(bbox[2:]) < 0:
            raise ValueError("bbox must be left, top, width and height, in pixels")
        x, y, width, height = bbox
        box = PixelBox(
            names[int(record["category_id"])], record.get("iscrowd") in (1, "1"), x, y, x + width, y + height
        )
        images[str(record["image_id"])][1].boxes.append(box)

    errors = []
    for table, add_record in zip(TABLES, (add_category, add_image, add_box), strict=True):
        for index, record in enumerate(content[table]):
            try:
                add_record(record)
            except FIELD_ERRORS as error:
                errors.append(f"{file}: {table}[{index}]: {describe_field_error(error)}.")
        raise_if_errors(errors)
    # Roboflow lists the project as category 0, the supercategory of the real classes.
    parents = {str(record.get("supercategory")) for record in content["categories"] if int(record["id"])}
    if names.get(0) in parents and all(int(record["category_id"]) for record in content["annotations"]):
        del names[0]
    if not names:
        raise InputError(f"{file}: lists no categories.")
    return CocoFile(tuple(dict.fromkeys(names[key] for key in sorted(names))), list(images.values()))


def drop_unused_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Reduce an annotation `record` to its box. Segmentations and keypoints take most of a file's memory."""
    if "image_id" not in record:
        return record
    return {key: record[key] for key in ("image_id", "category_id", "bbox", "iscrowd") if key in record}
