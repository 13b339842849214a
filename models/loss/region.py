"""The loss of YOLOv2's `[region]`. Unlike that of `[yolo]`, its delta is a true gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.boxes import compute_iou, compute_wh_iou
from ..heads import OBJECTNESS, RegionHead
from .assigner import Assignment, Candidates, compute_best_iou, get_target_boxes
from .layout import Layout

# For the first PRIOR_IMAGE_COUNT images, unassigned predictions regress to their cell's center and their anchor.
PRIOR_IMAGE_COUNT = 12_800
PRIOR_WEIGHT = 0.01


def compute_region_loss(
    head: RegionHead, layout: Layout, logits: Tensor, targets: Tensor, images_seen: int
) -> tuple[Tensor, ...]:
    """Return the fields of `LossOutput` for the `logits` (N, P, entries) of `head`, given `targets` (N, M, 5)."""
    settings = head.settings
    boxes = layout.decode_boxes(head, logits[..., :4].movedim(-1, 0).contiguous())
    target_boxes = get_target_boxes(targets)
    background_mask = compute_best_iou(boxes, target_boxes) <= settings.thresh
    delta = logits.new_zeros(logits.shape)
    delta[..., OBJECTNESS] = settings.noobject_scale * compute_mse_delta(0, logits[..., OBJECTNESS]) * background_mask
    if images_seen < PRIOR_IMAGE_COUNT:
        delta[..., :2] = PRIOR_WEIGHT * compute_mse_delta(0.5, logits[..., :2])
        delta[..., 2:4] = -PRIOR_WEIGHT * logits[..., 2:4]

    # A target takes the best-shaped anchor of its cell, and replaces an earlier target there.
    candidates = Candidates(layout, target_boxes)
    matched_logits = candidates.gather_values(logits)
    matched_boxes = candidates.gather_boxes(boxes)
    anchors = layout.prior_size[:, :, None, layout.first_index]
    shape_iou = compute_wh_iou(target_boxes.size, anchors if settings.bias_match else matched_boxes.size)
    positive_mask = (shape_iou.argmax(-1, keepdim=True) == layout.anchor_mask) & (target_boxes.size[0] > 0)
    primary_mask = Assignment(candidates, positive_mask, last=True).primary_mask

    iou = compute_iou(matched_boxes, target_boxes).nan_to_num_(0)
    offsets = (target_boxes.center * layout.grid_size - candidates.cell).movedim(0, -1)
    one_hot = (targets[..., :1, None] == layout.class_ids).float()
    class_probabilities = head.compute_class_scores(matched_logits)
    objectness_logits = matched_logits[..., OBJECTNESS]
    parts = (
        settings.coord_scale * compute_mse_delta(offsets, matched_logits[..., :2]),
        settings.coord_scale * ((target_boxes.size / anchors).log().movedim(0, -1) - matched_logits[..., 2:4]),
        settings.object_scale * compute_mse_delta(iou if settings.rescore else 1, objectness_logits)[..., None],
        settings.class_scale * (one_hot - class_probabilities),
    )
    changes = torch.cat(parts, -1) - candidates.gather_values(delta)
    candidates.add_values_(delta, torch.where(primary_mask[..., None], changes, 0))

    background_loss = F.softplus(logits[..., OBJECTNESS]) * background_mask
    class_loss = -(class_probabilities * one_hot).sum(-1).clamp(1e-7, 1).log()
    objectness_loss = F.softplus(-objectness_logits) - candidates.gather_values(background_loss)
    box_sum, objectness_sum, class_sum = (
        torch.where(primary_mask, term, 0).sum() for term in (1 - iou, objectness_loss, class_loss)
    )
    loss_terms = box_sum, objectness_sum + background_loss.sum(), class_sum
    return delta, *loss_terms, primary_mask.sum(dtype=delta.dtype), torch.linalg.vector_norm(delta).square()


def compute_mse_delta(target: Tensor | float, logits: Tensor) -> Tensor:
    """Return the delta of half the squared error between `target` and the sigmoid of `logits`."""
    probability = logits.sigmoid()
    return (target - probability) * probability * (1 - probability)
