"""Darknet JSON, COCO JSON and YOLO labels, from rows of xyxy in fractions of the image, score and class."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import numpy as np

from ...utils.boxes import Floats, group_by_box, to_xywh
from ...utils.files import open_atomic

COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


@contextmanager
def open_json_list(path: Path, separator: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that appends an item to the list in `path`. If the block raises, its items are kept."""
    item_counter = count()

    def append_item(item: str) -> None:
        file.write(((separator if next(item_counter) else "") + item).encode(errors="backslashreplace"))

    with ExitStack() as stack:
        (file := stack.enter_context(open_atomic(path))).write(b"[\n")
        completed = False
        try:
            yield append_item
            completed = True
        finally:
            if completed or next(item_counter):
                file.write(b"\n]")
                stack.close()


@contextmanager
def open_darknet_json(path: Path, names: Sequence[str]) -> Iterator[Callable[[str, Floats], None]]:
    """Yield a function that adds a frame to `path` as Darknet's `-out` does. Scripts rely on its line breaks."""
    frame_ids = count(1)

    def add_detections(source: str, rows: Floats) -> None:
        objects = ", \n".join(
            f'  {{"class_id":{int(class_id)}, "name":{quote_json(names[int(class_id)])}, "relative_coordinates":'
            f'{{"center_x":{x:f}, "center_y":{y:f}, "width":{w:f}, "height":{h:f}}}, "confidence":{score:f}}}'
            for x, y, w, h, score, class_id in np.column_stack((to_xywh(rows[:, :4]), rows[:, 4:])).tolist()
        )
        append_item(
            f'{{\n "frame_id":{next(frame_ids)}, \n "filename":{quote_json(source)}, \n'
            f' "objects": [ \n{objects}\n ] \n}}'
        )

    with open_json_list(path, ", \n") as append_item:
        yield add_detections


@contextmanager
def open_coco_json(path: Path, classes: int) -> Iterator[Callable[[str, Floats, tuple[int, int]], None]]:
    """Yield a function that adds an image, named by `assign_image_ids`, to the COCO results in `path`."""
    ids = COCO_IDS if classes == len(COCO_IDS) else range(1, classes + 1)

    def add_detections(name: str, rows: Floats, size: tuple[int, int]) -> None:
        image_id = format_image_id(name)
        for left, top, right, bottom, score, class_id in to_pixel_boxes(rows, size):
            append_item(
                f'{{"image_id":{image_id}, "category_id":{ids[int(class_id)]}, '
                f'"bbox":[{left:f}, {top:f}, {right - left:f}, {bottom - top:f}], "score":{score:f}}}'
            )

    with open_json_list(path, ",\n") as append_item:
        yield add_detections


def format_image_id(name: str) -> str:
    """Return the JSON of the number in `name`, if that is a name like COCO's, and otherwise of `name`."""
    number = re.fullmatch(r"(?:COCO_\w+_)?0*([0-9]+)", name)
    return number[1] if number else quote_json(name)


def assign_image_ids(paths: Sequence[Path]) -> list[str]:
    """Return the stems of the relative `paths` if they give distinct COCO image ids, and otherwise the paths."""
    is_unique = len({format_image_id(path.stem) for path in paths}) == len(set(paths))
    return [path.stem if is_unique else path.as_posix() for path in paths]


def to_pixel_boxes(rows: Floats, size: tuple[int, int]) -> list[list[float]]:
    """Scale the boxes of `rows` to an image of `size` (width, height), and clip them to it."""
    table: list[list[float]] = np.column_stack((rows[:, :4].clip(0, 1) * (size * 2), rows[:, 4:])).tolist()
    return table


def format_label_lines(rows: Floats, decimals: int = 4) -> str:
    """Format each box of `rows` that overlaps the image, clipped to it, with its highest-scoring class."""
    boxes = ((labels[0][0], to_xywh(np.clip(box, 0, 1))) for box, labels in group_by_box(rows).items())
    return "".join(
        f"{class_id} {' '.join(f'{value:.{decimals}f}' for value in xywh)}\n"
        for class_id, xywh in boxes
        if xywh[2:].round(decimals).all()
    )


def quote_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
