"""CVAT's "CVAT for images" XML: one file for many images. Each shape becomes its bounding box."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ...utils.errors import InputError, raise_if_errors
from ...utils.files import MAX_ANNOTATION_MB
from ..dataset import DatasetIndex, Diagnostics
from ..paths import ImageFinder
from ..splits import find_file_split, find_split
from .annotations import (
    Annotation,
    PixelBox,
    Point,
    SampleBuilder,
    add_annotation,
    collect_class_names,
    parse_class_name,
    parse_number,
)
from .directory import DirectoryScan
from .syntax import locate_errors, read_xml


class CvatImage(NamedTuple):
    name: str
    split: str | None
    annotation: Annotation


def read_cvat(scan: DirectoryScan, files: Sequence[Path]) -> DatasetIndex:
    """Index the CVAT `files` for the images of `scan`. The classes are in the order of the task's labels."""
    declared = []
    entries = []
    for file in files:
        labels, images = read_cvat_file(file)
        declared += labels
        entries += images
    occurring = collect_class_names(entry.annotation for entry in entries)
    if not (names := tuple(dict.fromkeys([*declared, *occurring]))):
        raise InputError(f"{files[0]}: has no labels.")
    find_image = ImageFinder(scan.directory, scan.images)
    annotations: dict[Path, Annotation] = {}
    splits: defaultdict[str, list[Path]] = defaultdict(list)
    diagnostics = Diagnostics()
    for name, split, annotation in entries:
        with diagnostics.collect_errors():
            image = find_image(split, name, str(annotation.file))
            add_annotation(annotations, image, annotation)
            splits[split or find_split(*scan.get_directories(image)) or "train"].append(image)
    raise_if_errors(diagnostics.errors)
    return DatasetIndex(
        names, {split: images.copy for split, images in splits.items()}, SampleBuilder(names, annotations)
    )


def read_cvat_file(file: Path) -> tuple[list[str], list[CvatImage]]:
    """Return the box labels that `file` declares, and its images."""
    root = read_xml(file, "annotations", MAX_ANNOTATION_MB)
    if root.find("track") is not None:
        raise InputError(f'{file}: has video tracks. Export the task as "CVAT for images", with its images.')
    labels = [
        " ".join(name.split())
        for label in root.iterfind("meta//labels/label")
        if (name := label.findtext("name", "").strip()) and label.findtext("type") not in ("tag", "points", "skeleton")
    ]
    images = []
    for index, element in enumerate(root.findall("image")):
        with locate_errors(f"{file}: <image> {element.get('name', index)}"):
            width, height = (parse_number(element.get(key) or 0, key) for key in ("width", "height"))
            boxes = [
                PixelBox.from_points(parse_class_name(shape.get("label"), "label"), parse_outline(shape))
                for shape in element
                if shape.tag != "tag"
            ]
            split = find_split(element.get("subset", "")) or find_file_split(file)
            images.append(CvatImage(element.attrib["name"], split, Annotation(file, (width, height), boxes)))
    return labels, images


def parse_outline(shape: Element) -> list[Point]:
    """Return points with the bounding box of `shape`. Keypoints and cuboids give one point, which has no area."""

    def read_numbers(*keys: str) -> list[float]:
        return [parse_number(shape.attrib[key], key) for key in keys]

    angle = math.radians(parse_number(shape.get("rotation", 0), "rotation"))
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    match shape.tag:
        case "box":
            left, top, right, bottom = read_numbers("xtl", "ytl", "xbr", "ybr")
            x, y, rx, ry = (left + right) / 2, (top + bottom) / 2, abs(right - left) / 2, abs(bottom - top) / 2
            dx, dy = rx * cos + ry * sin, rx * sin + ry * cos
        case "ellipse":
            x, y, rx, ry = read_numbers("cx", "cy", "rx", "ry")
            dx, dy = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
        case "mask":
            left, top, width, height = read_numbers("left", "top", "width", "height")
            return [(left, top), (left + width, top + height)]
        case "polygon" | "polyline":
            pairs = (point.partition(",") for point in shape.attrib["points"].split(";"))
            return [(parse_number(x, "points"), parse_number(y, "points")) for x, _, y in pairs]
        case "points" | "skeleton" | "cuboid":
            return [(0, 0)]
        case _:
            raise ValueError(f"<{shape.tag}> is not a CVAT shape")
    return [(x - dx, y - dy), (x + dx, y + dy)]
