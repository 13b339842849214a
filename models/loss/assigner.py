"""The assignment of targets to predictions.

A candidate is a target paired with one anchor of the cell that contains its center, so there are (N, M, K).
"""

from functools import reduce

import torch
from torch import Tensor

from ...ops.boxes import Boxes, compute_iou
from .layout import Layout

# Pairs of boxes per chunk of `compute_best_iou`, at 16 bytes each: few launches on a GPU, cache hits on a CPU.
GPU_CHUNK_PAIRS = 2**23
CPU_CHUNK_PAIRS = 2**18


def get_target_boxes(targets: Tensor) -> Boxes:
    """Return the boxes of `targets` (N, M, 5), with shape (N, M, 1)."""
    return Boxes.from_center(*targets[:, :, None, 1:].movedim(-1, 0).contiguous().split(2))


def compute_best_iou(boxes: Boxes, target_boxes: Boxes) -> Tensor:
    """Return the highest IoU of each of the (N, P) `boxes` with any of the (N, M, 1) `target_boxes`."""
    pair_count = CPU_CHUNK_PAIRS if boxes.area.is_cpu else GPU_CHUNK_PAIRS
    chunk_size = max(1, pair_count // boxes.area.numel())
    boxes = Boxes(*(field.unsqueeze(-2) for field in boxes))
    chunks = zip(*(field.split(chunk_size, -2) for field in target_boxes), strict=True)
    return reduce(torch.maximum, (compute_iou(boxes, Boxes(*chunk)).amax(1) for chunk in chunks))


class Candidates:
    """The prediction that each candidate refers to."""

    def __init__(self, layout: Layout, target_boxes: Boxes) -> None:
        image_count = len(target_boxes.area)
        stride = len(layout.obj_normalizer)
        self.prediction_count = image_count * stride
        self.cell = (target_boxes.center * layout.grid_size).clamp_max_(layout.last_cell).clamp_min_(0).long()
        image_start = torch.arange(0, self.prediction_count, stride, device=self.cell.device).view(-1, 1, 1)
        self.index = (self.cell * layout.cell_stride).sum(0).add_(layout.first_index).add_(image_start)

    def gather_values(self, values: Tensor) -> Tensor:
        """Select each candidate's row of `values` (N, P, ...), giving (N, M, K, ...)."""
        return values.flatten(0, 1).index_select(0, self.index.flatten()).view(self.index.shape + values.shape[2:])

    def gather_boxes(self, boxes: Boxes) -> Boxes:
        """Select each candidate's box from the (N, P) `boxes`."""
        return Boxes.from_center(boxes.center.flatten(1)[:, self.index], boxes.size.flatten(1)[:, self.index])

    def add_values_(self, destination: Tensor, values: Tensor) -> Tensor:
        """Add `values` (N, M, K, E) to the candidates' rows of `destination` (N, P, E), and return it."""
        destination.flatten(0, 1).index_add_(0, self.index.flatten(), values.flatten(0, 2))
        return destination


class Assignment:
    """Among the positive candidates of each prediction, the primary one: that of the first target, or the `last`."""

    def __init__(self, candidates: Candidates, positive_mask: Tensor, last: bool = False) -> None:
        count = positive_mask.numel()
        ranks = torch.arange(count, device=positive_mask.device).view_as(positive_mask)
        if last:
            ranks = ranks.flip(1)
        self.negative_mask = ~positive_mask
        lowest_ranks = ranks.new_full((candidates.prediction_count,), count)
        positive_ranks = torch.where(positive_mask, ranks, lowest_ranks[0])
        lowest_ranks.scatter_reduce_(0, candidates.index.flatten(), positive_ranks.flatten(), "amin")
        self.primary_rank = lowest_ranks[candidates.index]  # `count` if the prediction has no positive candidate
        self.primary_mask = self.primary_rank == ranks

    def merge_values(self, values: Tensor) -> Tensor:
        """Sum `values` (N, M, K, E) over each prediction's positive candidates into the row of the first of them.

        All other rows of the result are 0. Requires `last=False`, and overwrites `values`.
        """
        rows = values.masked_fill_(self.negative_mask[..., None], 0).flatten(0, 2)
        sums = rows.new_zeros(len(rows) + 1, rows.shape[1]).index_add_(0, self.primary_rank.flatten(), rows)
        return sums[:-1].view_as(values)
