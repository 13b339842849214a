"""Darknet's AP and COCO's, against manual calculations and pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import cmbn
from cmbn.__main__ import main
from cmbn.data.dataset import Sample
from cmbn.engine.evaluation.coco import compute_coco_ap
from cmbn.engine.evaluation.metrics import Counts, compute_mean_ap, match_detections, sum_counts
from cmbn.utils.boxes import to_xyxy

from helpers import get_shared_path

LABELS = np.float32([[0, 0.2, 0.2, 0.2, 0.2], [0, 0.7, 0.7, 0.2, 0.2]])
DETECTIONS = np.column_stack((to_xyxy(LABELS[[0, 0, 1, 1], 1:]), [0.9, 0.8, 0.7, 0.6], [0, 0, 0, 1])).astype(np.float32)


@pytest.mark.parametrize(("points", "ap"), [(0, 0.8333), (11, 0.8485), (101, 0.8350)])
def test_mean_ap_matches_manual_calculation(points, ap):
    assert compute_mean_ap(match_detections([(DETECTIONS, Sample(None, LABELS))], 2), points) == pytest.approx(
        ap, abs=1e-4
    )


def test_counts_follow_iou_and_conf_thresholds():
    detections = DETECTIONS.copy()
    detections[2, 2] -= 0.06

    def count_matches(iou, conf):
        return sum_counts(match_detections([(detections, Sample(None, LABELS))], 2, iou), conf)

    assert count_matches(0.5, 0.25) == Counts(2, 2, 0, pytest.approx(1.7 / 4))
    assert count_matches(0.75, 0.65) == Counts(1, 2, 1, pytest.approx(1 / 3))
    counts = count_matches(0.75, 0.65)
    assert (counts.precision, counts.recall, counts.f1) == (1 / 3, 0.5, 0.4)


def to_coco_bbox(xyxy):
    return (np.r_[xyxy[:2], xyxy[2:4] - xyxy[:2]].astype(float) * (640, 480, 640, 480)).tolist()


def run_pycocotools(ground_truth, results):
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


@pytest.mark.parametrize("seed", range(3))
def test_coco_ap_matches_pycocotools_with_crowds(seed):
    rng = np.random.default_rng(seed)
    samples, detections, annotations, results = [], [], [], []
    for image in range(1, 21):
        count = rng.integers(12)
        boxes = np.column_stack(
            (rng.integers(3, size=count), rng.uniform(0.3, 0.7, (count, 2)), rng.uniform(0.1, 0.5, (count, 2)))
        )
        boxes = boxes.astype(np.float32)
        crowd = rng.random(count) < 0.3
        samples.append(Sample(None, boxes[~crowd], boxes[crowd]))
        near = boxes.repeat(40 if image % 5 == 0 else 2, 0)
        corners = to_xyxy(near[:, 1:] * rng.uniform(0.85, 1.1, (len(near), 4))).clip(0, 1)
        detections.append(np.column_stack((corners, rng.random(len(near)), near[:, 0])).astype(np.float32))
        for row, flag in zip(boxes, crowd, strict=True):
            entry = {"image_id": image, "category_id": int(row[0]), "bbox": to_coco_bbox(to_xyxy(row[1:]))}
            annotations.append(entry | {"id": len(annotations) + 1, "iscrowd": int(flag), "area": 1})
        results += [
            {"image_id": image, "category_id": int(r[5]), "bbox": to_coco_bbox(r), "score": float(r[4])}
            for r in detections[-1]
        ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "images": [{"id": n} for n in range(1, 21)],
        "annotations": annotations,
        "categories": [{"id": n} for n in range(4)],
    }
    ground_truth.createIndex()
    expected = run_pycocotools(ground_truth, results).eval["precision"][..., 0, -1].mean(1)
    np.testing.assert_allclose(np.nan_to_num(compute_coco_ap(detections, samples, 4), nan=-1), expected, atol=1e-4)


def test_ap_is_zero_without_detections():
    assert compute_coco_ap([DETECTIONS[:0]], [Sample(None, LABELS)], 1).tolist() == [[0]] * 10
    assert compute_mean_ap(match_detections([(DETECTIONS[:0], Sample(None, LABELS))], 1), 11) == 0


def test_evaluate_matches_pycocotools_on_detector_valid_output(coco50_data):
    model = get_shared_path("darknet/trained") / "yolo-fastest-1.1"
    assert main(["detector", "valid", str(coco50_data), f"{model}.cfg", f"{model}.weights"]) == 0
    ground_truth = COCO(get_shared_path("datasets/coco50/annotations/instances_val2017.json"))
    reference = run_pycocotools(ground_truth, json.loads(Path("results/coco_results.json").read_text()))
    actual = cmbn.evaluate(cmbn.load(f"{model}.weights", precision="fp32"), get_shared_path("datasets/coco50"))
    assert (actual.coco_ap, actual.coco_ap50, actual.coco_ap75) == pytest.approx(reference.stats[:3], abs=1e-4)
    by_class = reference.eval["precision"][..., 0, -1].mean((0, 1))
    assert [-1 if each.coco_ap is None else each.coco_ap for each in actual.classes] == pytest.approx(
        by_class, abs=1e-4
    )


def test_coco_ap_of_perfect_dense_detections_is_one():
    centers = (np.indices((22, 22)).reshape(2, -1).T + 0.5) / 22
    labels = np.column_stack((np.zeros(484), centers, np.full((484, 2), 0.04))).astype(np.float32)
    detections = np.column_stack((to_xyxy(labels[:, 1:]), np.linspace(1, 0.5, 484), labels[:, 0]))
    np.testing.assert_allclose(compute_coco_ap([detections], [Sample(None, labels)], 1), 1)
