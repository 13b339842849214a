"""Darknet's training augmentation: jitter, letterbox, flip, HSV, blur, noise, mosaic and mixup.

Four Darknet bugs are fixed: hue wraps around, noise has zero mean, letterbox padding has the same gray as in
inference, and mosaic boxes are clipped to their tile.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.random import Generator, default_rng
from numpy.typing import NDArray

from ..cfg import Config
from ..utils.boxes import Floats, to_xywh, to_xyxy
from ..utils.images import Image, read_image
from .dataset import Sample

GRAY = 128
MIN_CROPPED_SIDE = 2  # pixels. A box that is cropped to less than this is dropped.


class CropBox(NamedTuple):
    """A region in normalized image coordinates. It may extend beyond the image."""

    left: float
    top: float
    right: float
    bottom: float

    def pad_to_aspect(self, aspect: float) -> "CropBox":
        """Add the padding that multiplies the aspect ratio of the image by `aspect`."""
        x, y = max(aspect - 1, 0) / 2, max(1 / aspect - 1, 0) / 2
        return CropBox(self.left - x, self.top - y, self.right + x, self.bottom + y)

    def move_to_random_tile(self, width: float, height: float, rng: Generator) -> "CropBox":
        """Return the same region of a random tile, whose `width` and `height` are fractions of the image."""
        # Clamping, unlike sampling only positions inside the image, covers its border as often as its interior.
        x, y = (max(min(rng.uniform(-side / 2, 1 - side / 2), 1 - side), 0) for side in (width, height))
        return CropBox(x + self.left * width, y + self.top * height, x + self.right * width, y + self.bottom * height)


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    jitter: float = 0.0
    resize: float = 1.0
    flip: bool = False
    flip_vertical: bool = False
    rotate90: bool = False
    hue: float = 0.0
    saturation: float = 1.0
    exposure: float = 1.0
    blur: int = 0
    gaussian_noise: int = 0
    letter_box: bool = False
    tile_size: tuple[int, int] | None = None  # If set, a random region of this size takes the role of the image.
    mixing: str | None = None  # mosaic or mixup
    read: Callable[[Path], Image] = read_image  # BGR, with or without a fourth channel

    @classmethod
    def from_config(cls, config: Config) -> "Augmentation":
        net = config.net
        head = config.last_head
        names = ("flip", "hue", "saturation", "exposure", "blur", "gaussian_noise", "letter_box", "tile_size", "mixing")
        options = {name: getattr(net, name) for name in (*names, "flip_vertical", "rotate90")}
        return cls(jitter=head.jitter, resize=head.resize, **options)

    def augment_sample(self, canvas: Image, sample: Sample, mix_candidates: Sequence[Sample], rng: Generator) -> Floats:
        """Fill `canvas` with `sample`, augmented, in RGB or gray, and return its (N, 5) labels.

        Mosaic and mixup draw their other images from `mix_candidates`.
        """
        turn_count = int(rng.integers(4)) if self.rotate90 else 0
        is_flipped = self.flip_vertical and rng.random() < 0.5
        # An upright sample is drawn through a view of the canvas that has the inverse transform.
        view = np.rot90(canvas[::-1] if is_flipped else canvas, -turn_count)
        upright = view if view.flags.c_contiguous else np.empty(view.shape, view.dtype)  # OpenCV needs that layout.
        source = replace(self, tile_size=self.tile_size[::-1]) if self.tile_size and turn_count % 2 else self
        labels = source.compose_sample(upright, sample, mix_candidates, rng)
        view[:] = upright
        for _ in range(turn_count):
            labels[:, 1:] = labels[:, [2, 1, 4, 3]] * (1, -1, 1, 1) + (0, 1, 0, 0)
        if is_flipped:
            labels[:, 2] = 1 - labels[:, 2]
        return labels

    def compose_sample(self, canvas: Image, sample: Sample, mix_candidates: Sequence[Sample], rng: Generator) -> Floats:
        """Do all of `augment_sample` but the quarter turns and the vertical flip."""
        height, width = canvas.shape[:2]
        tiles = [(0, 0, width, height)]
        samples = [sample]
        mixing = self.mixing if self.mixing and rng.random() < 0.5 else None
        if mixing == "mosaic":
            x, y = (max(int(rng.uniform(0.2, 0.8) * side), 1) for side in (width, height))
            tiles = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
            samples += [mix_candidates[index] for index in rng.integers(len(mix_candidates), size=3)]
        parts = [self.augment_tile(canvas, *item, rng) for item in zip(tiles, samples, strict=True)]
        if mixing == "mixup":
            other = np.empty_like(canvas)
            parts.append(
                self.augment_tile(other, tiles[0], mix_candidates[int(rng.integers(len(mix_candidates)))], rng)
            )
            cv2.addWeighted(canvas, 0.5, other, 0.5, 0, canvas)
        labels = np.concatenate(parts)
        labels[:, 1:] = to_xywh(labels[:, 1:]) / repeat_xy(width, height)
        return labels

    def augment_tile(self, canvas: Image, tile: tuple[int, int, int, int], sample: Sample, rng: Generator) -> Floats:
        """Fill the xyxy region `tile` of `canvas` with `sample`. Return rows of class and xyxy in canvas pixels."""
        left, top, right, bottom = tile
        image = self.read(sample.image)
        crop = self.sample_crop_box(rng)
        width, height = self.tile_size or image.shape[1::-1]
        if self.letter_box:
            crop = crop.pad_to_aspect(canvas.shape[1] / canvas.shape[0] * height / width)
        if self.tile_size:
            crop = crop.move_to_random_tile(width / image.shape[1], height / image.shape[0], rng)
        if flipped := self.flip and rng.random() < 0.5:
            crop = crop._replace(left=crop.right, right=crop.left)
        scale_x, shift_x = compute_scale_and_shift(crop.left, crop.right, left, right, canvas.shape[1])
        scale_y, shift_y = compute_scale_and_shift(crop.top, crop.bottom, top, bottom, canvas.shape[0])

        # OpenCV counts from pixel centers, and boxes from pixel edges.
        step_x, step_y = scale_x / image.shape[1], scale_y / image.shape[0]
        matrix = np.array(
            [[step_x, 0, shift_x - left + (step_x - 1) / 2], [0, step_y, shift_y - top + (step_y - 1) / 2]]
        )
        if is_hsv_first := self.letter_box and not self.tile_size:  # so that the padding stays gray
            image = self.augment_hsv(image, rng, canvas.shape[2])
        fill = (GRAY,) * 4 if self.letter_box or self.tile_size else cv2.mean(image[::16])
        pixels = cast(Image, cv2.warpAffine(image, matrix, (right - left, bottom - top), borderValue=fill))
        pixels = pixels if is_hsv_first else self.augment_hsv(pixels, rng, canvas.shape[2])

        unclipped = to_xyxy(sample.labels[:, 1:]) * repeat_xy(scale_x, scale_y) + repeat_xy(shift_x, shift_y)
        unclipped = unclipped[:, [2, 1, 0, 3]] if flipped else unclipped
        boxes = unclipped.clip(repeat_xy(left, top), repeat_xy(right, bottom))
        sizes, unclipped_sizes = (to_xywh(item)[:, 2:] for item in (boxes, unclipped))
        visible = (sizes >= np.clip(unclipped_sizes, 1, MIN_CROPPED_SIDE)).all(1)
        pixels = self.add_noise(self.apply_blur(pixels, boxes[visible] - repeat_xy(left, top), rng), rng)
        canvas[top:bottom, left:right] = np.atleast_3d(pixels)
        return np.column_stack((sample.labels[:, 0], boxes))[visible]

    def apply_blur(self, image: Image, boxes: Floats, rng: Generator) -> Image:
        """With equal probability blur nothing, the area outside `boxes`, or all of `image` within the box size."""
        level = int(rng.choice((0, 1, self.blur))) if self.blur else 0
        if level > 1:
            level = min(level, int(to_xywh(boxes)[:, 2:].min()) // 8) if len(boxes) else 0
        if not level:
            return image
        blurred = cast(Image, cv2.GaussianBlur(image, (17 if level == 1 else level // 2 * 2 + 1,) * 2, 0))
        for left, top, right, bottom in boxes.round().astype(int) if level == 1 else ():
            blurred[top:bottom, left:right] = image[top:bottom, left:right]
        return blurred

    def add_noise(self, image: Image, rng: Generator) -> Image:
        if not self.gaussian_noise or rng.random() < 0.5:
            return image
        buffer = generate_noise_buffer(min(self.gaussian_noise, 127), 2 << image.size.bit_length())
        noise = buffer[rng.integers(len(buffer) - image.size) :][: image.size].reshape(image.shape)
        return cast(Image, cv2.add(image, noise, dtype=cv2.CV_8U))

    def sample_crop_box(self, rng: Generator) -> CropBox:
        margins = rng.uniform(-self.jitter, self.jitter, 4)
        zoom = max(self.resize, 1 / self.resize)
        margins += rng.uniform((1 - zoom) / 2, (1 - 1 / zoom) / 2 if self.resize > 1 else 0, 2).repeat(2)
        crop = CropBox(margins[0], margins[1], 1 - margins[2], 1 - margins[3])
        # Large jitter and resize together can give a degenerate crop.
        return crop if min(crop.right - crop.left, crop.bottom - crop.top) > 0.02 else CropBox(0, 0, 1, 1)

    def augment_hsv(self, image: Image, rng: Generator, channels: int = 3) -> Image:
        if channels == 1:
            gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
            return cast(Image, cv2.convertScaleAbs(gray, alpha=sample_scale_factor(self.exposure, rng)))
        if (self.hue, self.saturation, self.exposure) == (0, 1, 1):
            return cast(Image, cv2.cvtColor(image, cv2.COLOR_BGR2RGB))
        hue, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2HSV))
        hue_table = (np.arange(256) + round(179 * rng.uniform(-self.hue, self.hue))) % 180
        planes = (
            cv2.LUT(hue, hue_table.astype(np.uint8)),
            cv2.convertScaleAbs(saturation, alpha=sample_scale_factor(self.saturation, rng)),
            cv2.convertScaleAbs(value, alpha=sample_scale_factor(self.exposure, rng)),
        )
        return cast(Image, cv2.cvtColor(cv2.merge(planes), cv2.COLOR_HSV2RGB))


def compute_scale_and_shift(start: float, end: float, low: int, high: int, side: int) -> tuple[float, float]:
    """Return the scale and shift from normalized image coordinates to canvas pixels, along one axis.

    The crop from `start` to `end` is stretched to the canvas length `side`, and mirrored if `start > end`.
    A mosaic tile from `low` to `high` is not shrunk: it shows the end of the crop that is farthest from
    the tile's corner of the canvas, excluding padding.
    """
    scale = side / (end - start)
    shift = -start * scale
    first, last = sorted((shift, shift + scale))  # the extent of the image
    if high < side:
        return scale, shift + high - max(high, min(last, side))
    return scale, shift + low - min(low, max(first, 0))


@cache
def generate_noise_buffer(std: int, length: int) -> NDArray[np.int16]:
    """Return `length` samples with deviation `std`. Images use random slices, since sampling dominates the cost."""
    return default_rng(0).normal(0, std, length).round().astype(np.int16)


def repeat_xy(x: float, y: float) -> Floats:
    return np.array([x, y, x, y], np.float32)


def sample_scale_factor(limit: float, rng: Generator) -> float:
    """Sample uniformly between 1 and `limit`, and invert with probability 0.5, as Darknet does."""
    return math.pow(rng.uniform(min(1, limit), max(1, limit)), 2 * rng.integers(2) - 1)
