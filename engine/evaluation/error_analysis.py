"""The errors in each image, and the labels that a detector's confident mistakes put in doubt."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.dataset import Sample
from ...utils.boxes import Floats, compute_iou, to_xyxy
from ...utils.files import write_text
from .metrics import MATCH_IOU, compute_same_class_iou, match_image

MAX_COVERAGE = 0.75  # A detection with more of its area inside a label of its class is a poor box, not a new object.
COMPLETENESS_EXPONENT = 0.25


class ImageErrors(NamedTuple):
    sample: Sample
    true_positives: Floats  # rows of detections, as is the next
    false_positives: Floats
    false_negatives: Floats  # rows of labels

    @property
    def error_count(self) -> int:
        return len(self.false_positives) + len(self.false_negatives)


class Suspect(NamedTuple):
    """A likely label error."""

    sample: Sample
    detection: Floats  # one row
    label_class: int | None  # of the label at the detection's position, or None if there is none


def find_image_errors(detections: Floats, sample: Sample, conf: float) -> ImageErrors:
    """Divide the `detections` that score above `conf`, and the labels of `sample`, as `match_detections` does."""
    detections = detections[detections[:, 4] > conf]
    assigned_ious, is_counted = match_image(detections, sample)
    true_positives = detections[assigned_ious > 0]
    matched_indices = [row.argmax() for row in compute_same_class_iou(true_positives, sample.labels)]
    false_negatives = np.delete(sample.labels, matched_indices, 0)
    return ImageErrors(sample, true_positives, detections[is_counted & (assigned_ious == 0)], false_negatives)


def write_errors_csv(path: Path, images: Sequence[ImageErrors], names: Sequence[str]) -> None:
    """Write a row for each of `images` to `path`. No cell starts with a name, so spreadsheets find no formula."""

    def format_classes(class_ids: Floats) -> str:
        counts = Counter(class_ids.astype(int).tolist())
        return ", ".join(f"{count} x {names[class_id]}" for class_id, count in counts.most_common())

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS)
    writer.writerow(("image", "labels", "tp", "fp", "fn", "fp_classes", "fn_classes"))
    for sample, *rows in images:
        classes = format_classes(rows[1][:, 5]), format_classes(rows[2][:, 0])
        writer.writerow((str(sample.image.absolute()), len(sample.labels), *map(len, rows), *classes))
    write_text(path, "\ufeff" + text.getvalue())  # Excel needs the byte order mark to read UTF-8.


def rank_suspects(images: Sequence[ImageErrors]) -> list[Suspect]:
    """Return the likely label errors in `images`: wrong classes and missing labels in turn, each by priority.

    Missing labels are usually far more common, and in a single order they would hide the wrong classes.
    """
    suspects = sorted(chain.from_iterable(map(prioritize_suspects, images)), key=lambda pair: -pair[0])
    wrong = [suspect for _, suspect in suspects if suspect.label_class is not None]
    missing = [suspect for _, suspect in suspects if suspect.label_class is None]
    return [suspect for pair in zip_longest(wrong, missing) for suspect in pair if suspect]


def prioritize_suspects(errors: ImageErrors) -> Iterator[tuple[float, Suspect]]:
    """Yield each suspect of `errors` with its priority: its score, lowered if the image lacks many such labels.

    A few sparsely labeled images would otherwise fill the list.
    """
    suspects = list(find_suspects(errors))
    missing = np.reshape([suspect.detection for suspect in suspects if suspect.label_class is None], (-1, 6))
    for suspect in suspects:
        score, class_id = suspect.detection[4:]
        labeled, unlabeled = (rows[rows[:, 5] == class_id, 4].sum() for rows in (errors.true_positives, missing))
        completeness = (labeled + score) / (labeled + unlabeled) if suspect.label_class is None else 1
        yield float(score * completeness**COMPLETENESS_EXPONENT), suspect


def find_suspects(errors: ImageErrors) -> Iterator[Suspect]:
    """Yield the false positives of `errors` that are the best detection of an object without a label of their class."""
    labels = errors.sample.labels
    label_boxes = to_xyxy(labels[:, 1:])
    detections = np.concatenate((errors.true_positives, errors.false_positives))
    for detection in errors.false_positives:
        box = detection[:4]
        same_class_boxes = label_boxes[labels[:, 0] == detection[5]]
        intersections = np.clip(same_class_boxes, np.tile(box[:2], 2), np.tile(box[2:], 2))
        is_labeled = (compute_iou(same_class_boxes, box) > MATCH_IOU) | (compute_iou(intersections, box) > MAX_COVERAGE)
        is_outscored = compute_iou(detections[detections[:, 4] > detection[4], :4], box) > MATCH_IOU
        if not (is_labeled.any() or is_outscored.any()):
            label_classes = labels[compute_iou(label_boxes, box) > MATCH_IOU, 0]
            yield Suspect(errors.sample, detection, next(map(int, label_classes), None))
