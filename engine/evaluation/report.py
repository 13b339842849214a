"""`report.html`: one file, with its images embedded and no scripts."""

import base64
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from ...data.dataset import Sample
from ...utils.boxes import Floats
from ...utils.drawing import labels_to_detections
from ...utils.files import write_text
from ...utils.images import read_image
from ...utils.logging import show_progress
from .error_analysis import ImageErrors, Suspect

if TYPE_CHECKING:
    from .evaluator import Scores

MAX_WORST_IMAGES = 24
MAX_SUSPECTS = 120
IMAGE_SIDE = 800  # pixels, at most
CROP_SIDE = 240
CROP_SCALE = 2.5  # a crop's side over the longer side of its box


class Box(NamedTuple):
    kind: str  # a CSS class of the template
    left: float  # These four are percentages of the view.
    top: float
    width: float
    height: float
    class_id: int
    score: float


class View(NamedTuple):
    """An image or a crop of it, with the boxes to draw over it."""

    uri: str
    boxes: list[Box]


def encode_data_uri(content: bytes, image_type: str) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def render_view(sample: Sample, rows_by_kind: dict[str, Floats], focus: Floats | None = None) -> View:
    """Return the image of `sample`, or a square around the xyxy box `focus`, with its labels and `rows_by_kind`."""
    image = read_image(sample.image)
    image_size = np.array(image.shape[1::-1])
    origin, size = np.zeros(2, int), image_size
    if focus is not None:
        start, end = focus.reshape(2, 2) * image_size
        size = np.minimum(max(int(CROP_SCALE * (end - start).max()), 32), image_size)
        origin = ((start + end - size) / 2).clip(0, image_size - size).astype(int)
    pixels = image[origin[1] : origin[1] + size[1], origin[0] : origin[0] + size[0]]
    scale = min((IMAGE_SIDE if focus is None else CROP_SIDE) / size.max(), 1)
    resized = cv2.resize(pixels, np.ceil(size * scale).astype(int).tolist(), interpolation=cv2.INTER_AREA)
    boxes = []
    for kind, rows in ({"label": labels_to_detections(sample.labels)} | rows_by_kind).items():
        for row in rows:
            start, end = (100 * (row[:4].reshape(2, 2) * image_size - origin) / size).clip(0, 100).round(2)
            if (end > start).all():
                (left, top), (width, height) = start.tolist(), (end - start).round(2).tolist()
                boxes.append(Box(kind, left, top, width, height, int(row[5]), float(row[4])))
    jpeg = cv2.imencode(".jpg", resized, (cv2.IMWRITE_JPEG_QUALITY, 80))[1]
    return View(encode_data_uri(jpeg.tobytes(), "jpeg"), boxes)


def render_errors(errors: ImageErrors) -> View:
    rows_by_kind = {"tp": errors.true_positives, "fp": errors.false_positives}
    return render_view(errors.sample, rows_by_kind | {"fn": labels_to_detections(errors.false_negatives)})


def render_suspect(suspect: Suspect) -> View:
    return render_view(suspect.sample, {"fp": suspect.detection[None]}, suspect.detection[:4])


def write_report(
    path: Path,
    title: str,
    scores: "Scores",
    plot_paths: Sequence[Path],
    images: Sequence[ImageErrors],
    suspects: Sequence[Suspect],
) -> None:
    """Write `scores`, the PNG files at `plot_paths` and the first of `images` and `suspects` to `path`."""
    from jinja2 import Environment, StrictUndefined

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    worst = [errors for errors in images[:MAX_WORST_IMAGES] if errors.error_count]
    track_progress = partial(show_progress, label="Writing the report", unit="image")
    html = template.render(
        title=title,
        scores=scores,
        plots=[encode_data_uri(plot_path.read_bytes(), "png") for plot_path in plot_paths],
        worst=list(zip(worst, map(render_errors, track_progress(worst)), strict=True)),
        suspects=list(zip(suspects, map(render_suspect, track_progress(suspects[:MAX_SUSPECTS])), strict=False)),
        suspect_count=len(suspects),
    )
    write_text(path, html)
