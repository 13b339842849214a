"""Corrupt labels at random, and count how many of them the report ranks among its first suspects.

python -m benchmarks.label_errors --weights best.pt --data bccd
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tabulate import tabulate

import cmbn
from cmbn.data.dataset import Sample
from cmbn.engine.evaluation.error_analysis import find_image_errors, rank_suspects
from cmbn.engine.evaluation.evaluator import COUNTS_CONF, predict_samples, read_evaluation_data
from cmbn.engine.evaluation.metrics import MATCH_IOU
from cmbn.models.io.class_matching import reindex_classes
from cmbn.utils.boxes import Floats, compute_iou, to_xyxy

ERROR_COUNT = 20  # of each kind
SUSPECT_COUNT = 60
SEED_COUNT = 20


def count_found_errors(
    detections: Sequence[Floats], samples: Sequence[Sample], class_count: int, seed: int
) -> tuple[int, int]:
    """Return how many deleted labels, and how many with a wrong class, match one of the first suspects."""
    rng = np.random.default_rng(seed)
    positions = [(image, row) for image, sample in enumerate(samples) for row in range(len(sample.labels))]
    chosen = [positions[index] for index in rng.choice(len(positions), 2 * ERROR_COUNT, replace=False)]
    labels = [sample.labels.copy() for sample in samples]
    for index, (image, row) in enumerate(chosen):
        wrong_class = (labels[image][row, 0] + rng.integers(1, class_count)) % class_count
        labels[image][row, 0] = -1 if index < ERROR_COUNT else wrong_class
    corrupted = [replace(sample, labels=rows[rows[:, 0] >= 0]) for sample, rows in zip(samples, labels, strict=True)]
    errors = [find_image_errors(*image, COUNTS_CONF) for image in zip(detections, corrupted, strict=True)]
    suspects = rank_suspects(errors)[:SUSPECT_COUNT]
    is_found = [
        any(
            suspect.sample is corrupted[image]
            and compute_iou(suspect.detection[None, :4], to_xyxy(labels[image][row, None, 1:]))[0] > MATCH_IOU
            for suspect in suspects
        )
        for image, row in chosen
    ]
    return sum(is_found[:ERROR_COUNT]), sum(is_found[ERROR_COUNT:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--split", default="val")
    args = parser.parse_args()
    detector = cmbn.load(args.weights, precision="fp32")
    dataset, data_indices = read_evaluation_data(detector, args.data, args.split)
    samples = dataset.splits[args.split]
    detections = [reindex_classes(rows, 5, data_indices) for rows in predict_samples(detector, samples)]
    counts = np.array([count_found_errors(detections, samples, len(dataset.names), seed) for seed in range(SEED_COUNT)])
    columns = {"deleted": counts[:, 0], "wrong class": counts[:, 1], "both": counts.sum(1)}
    rows = [(name, values.mean(), values.min(), values.max()) for name, values in columns.items()]
    print(tabulate(rows, (f"found among {SUSPECT_COUNT} suspects", "mean", "min", "max")))


if __name__ == "__main__":
    main()
