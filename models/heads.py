"""The detection heads, which reshape and decode the logits for the loss, detection and export."""

import math

import torch
from torch import Tensor, nn

from ..cfg import heads as cfg

OBJECTNESS = 4  # Index among a prediction's entries. The box precedes it, and the classes follow.
OBJECTNESS_PRIOR = 0.003
MSE_OBJECTNESS_PRIOR = 0.05  # For a squared error through a sigmoid, whose gradient vanishes with the probability.


class Head(nn.Module):
    """Base class. A prediction is the output for one anchor of one grid cell."""

    settings: cfg.Head
    all_anchors: Tensor  # (num, 2) width and height
    anchor_mask: Tensor  # (A,) this head's indices into all_anchors
    anchors: Tensor  # (A, 2)

    def __init__(self, settings: cfg.Head) -> None:
        super().__init__()
        self.settings = settings
        self.classes = slice(5, 5 + settings.classes)
        self.register_buffer("all_anchors", torch.tensor(settings.sizes).float(), persistent=False)
        self.register_buffer("anchor_mask", torch.tensor(settings.anchor_mask), persistent=False)
        self.register_buffer("anchors", self.all_anchors[self.anchor_mask], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return the feature map `x` as float32 logits, (N, rows, columns, A, entries)."""
        return x.permute(0, 2, 3, 1).reshape(x.shape[0], *x.shape[2:], len(self.anchors), -1).float()

    def decode_boxes(self, logits: Tensor, height: int, width: int) -> Tensor:
        """Decode `logits` to (N, rows, columns, A, 4) centers and sizes, as fractions of `height` and `width`."""
        sizes = self.decode_size_factors(logits[..., 2:4].contiguous()) * self.anchors
        extent = self.get_anchor_extent(logits.shape[1], logits.shape[2], height, width)
        return add_grid_offsets(self.decode_offsets(logits), sizes, *extent)

    def decode_priors(self, rows: int, columns: int, height: int, width: int) -> Tensor:
        """Return each anchor at the center of each of `rows` by `columns` cells, in the format of `decode_boxes`."""
        sizes = self.anchors.expand(1, rows, columns, -1, -1)
        extent = self.get_anchor_extent(rows, columns, height, width)
        return add_grid_offsets(torch.full_like(sizes, 0.5), sizes, *extent)

    def get_anchor_extent(self, rows: int, columns: int, height: int, width: int) -> tuple[int, int]:
        """Return the input's size in the anchors' unit: `height` and `width`, or `rows` and `columns`."""
        return height, width

    def decode_offsets(self, logits: Tensor) -> Tensor:
        """Return the centers that `logits` encode, in cells from the top left corner of each prediction's cell."""
        return logits[..., :2].sigmoid()

    def decode_size_factors(self, size_logits: Tensor) -> Tensor:
        """Return the ratios of box size to anchor size that `size_logits` encode."""
        return size_logits.exp()

    def to_probability(self, logits: Tensor) -> Tensor:
        """Apply the head's activation to `logits`."""
        return logits.sigmoid()

    def compute_class_scores(self, logits: Tensor) -> Tensor:
        """Return the class scores of `logits`. A detection's confidence is its class score times its objectness."""
        return self.to_probability(logits[..., self.classes])

    @property
    def objectness_prior(self) -> float:
        return OBJECTNESS_PRIOR

    def get_initial_bias(self) -> Tensor:
        """Return the preceding convolution's bias. At Darknet's objectness of 0.5, background dominates early steps."""
        box_bias = [0] * self.settings.BOX_ENTRIES
        class_bias = [-math.log(self.settings.classes)] * self.settings.classes
        return torch.tensor([*box_bias, math.log(self.objectness_prior), *class_bias] * len(self.anchors))


def add_grid_offsets(offsets: Tensor, sizes: Tensor, height: float, width: float) -> Tensor:
    """Return normalized boxes from `offsets` within cells, and `sizes` in the unit of `height` and `width`."""
    rows, columns = offsets.shape[1:3]
    x = (torch.arange(columns, dtype=offsets.dtype, device=offsets.device).view(-1, 1) + offsets[..., 0]) / columns
    y = (torch.arange(rows, dtype=offsets.dtype, device=offsets.device).view(-1, 1, 1) + offsets[..., 1]) / rows
    return torch.stack((x, y, sizes[..., 0] / width, sizes[..., 1] / height), -1)


class YoloHead(Head):
    """With `new_coords`, the preceding convolution has applied the sigmoid, so the "logits" are probabilities."""

    settings: cfg.Yolo
    class_weights: Tensor  # (classes,), or empty if all are 1

    def __init__(self, settings: cfg.Yolo) -> None:
        super().__init__(settings)
        self.register_buffer("class_weights", torch.tensor(settings.class_weights), persistent=False)

    def to_probability(self, logits: Tensor) -> Tensor:
        return logits if self.settings.new_coords else logits.sigmoid()

    def decode_offsets(self, logits: Tensor) -> Tensor:
        scale = self.settings.scale_x_y
        return (scale * self.to_probability(logits[..., :2].contiguous())).sub_((scale - 1) / 2)

    def decode_size_factors(self, size_logits: Tensor) -> Tensor:
        return 4 * size_logits.square() if self.settings.new_coords else size_logits.exp()

    @property
    def objectness_prior(self) -> float:
        return MSE_OBJECTNESS_PRIOR if self.settings.new_coords else OBJECTNESS_PRIOR


class GaussianHead(YoloHead):
    settings: cfg.GaussianYolo

    def forward(self, x: Tensor) -> Tensor:
        """Move the four deviations after the classes. In `x`, each follows its coordinate."""
        logits = super().forward(x)
        return torch.cat((logits[..., 0:8:2], logits[..., 8:], logits[..., 1:8:2]), -1)

    def decode_deviations(self, logits: Tensor) -> Tensor:
        """Return the standard deviations of x, y, width and height that `logits` encode."""
        return logits[..., -4:].sigmoid()

    def compute_class_scores(self, logits: Tensor) -> Tensor:
        return super().compute_class_scores(logits) * (1 - self.decode_deviations(logits).mean(-1, keepdim=True))


class RegionHead(Head):
    settings: cfg.Region

    def get_anchor_extent(self, rows: int, columns: int, height: int, width: int) -> tuple[int, int]:
        return rows, columns

    def compute_class_scores(self, logits: Tensor) -> Tensor:
        return logits[..., self.classes].softmax(-1) if self.settings.softmax else logits[..., self.classes]

    @property
    def objectness_prior(self) -> float:
        return MSE_OBJECTNESS_PRIOR
