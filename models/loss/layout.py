"""The constants that let several heads be treated as one flat list of predictions."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...ops.boxes import Boxes
from ..heads import Head, RegionHead

# These cfg keys may differ within a group: `Layout` holds their values, or the loss does not read them.
PER_HEAD_KEYS = {"mask", "scale_x_y", "obj_normalizer", "jitter", "resize", "random", "nms_kind", "beta_nms"}


class Layout(NamedTuple):
    """Constants of a group of heads at one input size. Lengths are fractions of the input."""

    center_origin: Tensor  # (2, 1, P) the center that a probability of 0 decodes to
    center_range: Tensor  # (2, 1, P) the center's displacement at a probability of 1
    prior_size: Tensor  # (2, 1, P) the size of each prediction's anchor
    obj_normalizer: Tensor  # (P,)
    grid_size: Tensor  # (2, 1, 1, K) columns and rows of each anchor's head
    last_cell: Tensor  # (2, 1, 1, K) grid_size - 1
    cell_stride: Tensor  # (2, 1, 1, K) the prediction index's increment per column and per row
    first_index: Tensor  # (K,) each anchor's prediction index in the top left cell
    anchor_mask: Tensor  # (K,) indices into all_anchors
    anchor_obj_normalizer: Tensor  # (K,)
    same_head: Tensor  # (K, K) 1 where two anchors belong to one head, else 0
    all_anchors: Tensor  # (2, 1, 1, num)
    class_ids: Tensor  # (C,)

    def decode_boxes(self, head: Head, logits: Tensor) -> Boxes:
        """Return the (N, P) boxes that `Head.decode_boxes` gives, for box `logits` (4, N, P)."""
        center = self.center_origin.addcmul(head.to_probability(logits[:2]), self.center_range)
        return Boxes.from_center(center, head.decode_size_factors(logits[2:]).mul_(self.prior_size))


# Captured CUDA graphs hold the addresses of these tensors, so a layout is kept for as long as its first head.
LAYOUT_CACHE: WeakKeyDictionary[Head, dict[Hashable, Layout]] = WeakKeyDictionary()


def get_shared_settings(head: Head) -> object:
    """Return a value that is equal for heads whose losses can be computed together with that of `head`."""
    if isinstance(head, RegionHead):
        return head  # Each [region] head selects its own best anchor.
    settings = {key: value for key, value in vars(head.settings).items() if key not in PER_HEAD_KEYS}
    return type(head), len(head.all_anchors), settings


def get_layout(heads: Sequence[Head], outputs: Sequence[Tensor], height: int, width: int) -> Layout:
    """Return the cached layout of `heads`, whose logits for images of `height` by `width` are `outputs`."""
    layouts = LAYOUT_CACHE.setdefault(heads[0], {})
    key = (height, width, outputs[0].device, *(head.settings for head in heads), *(z.shape[1:] for z in outputs))
    if key not in layouts:
        with torch.inference_mode(False):
            layouts[key] = build_layout(heads, outputs, height, width)
    return layouts[key]


def build_layout(heads: Sequence[Head], outputs: Sequence[Tensor], height: int, width: int) -> Layout:
    """Compute what `get_layout` caches."""
    device = outputs[0].device
    prediction_tables, anchor_rows = [], []
    start = 0
    for head_index, (head, output) in enumerate(zip(heads, outputs, strict=True)):
        rows, columns, anchor_count = output.shape[1:4]
        priors = head.decode_priors(rows, columns, height, width).flatten(0, 3)
        scale = getattr(head.settings, "scale_x_y", 1)
        constants = priors.new_tensor([scale / columns, scale / rows, getattr(head.settings, "obj_normalizer", 1)])
        prediction_tables.append(torch.cat((priors, constants.expand(len(priors), -1)), 1))
        strides = (anchor_count, anchor_count * columns)
        anchor_rows += [(columns, rows, *strides, start + anchor, head_index) for anchor in range(anchor_count)]
        start += len(priors)

    center, size, center_range, obj_normalizer = torch.cat(prediction_tables).T.contiguous()[:, None].split(2)
    anchor_table = torch.tensor(anchor_rows, device=device).T.contiguous()
    grid_size, cell_stride = anchor_table[:4, None, None].split(2)
    first_index, head_indices = anchor_table[4:]
    return Layout(
        center_origin=center - center_range / 2,
        center_range=center_range,
        prior_size=size,
        obj_normalizer=obj_normalizer.flatten(),
        grid_size=grid_size.float(),
        last_cell=grid_size.float() - 1,
        cell_stride=cell_stride,
        first_index=first_index,
        anchor_mask=torch.cat([head.anchor_mask for head in heads]),
        anchor_obj_normalizer=obj_normalizer.flatten()[first_index],
        same_head=(head_indices[:, None] == head_indices).float(),
        all_anchors=(heads[0].all_anchors / size.new_tensor([width, height])).T.contiguous()[:, None, None],
        class_ids=torch.arange(heads[0].settings.classes, device=device, dtype=torch.float32),
    )
