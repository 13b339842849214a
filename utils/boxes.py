"""Box arithmetic in NumPy. `xywh` is center and size, `xyxy` is corners; the last axis has length 4."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def to_xyxy(xywh: Floats) -> Floats:
    return np.concatenate((xywh[..., :2] - xywh[..., 2:] / 2, xywh[..., :2] + xywh[..., 2:] / 2), axis=-1)


def to_xywh(xyxy: Floats) -> Floats:
    return np.concatenate(((xyxy[..., :2] + xyxy[..., 2:]) / 2, xyxy[..., 2:] - xyxy[..., :2]), axis=-1)


def compute_iou(a: Floats, b: Floats) -> Floats:
    """Return the IoU of the xyxy boxes `a` and `b`, which broadcast against each other."""
    width, height = (
        np.maximum(np.minimum(a[..., i + 2], b[..., i + 2]) - np.maximum(a[..., i], b[..., i]), 0) for i in (0, 1)
    )
    intersection = width * height
    result: Floats = intersection / np.maximum(
        compute_area(a) + compute_area(b) - intersection, np.finfo(np.float32).tiny
    )
    return result


def compute_area(xyxy: Floats) -> Floats:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def compute_center_distance(a: Floats, b: Floats) -> Floats:
    """Return the squared center distance of the xyxy boxes `a` and `b` over their squared enclosing diagonal."""
    offset = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    enclosing_size = np.maximum(a[..., 2:], b[..., 2:]) - np.minimum(a[..., :2], b[..., :2])
    result: Floats = np.square(offset).sum(-1) / np.square(enclosing_size).sum(-1)
    return result


def group_by_box(rows: Floats) -> dict[tuple[float, ...], list[tuple[int, float]]]:
    """Map each distinct box in `rows` of xyxy, score and class to its (class, score) pairs, in the order of `rows`."""
    boxes: dict[tuple[float, ...], list[tuple[int, float]]] = {}
    for *box, score, class_id in rows.tolist():
        boxes.setdefault(tuple(box), []).append((int(class_id), score))
    return boxes
