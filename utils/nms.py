"""Darknet's non-maximum suppression."""

import numpy as np
from numpy.typing import NDArray

from .boxes import Floats, compute_center_distance, compute_iou

BLOCK_SIZE = 128  # Boxes per step, which bounds memory when there are tens of thousands.


def batched_nms(
    xyxy: Floats, scores: Floats, classes: NDArray[np.int64], threshold: float, power: float | None
) -> NDArray[np.intp]:
    """Return the indices of the boxes that greedy per-class NMS keeps, by descending score.

    A box is suppressed if its IoU with a higher-scoring kept box, minus `center_distance ** power`, exceeds
    `threshold`. If `power` is None, the measure is plain IoU. As in Darknet, `xyxy` is in fractions of the image.
    """
    # Boxes whose IoU exceeds `threshold` still intersect when each side moves this far inward. Few other pairs do.
    inset = (xyxy[:, 2:] - xyxy[:, :2]) * np.float32(0.99 * threshold / (1 + threshold))
    left, top, right, bottom = np.concatenate((xyxy[:, :2] + inset, xyxy[:, 2:] - inset), 1).T

    def compute_suppression_mask(higher: NDArray[np.intp], lower: NDArray[np.intp]) -> NDArray[np.bool_]:
        mask: NDArray[np.bool_] = left[higher, None] <= right[lower]
        mask &= right[higher, None] >= left[lower]
        mask &= top[higher, None] <= bottom[lower]
        mask &= bottom[higher, None] >= top[lower]
        rows, columns = np.divmod(np.flatnonzero(mask), len(lower))
        first, second = higher[rows], lower[columns]
        measure = compute_iou(a := xyxy.take(first, 0), b := xyxy.take(second, 0))
        if power is not None:
            close = np.flatnonzero(measure > threshold)
            measure[close] -= compute_center_distance(a[close], b[close]) ** power
        mask[rows, columns] = (measure > threshold) & (classes[first] == classes[second])
        return mask

    pending = np.lexsort((-scores, classes))
    kept = [pending[:0]]
    while len(pending):
        block, pending = pending[:BLOCK_SIZE], pending[BLOCK_SIZE:]
        suppresses = np.triu(compute_suppression_mask(block, block), 1)
        keep = np.ones(len(block), bool)
        for row in np.flatnonzero(suppresses.any(1)):
            if keep[row]:
                keep &= ~suppresses[row]
        kept.append(block[keep])
        # Only the block's last class can have boxes still pending.
        same_class, pending = np.split(pending, [np.searchsorted(classes[pending], classes[block[-1]], "right")])
        pending = np.concatenate((same_class[~compute_suppression_mask(kept[-1], same_class).any(0)], pending))
    indices = np.concatenate(kept)
    return indices[np.argsort(-scores[indices], kind="stable")]
