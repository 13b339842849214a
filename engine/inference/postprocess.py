"""Conversion of the heads' logits to detections: box decoding, the score threshold and NMS."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...models.heads import OBJECTNESS, Head
from ...utils.boxes import Floats
from ...utils.nms import batched_nms

Thresholds = tuple[float, float]  # of the score, and of the IoU in NMS

MAX_BOX_SIZE = 1e9  # relative to the input. Early in training, larger boxes occur, and their areas overflow float32.


class Candidates(NamedTuple):
    """The boxes of one image before NMS, with one row per box and class."""

    xyxy: Floats
    scores: Floats
    classes: NDArray[np.int64]


def decode_predictions(
    heads: Sequence[Head], outputs: Sequence[Tensor], height: int, width: int
) -> tuple[Tensor, Tensor]:
    """Decode the logits `outputs` of `heads` for an input of `height` by `width`.

    Returns boxes (N, predictions, 4), as xyxy in fractions of the input, and scores (N, predictions, classes).
    No shape depends on the values, so the ONNX export traces this function too.
    """
    boxes, scores = [], []
    for head, logits in zip(heads, outputs, strict=True):
        center, size = head.decode_boxes(logits, height, width).flatten(1, 3).split(2, -1)
        boxes.append(torch.cat((center - size / 2, center + size / 2), -1))
        predictions = logits.flatten(1, 3)
        objectness = head.to_probability(predictions[..., OBJECTNESS : OBJECTNESS + 1])
        scores.append(objectness * head.compute_class_scores(predictions))
    return torch.cat(boxes, 1), torch.cat(scores, 1)


def select_candidates(boxes: Tensor, scores: Tensor, conf: float) -> list[Candidates]:
    """For each image, return the pairs of box and class from `decode_predictions` that score above `conf`."""
    # Testing the maximum first spares most of the (N, predictions, classes) comparisons.
    selected = ((scores.amax(-1) > conf) & (boxes.abs().amax(-1) < MAX_BOX_SIZE)).nonzero(as_tuple=True)
    rows, classes = ((selected_scores := scores[selected]) > conf).nonzero(as_tuple=True)
    columns = selected[0][rows], boxes[selected][rows], selected_scores[rows, classes], classes
    image_indices, *arrays = (column.cpu().numpy() for column in columns)
    return [Candidates(*(array[image_indices == index] for array in arrays)) for index in range(len(boxes))]


def apply_nms(candidates: Candidates, conf: float, iou: float, power: float | None) -> Floats:
    """Return rows of xyxy, score and class, by descending score. For `iou` and `power`, see `batched_nms`."""
    selected = candidates.scores > conf
    xyxy, scores, classes = candidates.xyxy[selected], candidates.scores[selected], candidates.classes[selected]
    keep = batched_nms(xyxy, scores, classes, iou, power)
    return np.column_stack((xyxy[keep], scores[keep], classes[keep])).astype(np.float32)
