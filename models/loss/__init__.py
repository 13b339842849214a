"""Darknet's detection losses. A delta is a negative gradient with respect to a head's logits.

Shapes depend only on the inputs' shapes, and nothing is copied to or from the host after the first call at an
input size, so the loss can be captured in a CUDA graph. Each operator is a kernel launch there, so heads with equal
settings are computed together.

Dimensions: N images, P predictions per image, M targets per image, K anchors per group of heads, C classes.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..heads import Head, RegionHead, YoloHead
from .layout import get_layout, get_shared_settings
from .region import compute_region_loss
from .yolo import compute_yolo_loss


class LossOutput(NamedTuple):
    delta: Tensor
    # These three are for reporting.
    box_loss: Tensor  # The summed 1 - IoU.
    objectness_loss: Tensor  # The summed cross-entropy, as is the next.
    class_loss: Tensor
    positive_count: Tensor  # Predictions that are assigned a target.
    darknet_loss: Tensor  # The value that Darknet prints as the loss.

    @property
    def loss(self) -> Tensor:
        return self.box_loss + self.objectness_loss + self.class_loss


@torch.no_grad()
def compute_loss(
    heads: Sequence[Head], outputs: Sequence[Tensor], targets: Tensor, height: int, width: int, images_seen: int = 0
) -> tuple[list[Tensor], Tensor]:
    """Return each head's delta, and the other fields of `LossOutput`, summed over the heads, as a (5,) tensor.

    `outputs` holds the logits of `heads` for images of `height` by `width`. `targets` is (N, M, 5): class, x, y,
    width and height, padded with rows of zeros. `images_seen` is the number of images trained on so far.
    """
    deltas: list[Tensor] = []
    totals = []
    for _, group in groupby(zip(heads, outputs, strict=True), lambda pair: get_shared_settings(pair[0])):
        group_heads, group_outputs = zip(*group, strict=True)
        head = group_heads[0]
        layout = get_layout(group_heads, group_outputs, height, width)
        logits = torch.cat([output.flatten(1, 3) for output in group_outputs], 1)
        if isinstance(head, RegionHead):
            delta, *sums = compute_region_loss(head, layout, logits, targets, images_seen)
        else:
            assert isinstance(head, YoloHead)
            delta, *sums = compute_yolo_loss(head, layout, logits, targets)
        parts = delta.split([output.shape[1:4].numel() for output in group_outputs], 1)
        deltas += map(Tensor.view_as, parts, group_outputs)
        totals.append(torch.stack(sums))
    return deltas, reduce(torch.add, totals)


def compute_head_loss(
    head: Head, logits: Tensor, targets: Tensor, height: int, width: int, images_seen: int = 0
) -> LossOutput:
    """Return `compute_loss` for a single `head` and its `logits`."""
    (delta,), totals = compute_loss([head], [logits], targets, height, width, images_seen)
    return LossOutput(delta, *totals)
