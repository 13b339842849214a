"""Darknet's greedy NMS with static shapes, so that a CUDA graph can contain it."""

import torch
from torch import Tensor

from .boxes import Boxes, compute_enclosing_size, compute_iou

ITERATION_COUNT = 12  # the longest chain of boxes that is resolved, in which each box suppresses the next
SUPPRESSED, UNDECIDED, KEPT = 0.0, 0.5, 1.0


def compute_overlaps(xyxy: Tensor, classes: Tensor, power: float | None) -> Tensor:
    """Return the (N, K, K) measure by which box i may suppress box j: 0 unless i < j and both have the same class.

    `xyxy` is (N, K, 4) by descending score, and `classes` is (N, K). The measure is the IoU, minus the normalized
    squared center distance to the `power` unless that is None.
    """
    top_left, bottom_right = xyxy.movedim(-1, 0).contiguous().split(2)
    size = bottom_right - top_left
    boxes = Boxes((top_left + bottom_right) / 2, size, top_left, bottom_right, size[0] * size[1])
    higher, lower = (Boxes(*(field.unsqueeze(axis) for field in boxes)) for axis in (-1, -2))
    measure = compute_iou(higher, lower)
    if power is not None:
        distance = (higher.center - lower.center).square_().sum(0)
        measure -= distance.div_(compute_enclosing_size(higher, lower).square_().sum(0)).pow_(power)
    return measure.masked_fill_(classes[:, :, None] != classes[:, None], 0).triu_(1)


def compute_nms_states(overlaps: Tensor, threshold: float) -> Tensor:
    """Return `KEPT`, `SUPPRESSED` or `UNDECIDED` for each box, as (N, K), given the result of `compute_overlaps`.

    Greedy NMS at `threshold` is the fixed point of "keep each box that no kept box suppresses". Starting from all
    boxes, the iterates are alternately supersets and subsets of it, so a box on which two of them agree is decided.
    """
    suppresses = (overlaps > threshold).float()
    previous = keep = torch.ones_like(suppresses[:, :1])
    for _ in range(ITERATION_COUNT):
        previous, keep = keep, (keep @ suppresses).eq_(0)
    return (previous + keep)[:, 0] / 2
