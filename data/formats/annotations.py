"""From the boxes in an annotation file to normalized labels on the upright image."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...utils.boxes import Floats
from ...utils.errors import InputError
from ...utils.images import ImageGeometry, read_image_geometry
from ..dataset import NO_BOXES, Diagnostics, Sample

CLIP_TOLERANCE = 1e-4  # A box that exceeds the image by less than this fraction is not counted as clipped.
FIT_TOLERANCE = 1.02  # Boxes within this multiple of a size may have been drawn at that size.

Point = tuple[float, float]


class PixelBox(NamedTuple):
    name: str
    is_ignored: bool  # crowd or difficult
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_points(cls, name: str, points: Iterable[Point], is_ignored: bool = False) -> "PixelBox":
        """Return the bounding box of `points`, which may be two corners in any order."""
        xs, ys = zip(*points, strict=True)
        return cls(name, is_ignored, min(xs), min(ys), max(xs), max(ys))


class Annotation(NamedTuple):
    file: Path
    size: Point  # the width and height that `file` states; 0 if it states none
    boxes: list[PixelBox]


class SampleBuilder:
    """Builds the sample of an image from its entry in `annotations`, with class indices into `names`.

    If the stated size is not that of the upright image, the boxes may be in the pixels of either. Boxes that fit in
    only one of the two sizes decide, for their image and for the other images with the same kind of mismatch.
    """

    def __init__(self, names: Sequence[str], annotations: Mapping[Path, Annotation]) -> None:
        self.class_ids = {name: index for index, name in enumerate(names)}
        self.annotations = annotations

    def __call__(self, image: Path, diagnostics: Diagnostics) -> Sample:
        if not ((annotation := self.annotations.get(image)) and annotation.boxes):
            return Sample(image, NO_BOXES)
        width, height, orientation = self.resolve_geometry(image, annotation, diagnostics)
        rows: dict[bool, dict[int, tuple[float, ...]]] = {False: {}, True: {}}
        for index, (name, is_ignored, left, top, right, bottom) in enumerate(annotation.boxes):
            xyxy = apply_orientation(left / width, top / height, right / width, bottom / height, orientation)
            rows[is_ignored][index] = self.class_ids.get(name, -1), *xyxy  # Only a dropped box has no class.

        def describe_box(index: int) -> str:
            box = annotation.boxes[index]
            return f"{annotation.file}: the {box.name!r} shape at ({box.left:g}, {box.top:g}) of {image.name}"

        return Sample(image, *(sanitize_boxes(group, diagnostics, describe_box) for group in rows.values()))

    def resolve_geometry(
        self, image: Path, annotation: Annotation, diagnostics: Diagnostics
    ) -> tuple[float, float, int]:
        """Return the width and height at which the boxes were drawn, and the EXIF orientation still to be applied."""
        actual = read_image_geometry(image)
        if not (mismatch := classify_mismatch(annotation.size, actual)):
            # The size shows no rotation of a square image, or by 180 degrees, so the other images decide.
            ignores_exif = actual.orientation > 1 and self.evidence["transposed"] == {"stated"}
            is_square = actual.width == actual.height
            return (
                actual.width,
                actual.height,
                actual.orientation if ignores_exif and (is_square or actual.orientation < 5) else 1,
            )
        fitting = find_fitting_sizes(annotation, actual)
        fitting = fitting if len(fitting) == 1 else self.evidence[mismatch]
        message = (
            f"{annotation.file}: states the size {annotation.size[0]:g}x{annotation.size[1]:g}, but {image} is "
            f"{actual.width}x{actual.height}{' after its EXIF rotation' if actual.orientation > 4 else ''}."
        )
        if fitting == {"actual"}:
            diagnostics.warnings.append(f"{message} The boxes are read in the image's pixels.")
            return actual.width, actual.height, 1
        if fitting == {"stated"} and (mismatch != "transposed" or actual.orientation > 4):
            diagnostics.warnings.append(f"{message} The boxes are transformed from the stated size to the image.")
            return *annotation.size, actual.orientation if mismatch == "transposed" else 1
        raise InputError(
            f"{message} The position of the boxes is ambiguous. If they are in the image's pixels, correct the stated "
            "size. Otherwise restore the image that was labeled."
        )

    @cached_property
    def evidence(self) -> defaultdict[str, set[str]]:
        """By kind of mismatch, the sizes that the unambiguous annotations were drawn at."""
        evidence: defaultdict[str, set[str]] = defaultdict(set)
        for image, annotation in self.annotations.items():
            with suppress(InputError):  # Reading that sample reports it.
                actual = read_image_geometry(image)
                mismatch = classify_mismatch(annotation.size, actual)
                if mismatch and len(fitting := find_fitting_sizes(annotation, actual)) == 1:
                    evidence[mismatch] |= fitting
        return evidence


def classify_mismatch(stated: Point, actual: ImageGeometry) -> str | None:
    """Return how the `stated` size differs from the `actual` one, or None if it is absent or within a pixel."""
    width, height = stated
    if min(stated) <= 0 or max(abs(width - actual.width), abs(height - actual.height)) <= 1:
        return None
    if (width - height) * (actual.width - actual.height) < 0:
        return "transposed"
    return "larger" if width * height > actual.width * actual.height else "smaller"


def find_fitting_sizes(annotation: Annotation, actual: ImageGeometry) -> set[str]:
    """Return which of the "stated" and the "actual" size contain all boxes of `annotation`."""
    return {
        key
        for key, (width, height) in {"stated": annotation.size, "actual": actual[:2]}.items()
        if all(box.right <= width * FIT_TOLERANCE and box.bottom <= height * FIT_TOLERANCE for box in annotation.boxes)
    }


def apply_orientation(left: float, top: float, right: float, bottom: float, orientation: int) -> tuple[float, ...]:
    """Map a normalized box from the stored image to the upright one, for the EXIF `orientation` 1 to 8."""
    if orientation > 4:
        left, top, right, bottom = top, left, bottom, right
    if orientation in (2, 3, 6, 7):
        left, right = 1 - right, 1 - left
    if orientation in (3, 4, 7, 8):
        top, bottom = 1 - bottom, 1 - top
    return left, top, right, bottom


def sanitize_boxes(
    rows: Mapping[int, tuple[float, ...]], diagnostics: Diagnostics, describe_box: Callable[[int], str]
) -> Floats:
    """Convert `rows` of class and normalized xyxy to distinct (N, 5) labels inside the image.

    `describe_box` turns a key of `rows` into the start of the warning for a dropped box.
    """
    labels: dict[tuple[float, ...], None] = {}
    for key, (class_id, *corners) in rows.items():
        left, top, right, bottom = clipped = [min(max(value, 0.0), 1.0) for value in corners]
        if right <= left or bottom <= top:
            diagnostics.dropped_count += 1
            diagnostics.warnings.append(f"{describe_box(key)} has no area inside the image, so it is dropped.")
            continue
        diagnostics.clipped_count += math.dist(clipped, corners) > CLIP_TOLERANCE
        labels[class_id, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top] = None
    return np.array(list(labels), np.float32).reshape(-1, 5)


def add_annotation(annotations: dict[Path, Annotation], image: Path, annotation: Annotation) -> None:
    """Store `annotation` in `annotations`, unless `image` already has one with different boxes."""
    if (previous := annotations.setdefault(image, annotation)).boxes != annotation.boxes:
        files = " and ".join(dict.fromkeys(map(str, (previous.file, annotation.file))))
        raise InputError(f"{image}: is annotated twice with different boxes, in {files}. Remove one annotation.")


def collect_class_names(annotations: Iterable[Annotation]) -> tuple[str, ...]:
    """Return the names of the boxes with an area in `annotations`, in alphabetical order."""
    boxes = (box for annotation in annotations for box in annotation.boxes)
    return tuple(sorted({box.name for box in boxes if box.left < box.right and box.top < box.bottom}))


def parse_number(value: Any, field: str) -> float:
    """Parse `value`, the XML text or JSON value of `field`, as a finite number."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(f"{field} must be a number, not {str(value)[:40]!r}")


def parse_class_name(value: Any, field: str) -> str:
    """Parse `value`, the XML text or JSON value of `field`, as a class name with normalized whitespace and accents."""
    if not (name := " ".join(("" if value is None else str(value)).split())):
        raise ValueError(f"{field} is missing or empty")
    return unicodedata.normalize("NFC", name)
