"""Darknet's metrics: average precision, and the counts at one confidence threshold.

`detections` is always (N, 6): xyxy in fractions of the image, score and class, sorted by descending score.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...data.dataset import Sample
from ...utils.boxes import Floats, compute_iou, to_xyxy

BACKGROUND = -1  # the class index of an unmatched target or detection
MATCH_IOU = 0.5
CONF_GRID = [percent / 100 for percent in range(1, 100)]


@dataclass(frozen=True)
class Counts:
    tp: int
    fp: int
    fn: int
    iou: float  # summed over the true positives, and divided by the number of detections

    @property
    def precision(self) -> float:
        return self.tp / max(self.tp + self.fp, 1)

    @property
    def recall(self) -> float:
        return self.tp / max(self.tp + self.fn, 1)

    @property
    def f1(self) -> float:
        return 2 * self.tp / max(2 * self.tp + self.fp + self.fn, 1)


@dataclass(frozen=True)
class ClassMatches:
    """One class's detections from all images, sorted by descending score."""

    scores: Floats
    ious: Floats  # with the matched target, or 0 for a false positive
    target_count: int

    @property
    def precision_envelope(self) -> NDArray[np.float64]:
        """For each detection, the maximum precision at its score or any lower one."""
        precision = (self.ious > 0).cumsum() / np.arange(1, len(self.ious) + 1)
        return np.maximum.accumulate(precision[::-1])[::-1]

    def interpolate_precision(self, point_count: int) -> NDArray[np.float64]:
        """Return the precision envelope at `point_count` evenly spaced recalls."""
        # Integer arithmetic, so that a recall equal to a sample point is included.
        recalls = (self.ious > 0).cumsum() * (point_count - 1)
        indices = np.searchsorted(recalls, np.arange(point_count) * max(self.target_count, 1))
        return np.append(self.precision_envelope, 0)[indices]

    def compute_ap(self, point_count: int = 0) -> float:
        """Return the mean of the precision envelope at `point_count` recalls, or its area if that is 0."""
        area = self.precision_envelope @ (self.ious > 0) / max(self.target_count, 1)
        return float(self.interpolate_precision(point_count).mean() if point_count else area)

    def count_matches(self, conf: float) -> Counts:
        """Return the counts of the detections that score above `conf`."""
        ious = self.ious[self.scores > conf]
        tp = int(np.count_nonzero(ious))
        return Counts(tp, len(ious) - tp, self.target_count - tp, float(ious.sum()) / max(len(ious), 1))


def match_detections(
    images: Iterable[tuple[Floats, Sample]], class_count: int, iou_threshold: float = MATCH_IOU
) -> list[ClassMatches]:
    """Match the (detections, sample) pairs in `images` above `iou_threshold`, for each of `class_count` classes."""
    image_rows: list[Floats] = []
    target_classes = []
    for detections, sample in images:
        assigned_ious, is_counted = match_image(detections, sample, iou_threshold)
        image_rows.append(np.column_stack((detections[:, 4:], assigned_ious))[is_counted])
        target_classes.append(sample.labels[:, 0].astype(int))
    rows = np.concatenate(image_rows)  # score, class, IoU
    rows = rows[np.lexsort((-rows[:, 0], rows[:, 1]))]
    by_class = np.split(rows, np.searchsorted(rows[:, 1], np.arange(1, class_count)))
    target_counts = np.bincount(np.concatenate(target_classes), minlength=class_count).tolist()
    return [ClassMatches(rows[:, 0], rows[:, 2], count) for rows, count in zip(by_class, target_counts, strict=True)]


def match_image(
    detections: Floats, sample: Sample, iou_threshold: float = MATCH_IOU
) -> tuple[Floats, NDArray[np.bool_]]:
    """Return `assign_targets` for `detections` on `sample`, and a mask that omits those on its ignored boxes."""
    ious = compute_same_class_iou(detections, sample.labels)
    matched = ious.max(1, initial=0) > iou_threshold
    is_counted = matched | (compute_same_class_iou(detections, sample.ignored).max(1, initial=0) <= iou_threshold)
    return assign_targets(ious, matched), is_counted


def compute_same_class_iou(detections: Floats, labels: Floats) -> Floats:
    """Return the pairwise IoU of `detections` and `labels`, with 0 where their classes differ."""
    ious = compute_iou(detections[:, None, :4], to_xyxy(labels[:, 1:]))
    return np.where(detections[:, 5:] == labels[:, 0], ious, np.float32(0))


def assign_targets(ious: Floats, matched: NDArray[np.bool_]) -> Floats:
    """Return the maximum of each `matched` row of `ious`, or 0 unless it is the first row to select that target."""
    assigned_ious = np.zeros(len(ious), np.float32)
    if len(indices := np.flatnonzero(matched)):
        true_positives = indices[np.unique(ious[indices].argmax(1), return_index=True)[1]]
        assigned_ious[true_positives] = ious[true_positives].max(1)
    return assigned_ious


def match_for_confusion_matrix(detections: Floats, sample: Sample) -> list[tuple[int, int]]:
    """Return (true class, predicted class) for each target of `sample` and each of the unmatched `detections`."""
    ious = compute_iou(detections[:, None, :4], to_xyxy(sample.labels[:, 1:]))
    ignored = compute_same_class_iou(detections, sample.ignored).max(1, initial=0) > MATCH_IOU
    unmatched = np.ones(len(sample.labels), bool)
    pairs = []
    for row, class_id, is_ignored in zip(ious, detections[:, 5].astype(int).tolist(), ignored, strict=True):
        if (row * unmatched).max(initial=0) > MATCH_IOU:
            unmatched[target := (row * unmatched).argmax()] = False
            pairs.append((int(sample.labels[target, 0]), class_id))
        elif not is_ignored:
            pairs.append((BACKGROUND, class_id))
    return pairs + [(int(class_id), BACKGROUND) for class_id in sample.labels[unmatched, 0]]


def sum_counts(class_matches: Iterable[ClassMatches], conf: float) -> Counts:
    """Return the counts of the detections in `class_matches` that score above `conf`."""
    by_class = [matches.count_matches(conf) for matches in class_matches]
    tp, fp, fn = (sum(getattr(counts, name) for counts in by_class) for name in ("tp", "fp", "fn"))
    return Counts(tp, fp, fn, sum(counts.iou * (counts.tp + counts.fp) for counts in by_class) / max(tp + fp, 1))


def find_best_conf(class_matches: Sequence[ClassMatches]) -> float | None:
    """Return the multiple of 0.01 at which the total F1 of `class_matches` is highest, or None if it is always 0."""
    f1_scores = np.array([sum_counts(class_matches, conf).f1 for conf in CONF_GRID])
    tied = np.flatnonzero(f1_scores == f1_scores.max())
    return CONF_GRID[tied[len(tied) // 2]] if f1_scores.any() else None


def compute_mean_ap(class_matches: Iterable[ClassMatches], point_count: int = 0) -> float:
    """Return the mean AP at `point_count` recalls, over the classes in `class_matches` that have targets."""
    aps = [matches.compute_ap(point_count) for matches in class_matches if matches.target_count]
    return sum(aps) / max(len(aps), 1)
