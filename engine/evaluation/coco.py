"""COCO's average precision, from the hotcoco library."""

from collections.abc import Sequence

import numpy as np
from hotcoco import COCO, COCOeval
from numpy.typing import NDArray

from ...data.dataset import Sample
from ...utils.boxes import Floats

STANDARD_MAX_DETECTIONS = 100  # per image and class


def get_max_detections(samples: Sequence[Sample]) -> int:
    """Return COCO's limit, unless an image in `samples` has more boxes of one class: then twice that count."""
    class_ids = (np.concatenate((sample.labels[:, 0], sample.ignored[:, 0])).astype(int) for sample in samples)
    box_count = max(int(np.bincount(ids).max(initial=0)) for ids in class_ids)
    return STANDARD_MAX_DETECTIONS if box_count <= STANDARD_MAX_DETECTIONS else 2 * box_count


def compute_coco_ap(detections: Sequence[Floats], samples: Sequence[Sample], class_count: int) -> NDArray[np.float64]:
    """Return the (10, `class_count`) APs of `detections` on `samples`, at IoU 0.5 to 0.95. NaN means no targets.

    Ignored boxes count as crowds. IoU does not depend on the image size, so coordinates stay normalized.
    """
    targets = np.concatenate(
        [
            np.column_stack((np.full(len(labels), image_id), np.full(len(labels), is_crowd), labels))
            for image_id, sample in enumerate(samples, 1)
            for is_crowd, labels in enumerate((sample.labels, sample.ignored))
        ]
    )
    ground_truth = COCO.from_arrays(
        [{"id": image_id, "width": 1, "height": 1} for image_id in range(1, len(samples) + 1)],
        [{"id": class_id, "name": str(class_id)} for class_id in range(class_count)],
        targets[:, 0].astype(int),
        targets[:, 2].astype(int),
        np.column_stack((targets[:, 3:5] - targets[:, 5:] / 2, targets[:, 5:])),
        iscrowd=targets[:, 1].astype(bool),
    )
    rows = np.concatenate(detections).astype(float)
    xyxy = rows[:, :4].clip(0, 1)
    image_ids = np.repeat(np.arange(1, len(detections) + 1), list(map(len, detections)))
    results = np.column_stack((image_ids, xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2], rows[:, 4:]))
    evaluation = COCOeval(ground_truth, ground_truth.load_res(results), "bbox")
    # One area range and one detection limit: the other combinations are not reported.
    evaluation.params.area_rng = [[0, 1e10]]
    evaluation.params.area_rng_lbl = ["all"]
    evaluation.params.max_dets = [get_max_detections(samples)]
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval
    precision = np.asarray(evaluation.eval["precision"])[..., 0, 0].mean(1)
    return np.where(precision < 0, np.nan, precision)
