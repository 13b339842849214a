"""Intersection over union. The (x, y) axis comes first, so that per-box values broadcast against it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Boxes(NamedTuple):
    """Boxes of any batch shape. `area` has that shape, and the other fields are (2, *shape)."""

    center: Tensor
    size: Tensor
    top_left: Tensor
    bottom_right: Tensor
    area: Tensor

    @classmethod
    def from_center(cls, center: Tensor, size: Tensor) -> Self:
        """Build boxes from `center` (x, y) and `size` (width, height)."""
        return cls(center, size, center.sub(size, alpha=0.5), center.add(size, alpha=0.5), compute_area(size))


def compute_area(size: Tensor) -> Tensor:
    """Return width times height for `size` (2, ...)."""
    return size[0] * size[1]


def compute_intersection_size(a: Boxes, b: Boxes) -> Tensor:
    """Return the width and height of the intersection of `a` and `b`, negative along an axis that separates them."""
    return torch.minimum(a.bottom_right, b.bottom_right).sub_(torch.maximum(a.top_left, b.top_left))


def compute_enclosing_size(a: Boxes, b: Boxes) -> Tensor:
    """Return the width and height of the smallest box that contains `a` and `b`."""
    return torch.maximum(a.bottom_right, b.bottom_right).sub_(torch.minimum(a.top_left, b.top_left))


def divide_by_union(intersection: Tensor, area_sum: Tensor) -> Tensor:
    """Return the IoU, given the `intersection` area and the `area_sum` of both boxes. Overwrites both arguments."""
    return intersection.div_(area_sum.sub_(intersection))


def compute_iou(a: Boxes, b: Boxes) -> Tensor:
    """Return the IoU of `a` and `b`, which broadcast against each other."""
    return divide_by_union(compute_area(compute_intersection_size(a, b).clamp_min_(0)), a.area + b.area)


def compute_giou(a: Boxes, b: Boxes) -> Tensor:
    """Return the generalized IoU of `a` and `b`, which broadcast against each other."""
    iou = compute_iou(a, b)
    union = (a.area + b.area) / (1 + iou)
    return iou - 1 + union / compute_area(compute_enclosing_size(a, b))


def compute_wh_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU of concentric boxes with sizes `a` and `b`, each (2, ...)."""
    return divide_by_union(compute_area(torch.minimum(a, b)), compute_area(a).addcmul(*b))
