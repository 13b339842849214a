"""IoU variants, against values computed by hand."""

import pytest
import torch

from cmbn.ops.boxes import Boxes, compute_giou, compute_iou, compute_wh_iou


def make_box(x, y):
    return Boxes.from_center(torch.tensor([x, y], dtype=torch.float32), torch.tensor([2.0, 2.0]))


@pytest.mark.parametrize(("x", "y", "expected"), [(0, 0, 1), (1, 1, 1 / 7), (3, 0, 0), (3, 3, 0)])
def test_compute_iou_of_shifted_squares(x, y, expected):
    assert compute_iou(make_box(0, 0), make_box(x, y)) == pytest.approx(expected)


@pytest.mark.parametrize(("x", "y", "expected"), [(1, 1, 1 / 7 - 2 / 9), (3, 0, -2 / 10)])
def test_compute_giou_subtracts_empty_fraction_of_enclosing_box(x, y, expected):
    assert compute_giou(make_box(0, 0), make_box(x, y)) == pytest.approx(expected)


def test_compute_wh_iou_aligns_centers():
    assert compute_wh_iou(torch.tensor([4.0, 1.0]), torch.tensor([2.0, 3.0])) == pytest.approx(2 / 8)
