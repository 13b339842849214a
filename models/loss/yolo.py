"""The loss of `[yolo]` and `[Gaussian_yolo]`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.boxes import Boxes, compute_giou, compute_iou, compute_wh_iou
from ..heads import OBJECTNESS, GaussianHead, YoloHead
from .assigner import Assignment, Candidates, compute_best_iou, get_target_boxes
from .box_delta import compute_gaussian_delta, compute_iou_delta
from .layout import Layout

CLASS_CONFIDENCE_THRESHOLD = 0.25


def compute_yolo_loss(head: YoloHead, layout: Layout, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """Return the fields of `LossOutput` for `logits` (N, P, entries), given `targets` (N, M, 5).

    `head` is any head of the group that `layout` describes.
    """
    settings = head.settings
    is_gaussian = isinstance(head, GaussianHead)
    entries = logits[..., : OBJECTNESS + 1].movedim(-1, 0).contiguous()
    boxes = layout.decode_boxes(head, entries[:4])
    target_boxes = get_target_boxes(targets)
    best_iou = compute_best_iou(boxes, target_boxes)

    candidates = Candidates(layout, target_boxes)
    positive_mask = match_anchors(layout, target_boxes, settings.iou_thresh)
    assignment = Assignment(candidates, positive_mask)
    matched_logits = candidates.gather_values(logits)
    matched_boxes = candidates.gather_boxes(boxes)
    primary = assignment.primary_mask[..., None].float()
    weight = head.class_weights[targets[..., :1].long()] if settings.counters_per_class else None

    # Targets that share a prediction add their box deltas, and make its class target multi-hot.
    box_delta = compute_box_delta(head, layout, matched_logits, matched_boxes, target_boxes, weight).movedim(0, -1)
    one_hot = (targets[..., :1, None] == layout.class_ids).expand(*positive_mask.shape, -1)
    merged = assignment.merge_values(torch.cat((one_hot, box_delta), -1))
    class_counts, box_delta = merged.tensor_split([settings.classes], -1)
    class_targets = class_counts.clamp_max(1)
    if smoothing := settings.label_smooth_eps:
        class_targets.mul_(1 - smoothing).add_(smoothing / 2)
    class_logits = matched_logits[..., head.classes].contiguous()
    class_probabilities = head.to_probability(class_logits)
    class_delta = class_targets - class_probabilities
    if settings.focal_loss or weight is not None:
        class_delta = reweight_class_delta(head, class_delta, class_probabilities, one_hot, class_counts)
    class_delta.mul_(primary)
    if settings.iou_thresh < 1 or is_gaussian:
        box_delta.div_((class_delta > 0).sum(-1, keepdim=True).clamp_min_(1))

    # The objectness entry first receives each positive prediction's weight, which is that of its last target.
    objectness_weight = primary
    if weight is not None:
        objectness_weight = (weight * Assignment(candidates, positive_mask, last=True).primary_mask)[..., None]
    rows = torch.cat((box_delta[..., :4], objectness_weight, class_delta, box_delta[..., 4:]), -1)
    delta = candidates.add_values_(logits.new_zeros(logits.shape), rows)
    confident_mask = head.to_probability(logits[..., head.classes].amax(-1)) > CLASS_CONFIDENCE_THRESHOLD
    objectness_delta, objectness_loss = compute_objectness_terms(
        head, entries[OBJECTNESS], delta[..., OBJECTNESS], best_iou, confident_mask
    )
    objectness_delta = torch.mul(objectness_delta, layout.obj_normalizer, out=delta[..., OBJECTNESS])

    iou_loss = (1 - compute_iou(matched_boxes, target_boxes).nan_to_num_(0)).mul_(positive_mask)
    class_loss = compute_cross_entropy(head, class_logits, class_targets).sum(-1)
    loss_terms = iou_loss.sum(), objectness_loss.sum(), class_loss.mul_(primary[..., 0]).sum()

    if settings.iou_loss == "mse" or is_gaussian or not settings.show_details:
        darknet_loss = torch.linalg.vector_norm(delta).square()
    else:
        if settings.iou_loss == "giou":
            iou_loss = (1 - compute_giou(matched_boxes, target_boxes).nan_to_num_(0)).mul_(positive_mask)
        # Darknet averages the IoU loss over each head's positive candidates.
        head_counts = layout.same_head.mv(positive_mask.sum((0, 1), dtype=torch.float32)).clamp_min_(1)
        terms = class_delta.square().sum(-1).mul_(layout.anchor_obj_normalizer)
        terms.addcdiv_(iou_loss, head_counts, value=settings.iou_normalizer)
        darknet_loss = terms.sum() + objectness_delta.square().mul_(layout.obj_normalizer).sum()
    if settings.delta_normalizer != 1:
        delta *= settings.delta_normalizer
    return delta, *loss_terms, primary.sum(), darknet_loss


def match_anchors(layout: Layout, target_boxes: Boxes, iou_thresh: float) -> Tensor:
    """Return the (N, M, K) mask of each target's best-shaped anchor, and of all with a shape IoU above `iou_thresh`."""
    shape_iou = compute_wh_iou(target_boxes.size, layout.all_anchors)
    best_mask = shape_iou.argmax(-1, keepdim=True) == layout.anchor_mask
    return (best_mask | (shape_iou[..., layout.anchor_mask] > iou_thresh)) & (target_boxes.size[0] > 0)


def compute_objectness_terms(
    head: YoloHead, logits: Tensor, weight: Tensor, best_iou: Tensor, confident_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the delta before `obj_normalizer`, and the cross-entropy, of the objectness `logits` (N, P).

    `weight` is 0 for unassigned predictions. Those are background, or ignored if they are in `confident_mask` and
    their `best_iou` exceeds `ignore_thresh`.
    """
    probability = head.to_probability(logits)
    positive_mask = weight > 0
    ignored_mask = (best_iou > head.settings.ignore_thresh) & confident_mask
    loss = compute_cross_entropy(head, logits, positive_mask).masked_fill_(ignored_mask & ~positive_mask, 0)
    if head.settings.objectness_smooth:  # Darknet keeps this delta for positives too, unless it is exactly 0.
        delta = torch.where(ignored_mask, best_iou, 0) - probability
        positive_mask &= delta == 0
    else:
        delta = probability.neg().masked_fill_(ignored_mask, 0)
    return torch.where(positive_mask, weight.addcmul(weight, probability, value=-1), delta), loss


def compute_cross_entropy(head: YoloHead, logits: Tensor, targets: Tensor) -> Tensor:
    """Return the binary cross-entropy of `logits` with `targets`, in fewer kernels than torch's function launches."""
    if head.settings.new_coords:
        logits = logits.logit(1e-7)
    return F.softplus(logits).addcmul_(logits, targets, value=-1)


def compute_box_delta(
    head: YoloHead, layout: Layout, logits: Tensor, boxes: Boxes, target_boxes: Boxes, weight: Tensor | None
) -> Tensor:
    """Return the deltas of x, y, width and height, then of their deviations if `head` has them, as (4 or 8, N, M, K).

    `logits` and `boxes` are the candidates', and `weight` is each target's class weight.
    """
    settings = head.settings
    size_logits = logits[..., 2:4].movedim(-1, 0)
    scale = settings.iou_normalizer if weight is None else settings.iou_normalizer * weight
    if settings.iou_loss == "mse" or isinstance(head, GaussianHead):
        ratio = (target_boxes.size / boxes.size).clamp_(1e-30, 1e30)
        size_errors = size_logits * (ratio.sqrt() - 1) if settings.new_coords else ratio.log()
        errors = torch.cat(((target_boxes.center - boxes.center) * layout.grid_size, size_errors))
        area_weight = 2 - target_boxes.area
        if not isinstance(head, GaussianHead):
            return scale * area_weight * errors
        deviations = head.decode_deviations(logits).movedim(-1, 0)
        delta, deviation_delta = compute_gaussian_delta(errors, deviations, area_weight)
    if settings.iou_loss != "mse":
        delta = compute_iou_delta(settings.iou_loss, boxes, target_boxes)
        if not settings.new_coords:
            delta[2:].mul_(size_logits.exp())
    delta.mul_(scale)
    if isinstance(head, GaussianHead):
        delta = torch.cat((delta, head.settings.uc_normalizer * deviation_delta))
    delta.nan_to_num_(0, 0, 0)
    return delta.clamp_(-settings.max_delta, settings.max_delta) if settings.max_delta else delta


def reweight_class_delta(
    head: YoloHead, delta: Tensor, probabilities: Tensor, one_hot: Tensor, class_counts: Tensor
) -> Tensor:
    """Apply `focal_loss` and `counters_per_class` to the class `delta`.

    Darknet treats a prediction's first target, `one_hot`, differently from the later ones in `class_counts`.
    """
    settings = head.settings
    later_delta = head.class_weights * delta if settings.counters_per_class else delta
    if settings.focal_loss:
        p = (probabilities * one_hot).sum(-1, keepdim=True) + 1e-15
        first_delta = 0.5 * (1 - p) * (1 - p - 2 * p * p.log()) * (one_hot.float() - probabilities)
    else:
        first_delta = torch.where(one_hot, settings.cls_normalizer * later_delta, delta)
    return torch.where(class_counts > one_hot, later_delta, first_delta)
