"""LabelMe's JSON: one file per image. Each shape becomes its bounding box."""

import math
from pathlib import Path
from typing import Any

from ...utils.files import MAX_ANNOTATION_MB
from .annotations import Annotation, PixelBox, Point, parse_class_name, parse_number
from .syntax import count_json_keys, locate_errors, read_json

POINT_SHAPES = ("point", "points")


def is_labelme_file(file: Path) -> bool:
    """Return whether the JSON `file` has LabelMe's keys."""
    return count_json_keys(file, "shapes", "imagePath", "points") >= 2


def read_labelme_annotation(file: Path) -> Annotation:
    """Read the JSON `file` of one image."""
    content = read_json(file, MAX_ANNOTATION_MB)
    with locate_errors(file):
        shapes = list(content["shapes"])
        width, height = (parse_number(content.get(key) or 0, key) for key in ("imageWidth", "imageHeight"))
    instances: dict[tuple[str, str], list[Point]] = {}
    for index, shape in enumerate(shapes):
        with locate_errors(f"{file}: shapes[{index}]"):
            # The polygons of an occluded object share a label and a group_id.
            is_part = shape.get("group_id") is not None and shape.get("shape_type") in ("polygon", None)
            key = parse_class_name(shape["label"], "label"), f"group {shape['group_id']}" if is_part else str(index)
            instances.setdefault(key, []).extend(parse_outline(shape))
    boxes = [PixelBox.from_points(name, points) for (name, _), points in instances.items()]
    return Annotation(file, (width, height), boxes)


def parse_outline(shape: dict[str, Any]) -> list[Point]:
    """Return points with the bounding box of `shape`. Keypoints give one point, which has no area."""
    if not shape["points"] or any(not isinstance(point, list) or len(point) != 2 for point in shape["points"]):
        raise ValueError("points must be a list of [x, y] pairs")
    points = [(parse_number(x, "points"), parse_number(y, "points")) for x, y in shape["points"]]
    if shape.get("shape_type") == "circle":  # the center, and a point on the circle
        x, y = points[0]
        radius = math.dist(points[0], points[-1])
        return [(x - radius, y - radius), (x + radius, y + radius)]
    return points[:1] if shape.get("shape_type") in POINT_SHAPES else points
