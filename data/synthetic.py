"""A synthetic dataset for training without data: colored shapes on cluttered backgrounds."""

from pathlib import Path
from typing import cast

import cv2
import numpy as np
import yaml
from numpy.random import Generator, default_rng
from numpy.typing import NDArray

from ..utils.boxes import Floats, to_xywh
from ..utils.images import Image

NAMES = ("circle", "square", "triangle")
MIN_SHAPE_SIZE, MAX_SHAPE_SIZE = 0.16, 0.45  # of the image's side


def generate_dataset(directory: Path, side: int, counts: dict[str, int], seed: int) -> Path:
    """Write `counts` images per split, `side` pixels square, to `directory` as a YOLO dataset. Return its YAML file."""
    for stream, (split, count) in enumerate(counts.items()):
        rng = default_rng((seed, stream))
        images, labels = (directory / kind / split for kind in ("images", "labels"))
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for index in range(count):
            image, rows = generate_sample(side, rng)
            (images / f"{index:04}.jpg").write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
            np.savetxt(labels / f"{index:04}.txt", rows, "%d %.5f %.5f %.5f %.5f")
    description = {split: f"images/{split}" for split in counts} | {"names": list(NAMES)}
    (directory / "data.yaml").write_text(yaml.safe_dump(description, sort_keys=False))
    return directory / "data.yaml"


def generate_sample(side: int, rng: Generator) -> tuple[Image, Floats]:
    """Return an image of one to five disjoint shapes in random colors, `side` pixels square, and its labels."""
    image = generate_background(side, rng)
    boxes: list[Floats] = []
    classes: list[int] = []
    shape_count = rng.integers(1, 6)
    for _ in range(50):
        size = side * MIN_SHAPE_SIZE * (MAX_SHAPE_SIZE / MIN_SHAPE_SIZE) ** rng.random()
        corner = rng.uniform(0, side - size, 2)
        box = np.array([*corner, *(corner + size)], np.float32)
        if any((box[:2] < other[2:]).all() and (other[:2] < box[2:]).all() for other in boxes):
            continue
        class_id = int(rng.integers(len(NAMES)))
        points = (corner + (size - 1) * get_shape_vertices(NAMES[class_id])) * 16  # pixel centers, in sixteenths
        cv2.fillPoly(image, [points.round().astype(np.int32)], sample_color(rng, 150, 256), cv2.LINE_AA, shift=4)
        boxes.append(box)
        classes.append(class_id)
        if len(boxes) == shape_count:
            break
    # The blur prevents aliasing when the image is resized to a small input.
    image = cast(Image, cv2.GaussianBlur(image, (0, 0), side / 200))
    return image, np.column_stack((classes, to_xywh(np.stack(boxes)) / side)).astype(np.float32)


def get_shape_vertices(name: str) -> NDArray[np.float64]:
    """Return the vertices of the shape `name`, whose bounding box is the unit square."""
    if name == "circle":
        angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
        return np.array([((1 + np.cos(angle)) / 2, (1 + np.sin(angle)) / 2) for angle in angles])
    return np.array([(0, 0), (1, 0), (1, 1), (0, 1)] if name == "square" else [(0.5, 0), (1, 1), (0, 1)], float)


def generate_background(side: int, rng: Generator) -> Image:
    """Return dark low-frequency noise, with lines and dots as bright as the shapes."""
    low_resolution = rng.integers(0, 110, (5, 5, 3), np.uint8)
    image = cv2.resize(low_resolution, (side, side), interpolation=cv2.INTER_CUBIC)
    thickness = max(1, side // 80)
    for start, end in rng.integers(0, side, (6, 2, 2)).tolist():
        cv2.line(image, start, end, sample_color(rng, 60, 256), thickness, cv2.LINE_AA)
    for center in rng.integers(0, side, (12, 2)).tolist():
        cv2.circle(image, center, thickness, sample_color(rng, 60, 256), cv2.FILLED, cv2.LINE_AA)
    return cast(Image, image)


def sample_color(rng: Generator, min_value: int, max_value: int) -> list[int]:
    hsv = np.array([[[rng.integers(180), rng.integers(256), rng.integers(min_value, max_value)]]], np.uint8)
    return [int(part) for part in cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0, 0]]
