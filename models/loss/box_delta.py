"""Darknet's box deltas. Coordinates are on the first axis.

The IoU deltas are not the gradient of any loss: Darknet omits most of the chain rule, doubles the size terms and
gives one distance term the wrong sign. A cfg's `iou_normalizer` is tuned to exactly that.
"""

import math

import torch
from torch import Tensor

from ...ops.boxes import Boxes, compute_area, compute_enclosing_size, compute_intersection_size


def compute_gaussian_delta(errors: Tensor, deviations: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `weight` / 2 times the log-likelihood of `errors`, for the means and the `deviations`."""
    ratio = errors / deviations
    density = (-ratio.square() / 2).exp() / (math.sqrt(2 * math.pi) * (deviations + 0.3))
    scale = weight / 2 * density / (density + 1e-9)
    return scale * ratio / deviations, scale * (ratio.square() / deviations - 1 / (deviations + 0.3))


def compute_iou_delta(kind: str, box: Boxes, target: Boxes) -> Tensor:
    """Return the (4, ...) delta of `box` toward `target`, for an `iou_loss` `kind` of iou, giou, diou or ciou.

    Each `d_` variable is (2, 2, ...): the derivatives by the center, and twice those by the size.
    """
    inner = compute_intersection_size(box, target)  # Darknet does not clamp it at 0.
    intersection = compute_area(inner)
    union = (box.area + target.area).sub_(intersection)
    iou = intersection / union
    swapped_size = box.size.flip(0)

    # An edge that coincides with the target's counts as neither inside nor outside.
    d_inner = differentiate_extent(box.top_left > target.top_left, box.bottom_right < target.bottom_right)
    d_intersection = d_inner.mul_(inner.flip(0))
    d_union = -d_intersection
    d_union[1].add_(swapped_size, alpha=2)
    delta = d_intersection.addcmul_(iou, d_union, value=-1).div_(union)
    delta.masked_fill_((union if kind == "iou" else inner.amin(0)) <= 0, 0)
    if kind == "iou":
        return delta.flatten(0, 1)

    outer = compute_enclosing_size(box, target)
    d_outer = differentiate_extent(box.top_left < target.top_left, box.bottom_right > target.bottom_right)
    if kind == "giou":
        enclosing_area = compute_area(outer)
        delta += (d_union - union / enclosing_area * d_outer * outer.flip(0)) / enclosing_area
    else:
        squared_diagonal = outer.square().sum(0)
        offset = (target.center - box.center).div_(squared_diagonal)
        distance_gradient = d_outer.mul_(outer).mul_(offset.square().sum(0))
        delta[0].add_(offset.sub_(distance_gradient[0]), alpha=2)
        delta[1].add_(distance_gradient[1])
    if kind == "ciou":
        aspect_difference = torch.atan2(*target.size) - torch.atan2(*box.size)
        penalty = aspect_difference.square().mul_(4 / math.pi**2)
        aspect_gradient = aspect_difference.mul_(penalty).div_(penalty.sub(iou).add_(1 + 1e-6))
        delta[1, 0].addcmul_(aspect_gradient, box.size[1], value=8 / math.pi**2)
        delta[1, 1].addcmul_(aspect_gradient, box.size[0], value=-8 / math.pi**2)
    return delta.flatten(0, 1)


def differentiate_extent(low_mask: Tensor, high_mask: Tensor) -> Tensor:
    """Return the derivatives of a length that the box's edges bound where `low_mask` and `high_mask` are set."""
    low, high = torch.stack((low_mask, high_mask)).float()
    return torch.stack((high - low, high + low))
