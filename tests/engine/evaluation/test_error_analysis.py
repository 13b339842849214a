"""Errors by image, and likely label errors."""

from pathlib import Path

import numpy as np

from cmbn.data.dataset import Sample
from cmbn.engine.evaluation.error_analysis import find_image_errors, rank_suspects


def make_labels(*rows):
    """Each row is a class and a column, of 20 in the image."""
    return np.float32([[class_id, (column + 0.5) / 20, 0.5, 0.05, 0.2] for class_id, column in rows]).reshape(-1, 5)


def make_detections(*rows):
    """Each row is a class, a column and a score."""
    boxes = [[column / 20, 0.4, (column + 1) / 20, 0.6, score, class_id] for class_id, column, score in rows]
    return np.float32(sorted(boxes, key=lambda box: -box[4])).reshape(-1, 6)


def test_find_image_errors_counts_duplicates_and_skips_ignored_boxes():
    sample = Sample(Path("x.jpg"), make_labels((0, 0), (0, 1), (1, 2)), ignored=make_labels((0, 3)))
    detections = make_detections((0, 0, 0.9), (0, 0, 0.8), (0, 2, 0.7), (0, 3, 0.6), (0, 1, 0.1))
    errors = find_image_errors(detections, sample, conf=0.25)
    np.testing.assert_array_equal(errors.true_positives, detections[:1])
    np.testing.assert_array_equal(errors.false_positives, detections[1:3])
    np.testing.assert_array_equal(errors.false_negatives, sample.labels[1:])


def test_rank_suspects_alternates_wrong_and_missing_labels():
    sample = Sample(Path("x.jpg"), make_labels((0, 0), (1, 1), (1, 2)), ignored=make_labels((0, 3)))
    wrong = [(0, 1, 0.5), (0, 2, 0.6)]
    missing = [(0, 4, 0.7), (1, 5, 0.9), (0, 6, 0.8)]
    # A true positive, its duplicate, its second class, an ignored box, and a low score.
    harmless = [(0, 0, 0.9), (0, 0, 0.5), (1, 0, 0.4), (0, 3, 0.99), (0, 7, 0.1)]
    suspects = rank_suspects([find_image_errors(make_detections(*wrong, *missing, *harmless), sample, conf=0.25)])
    actual = [(round(suspect.detection[0] * 20), suspect.label_class) for suspect in suspects]
    assert actual == [(2, 1), (5, None), (1, 1), (6, None), (4, None)]


def test_rank_suspects_prefers_an_omission_to_a_sparsely_labeled_image():
    sparse, complete = Sample(Path("a.jpg"), make_labels()), Sample(Path("b.jpg"), make_labels((0, 0)))
    images = [
        find_image_errors(make_detections(*((0, column, 0.9) for column in range(10))), sparse, conf=0.25),
        find_image_errors(make_detections((0, 0, 0.9), (0, 1, 0.7)), complete, conf=0.25),
    ]
    assert [suspect.sample.image.stem for suspect in rank_suspects(images)] == ["b", *"a" * 10]


def test_rank_suspects_omits_a_part_of_a_labeled_object():
    sample = Sample(Path("x.jpg"), np.float32([[0, 0.5, 0.5, 0.4, 0.4]]))
    errors = find_image_errors(make_detections((0, 8, 0.9), (1, 10, 0.8)), sample, conf=0.25)
    assert [suspect.detection[5] for suspect in rank_suspects([errors])] == [1]
