"""Boxes and their captions, drawn on images."""

import colorsys
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import cv2
import numpy as np

from .boxes import Floats, group_by_box, to_xyxy
from .images import Image

FONT = cv2.FONT_HERSHEY_SIMPLEX
MAX_CAPTION_FRACTION = 0.08  # of the image's area
CELL_SIZE = 384  # in pixels, of one image in a grid


def labels_to_detections(labels: Floats) -> Floats:
    """Convert `labels` (class, xywh) to rows of xyxy, a score of 1 and class."""
    return np.column_stack((to_xyxy(labels[:, 1:]), np.ones_like(labels[:, 0]), labels[:, 0]))


def to_bgr_image(pixels: Image) -> Image:
    """Convert RGB or gray `pixels` to BGR."""
    return np.broadcast_to(pixels[..., ::-1], (*pixels.shape[:2], 3)).copy()


def get_class_color(class_id: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep the hues of any few classes far apart.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * 0.618 % 1, 0.65, 1))


@lru_cache(maxsize=1024)
def render_text(text: str, height: int) -> Image:
    """Return `text` in black on white, as a gray image of `height` rows."""
    if text.isascii():
        scale, thickness = height / 36, max(1, height // 20)
        strip = np.full((height, cv2.getTextSize(text, FONT, scale, thickness)[0][0] + height // 4), 255, np.uint8)
        return cast(Image, cv2.putText(strip, text, (1, height * 3 // 4), FONT, scale, (0,), thickness, cv2.LINE_AA))
    # OpenCV's font lacks most scripts. These imports are slow, so they are deferred.
    from PIL import Image as PillowImage
    from PIL import ImageDraw, ImageFont

    from .fonts import find_font

    drawable_text, font_path = find_font(text)
    font = ImageFont.truetype(font_path, height * 0.8)
    strip_image = PillowImage.new("L", (math.ceil(font.getlength(drawable_text)) + height // 4, height), 255)
    ImageDraw.Draw(strip_image).text((1, height / 2), drawable_text, 0, font, anchor="lm")
    return np.asarray(strip_image)


def draw_detections(
    image: Image, rows: Floats, names: Sequence[str], scores: bool = True, hide_labels: bool = False
) -> Image:
    """Return a copy of `image` with `rows` of xyxy in fractions of it, score and index into `names` drawn on it.

    Unless `hide_labels` is set, a box has one caption that lists its classes, with their scores if `scores`.
    """
    canvas = np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)).copy()
    if not (groups := group_by_box(rows)):
        return canvas
    height, width = image.shape[:2]
    corners = (np.clip(list(groups), 0, 1) * ((width - 1, height - 1) * 2)).round().astype(int)
    box_side = int(np.median((corners[:, 2:] - corners[:, :2]).max(1)))
    thickness = max(1, round(min((height + width) / 600, box_side / 25)))
    boxes = list(zip(corners.tolist(), groups.values(), strict=True))
    for (left, top, right, bottom), labels in reversed(boxes):  # The highest score is drawn last.
        cv2.rectangle(canvas, (left, top), (right, bottom), get_class_color(labels[0][0]), thickness)
    if not hide_labels:
        draw_captions(canvas, boxes, names, scores, max(12, min((height + width) // 60, box_side // 3)))
    return canvas


def draw_captions(
    canvas: Image,
    boxes: Sequence[tuple[list[int], list[tuple[int, float]]]],
    names: Sequence[str],
    scores: bool,
    text_height: int,
) -> None:
    """Caption `boxes`, pairs of pixel corners and (class, score) labels, in order. Skip those that have no room."""
    height, width = canvas.shape[:2]
    is_covered = np.zeros((height, width), bool)
    remaining_area = MAX_CAPTION_FRACTION * height * width
    for (left, top, *_), labels in boxes:
        words = [word for class_id, score in labels for word in (names[class_id], *[f"{score:.2f}"] * scores)]
        caption = np.hstack([render_text(word, text_height) for word in words])[:height, :width]
        x, y = min(left, width - caption.shape[1]), max(top - text_height, 0)
        region = np.s_[y : y + len(caption), x : x + caption.shape[1]]
        if not is_covered[region].any():
            is_covered[region] = True
            canvas[region] = caption[..., None] * (np.array(get_class_color(labels[0][0])) / 255)
            remaining_area -= caption.size
            if remaining_area <= 0:
                break


def make_grid(cells: Sequence[tuple[Image, Floats]], names: Sequence[str], scores: bool) -> Image:
    """Arrange `cells`, pairs of image and rows for `draw_detections`, in four columns."""
    sizes = [[max(side * (CELL_SIZE - 4) // max(image.shape[:2]), 1) for side in image.shape[:2]] for image, _ in cells]
    row_height = max(height for height, _ in sizes) + 4
    canvas = np.full((row_height * math.ceil(len(cells) / 4), CELL_SIZE * min(len(cells), 4), 3), 255, np.uint8)
    for index, ((image, rows), (height, width)) in enumerate(zip(cells, sizes, strict=True)):
        thumbnail = cast(Image, cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA))
        y, x = row_height * (index // 4) + 2, CELL_SIZE * (index % 4) + 2
        canvas[y : y + height, x : x + width] = draw_detections(thumbnail, rows, names, scores)
    return canvas
