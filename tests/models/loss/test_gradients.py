"""The deltas of `[region]` and `[Gaussian_yolo]`, against autograd on their scalar losses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from cmbn.cfg.heads import GaussianYolo, Region
from cmbn.models.heads import GaussianHead, RegionHead
from cmbn.models.loss import compute_head_loss
from cmbn.utils.boxes import compute_iou, to_xyxy

GRID_SIZE = torch.tensor([4, 3])
INPUT_SIZE = torch.tensor([128, 96])


def make_random_case(entry_count):
    generator = torch.Generator().manual_seed(0)
    x = (0.5 * torch.randn(2, 2 * entry_count, 3, 4, generator=generator)).requires_grad_()
    targets = 0.1 + 0.6 * torch.rand(2, 9, 5, generator=generator)
    targets[..., 0] = torch.arange(9) % 3
    targets[1, 6:] = 0
    return x, targets


def compute_reference_iou(a, b):
    """Return the IoU matrix of the center-size boxes `a` and `b`, flattened, using NumPy."""
    a, b = (to_xyxy(boxes.detach().reshape(-1, 4).numpy()) for boxes in (a, b))
    return torch.from_numpy(compute_iou(a[:, None], b))


def iter_assignments(targets, get_anchor_sizes):
    """Yield the prediction index, class and box of each target. `get_anchor_sizes` takes a cell index."""
    for image, row_index in np.argwhere(targets[..., 3].numpy()).tolist():
        box = targets[image, row_index, 1:]
        cell = image, int(box[1] * 3), int(box[0] * 4)
        shape_iou = compute_reference_iou(F.pad(get_anchor_sizes(cell), (2, 0)), F.pad(box[2:], (2, 0)))
        yield (*cell, int(shape_iou.argmax())), int(targets[image, row_index, 0]), box


@pytest.mark.parametrize("images_seen", [0, 12_800])
@pytest.mark.parametrize(("bias_match", "rescore", "softmax"), [(True, True, True), (False, False, False)])
def test_region_delta_is_gradient_of_yolov2_loss(images_seen, bias_match, rescore, softmax):
    scales = {"object_scale": 5, "noobject_scale": 0.7, "class_scale": 1.1, "coord_scale": 1.3, "thresh": 0.3}
    options = {"bias_match": bias_match, "rescore": rescore, "softmax": softmax}
    head = RegionHead(Region(classes=3, num=2, anchors=(1, 1.5, 2, 1), **scales, **options))
    x, targets = make_random_case(8)
    logits = head(x)
    boxes = head.decode_boxes(logits, 96, 128)
    p = logits.sigmoid()
    best_iou = torch.stack([compute_reference_iou(*pair).amax(1) for pair in zip(boxes, targets[..., 1:], strict=True)])
    losses = 0.35 * p[..., 4] ** 2 * (best_iou.view(2, 3, 4, 2) <= 0.3)
    losses = losses + (images_seen == 0) * 0.005 * ((p[..., :2] - 0.5).square() + logits[..., 2:4].square()).sum(-1)

    def get_anchor_sizes(cell):
        return head.anchors / GRID_SIZE if bias_match else boxes[cell][:, 2:]

    for index, class_id, box in iter_assignments(targets, get_anchor_sizes):
        z = logits[index]
        size_targets = (box[2:] * GRID_SIZE / head.anchors[index[3]]).log()
        errors = torch.cat((p[index][:2] - box[:2] * GRID_SIZE % 1, z[2:4] - size_targets))
        squared_error = (z[5:] - torch.eye(3)[class_id]).square().sum() / 2
        class_loss = -z[5:].log_softmax(0)[class_id] if softmax else squared_error
        objectness_target = compute_reference_iou(boxes[index], box).item() if rescore else 1
        losses[index] = 0.65 * errors.square().sum() + 2.5 * (objectness_target - p[index][4]) ** 2 + 1.1 * class_loss
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    assert_close(compute_head_loss(head, logits, targets, 96, 128, images_seen).delta, -gradient)


def test_gaussian_delta_is_gradient_of_log_likelihood():
    head = GaussianHead(GaussianYolo(classes=3, num=2, anchors=(30, 50, 60, 30), ignore_thresh=1, uc_normalizer=0.4))
    x, targets = make_random_case(12)
    targets[:, :2, 1] = torch.tensor([0.2, 0.8])  # No two targets share a prediction.
    targets[:, 2:] = 0
    darknet_logits = x.detach().view(2, 2, 12, 3, 4).permute(0, 3, 4, 1, 2)
    expected = torch.zeros_like(darknet_logits)
    expected[..., 8] = -darknet_logits[..., 8].sigmoid()
    for index, class_id, box in iter_assignments(targets, lambda _: head.anchors / INPUT_SIZE):
        z = darknet_logits[index]
        means = torch.cat((z[0:4:2].sigmoid(), z[4:8:2])).requires_grad_()
        deviations = z[1:8:2].sigmoid().requires_grad_()
        errors = torch.cat((box[:2] * GRID_SIZE % 1, (box[2:] * INPUT_SIZE / head.anchors[index[3]]).log())) - means
        density = (-(errors**2) / (2 * deviations**2)).exp() / ((2 * torch.pi) ** 0.5 * (deviations + 0.3))
        (0.5 * (2 - box[2] * box[3]) * (density + 1e-9).log()).sum().backward()
        expected[index][:8] = torch.stack((0.75 * means.grad, 0.4 * deviations.grad), 1).flatten()
        expected[index][8:] = F.pad(torch.eye(3)[class_id], (1, 0), value=1) - z[8:].sigmoid()
    logits = head(x)
    logits.backward(compute_head_loss(head, logits, targets, 96, 128).delta)
    assert_close(x.grad.view(2, 2, 12, 3, 4).permute(0, 3, 4, 1, 2), expected, rtol=1e-4, atol=1e-5)
