"""The `[yolo]` loss, against deltas recorded from Darknet and values computed by hand."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from cmbn.cfg import parse_config
from cmbn.cfg.heads import Yolo
from cmbn.models.heads import YoloHead
from cmbn.models.loss import compute_head_loss

from helpers import RECORDED, get_shared_path

# Zero logits predict a 16-pixel box in each of four cells of a 32-pixel input. The target is half of the first box.
ZERO_LOGITS = torch.zeros(1, 2, 2, 1, 7)
HALF_BOX_TARGETS = torch.tensor([[[1, 0.25, 0.25, 0.5, 0.25]]])


def load_case(name="v4_ciou", path=RECORDED / "deltas.npz"):
    cases = np.load(path)
    head = YoloHead(parse_config(str(cases[f"{name}/cfg"]), name).last_head)
    rows = torch.from_numpy(cases[f"{name}/truths"]).float()
    targets = pad_sequence([rows[rows[:, 0] == image, 1:] for image in range(3)], batch_first=True)
    logits, delta = (head(torch.from_numpy(cases[f"{name}/{part}"])) for part in ("input", "delta"))
    return head, logits, targets, delta


def assert_delta_matches(head, logits, targets, expected):
    delta = compute_head_loss(head, logits, targets, 64, 96).delta
    assert_close(delta, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def compute_half_box_loss(**keys):
    return compute_head_loss(YoloHead(Yolo(classes=2, anchors=(16, 16), **keys)), ZERO_LOGITS, HALF_BOX_TARGETS, 32, 32)


@pytest.mark.parametrize("name", ["v4_ciou", "v4_ciou_large", "v4_tiny"])
def test_delta_matches_darknet_for_yolov4(name):
    assert_delta_matches(*load_case(name))


@pytest.mark.parametrize(
    "name",
    [
        "v3_mse",
        "giou",
        "diou",
        "label_smoothing",
        "csp_new_coords",
        "csp_objectness_smooth",
        "focal",
        "counters_per_class",
    ],
)
def test_delta_matches_darknet_for_other_settings(name):
    assert_delta_matches(*load_case(name, get_shared_path("darknet/outputs/deltas.npz")))


def test_loss_ignores_padding_and_target_order():
    head, logits, targets, _ = load_case()
    padded = F.pad(targets, (0, 0, 0, 20))
    order = torch.randperm(padded.shape[1], generator=torch.Generator().manual_seed(0))
    expected = compute_head_loss(head, logits, targets, 64, 96)
    assert_close(compute_head_loss(head, logits, padded[:, order], 64, 96), expected)


def test_loss_without_targets_is_objectness_cross_entropy():
    head, logits, targets, _ = load_case()
    cross_entropy = F.softplus(logits.requires_grad_()[..., 4]).sum()
    cross_entropy.backward()
    output = compute_head_loss(head, logits, torch.zeros_like(targets), 64, 96)
    assert_close(output.delta, -logits.grad)
    assert_close(output.loss, cross_entropy)
    assert output.positive_count == 0


def test_loss_is_finite_for_overflowing_sizes_and_border_boxes():
    head, logits, _, _ = load_case()
    logits[..., 2:4] = torch.tensor([200, -200])
    targets = torch.tensor([[0, 1, 1, 0.1, 0.1], [1, 0, 0, 1e-6, 1e-6]]).expand(3, 2, 5)
    output = compute_head_loss(head, logits, targets, 64, 96)
    assert output.delta.isfinite().all()
    assert output.loss.isfinite()


def test_loss_sums_cross_entropy_and_iou_loss():
    output = compute_half_box_loss()
    assert output.loss == pytest.approx((4 + 2) * math.log(2) + 0.5)
    assert list(output[1:4]) == pytest.approx([0.5, 4 * math.log(2), 2 * math.log(2)])
    assert output.positive_count == 1


def test_darknet_loss_with_ciou_adds_mean_iou_loss():
    assert compute_half_box_loss(iou_loss="ciou", iou_normalizer=0.1).darknet_loss == pytest.approx(0.1 * 0.5 + 6 / 4)


def test_darknet_loss_with_mse_sums_squared_deltas():
    assert compute_half_box_loss().darknet_loss == pytest.approx(6 / 4 + (0.75 * (2 - 0.125) * math.log(0.5)) ** 2)


def test_mse_delta_with_new_coords_regresses_square_root_of_size():
    head = YoloHead(Yolo(classes=1, anchors=(16, 16), new_coords=True, scale_x_y=2, iou_normalizer=1))
    targets = torch.tensor([[[0, 0.7, 0.4, 0.72, 0.5]]])
    delta = compute_head_loss(head, torch.full((1, 1, 1, 1, 6), 0.5), targets, 32, 32).delta
    assert delta.flatten().tolist() == pytest.approx([1.64 * 0.2, 1.64 * -0.1, 1.64 * 0.1, 0, 0.5, 0.5], abs=1e-6)
