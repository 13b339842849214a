"""The head sections: `[yolo]`, `[Gaussian_yolo]` and `[region]`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from .layers import Layer, Shape, ShapeError
from .sections import declare_key
from .values import (
    make_choice_parser,
    make_list_parser,
    make_range_parser,
    parse_bool,
    parse_class_count,
    parse_float,
    parse_fraction,
    parse_int,
    parse_non_negative_float,
    parse_non_negative_int,
    parse_positive_float,
)


@dataclass(frozen=True, kw_only=True)
class Head(Layer):
    BOX_ENTRIES: ClassVar[int] = 4

    classes: int = declare_key(parse_class_count, 20)
    anchors: tuple[float, ...] = declare_key(make_list_parser(parse_positive_float))  # width, height, width, ...
    num: int = declare_key(make_range_parser(parse_int, 1, 1000), 1)

    # Darknet takes these from the last head only.
    nms_kind: str = declare_key(make_choice_parser("default", "greedynms", "diounms", "cornersnms"), "default")
    beta_nms: float = declare_key(parse_positive_float, 0.6)
    jitter: float = declare_key(make_range_parser(parse_float, 0, 0.49), 0.2)
    resize: float = declare_key(parse_positive_float, 1.0)
    random: float = declare_key(make_range_parser(parse_float, 0, 4), 0.0)

    @property
    def sizes(self) -> list[tuple[float, float]]:
        """(width, height) of the anchors of all heads. A mask may name one past `num`, as cspx-p7-mish.cfg does."""
        return list(zip(self.anchors[::2], self.anchors[1::2], strict=False))[
            : max(self.num, max(self.anchor_mask) + 1)
        ]

    @property
    def anchor_mask(self) -> tuple[int, ...]:
        """Indices of the anchors that this head predicts."""
        return tuple(range(self.num))

    @property
    def nms_power(self) -> float | None:
        """The exponent of the center-distance penalty in NMS, or None for plain IoU."""
        return {"greedynms": 0.6, "diounms": self.beta_nms}.get(self.nms_kind)

    def get_filter_count(self, classes: int) -> int:
        return len(self.anchor_mask) * (self.BOX_ENTRIES + 1 + classes)

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        if len(self.anchors) < 2 * self.num:
            fix = "Add the missing anchors, or lower num and remove them from any mask."
            raise ShapeError("anchors", f"num={self.num} needs {2 * self.num} numbers, not {len(self.anchors)}. {fix}")
        if max(self.anchor_mask) >= (count := len(self.sizes)):
            raise ShapeError("mask", f"the {count} anchors are numbered 0 to {count - 1}.")
        return inputs[0]


@dataclass(frozen=True, kw_only=True)
class Yolo(Head):
    """The head of YOLOv3 and YOLOv4. Its anchors are in input pixels."""

    # No box is ever dropped here, so `max` has nothing to limit. Darknet reads neither of the others.
    IGNORED: ClassVar[frozenset[str]] = frozenset({"max", "uc_normalizer", "beta1"})
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {**Layer.UNSUPPORTED, "embedding_layer": ""}
    UNTRAINABLE: ClassVar[Mapping[str, str]] = {
        **Layer.UNTRAINABLE,
        "truth_thresh": "1",
        "iou_thresh_kind": "iou",
        "map": "",
    }

    mask: tuple[int, ...] | None = declare_key(make_list_parser(parse_non_negative_int), None)
    scale_x_y: float = declare_key(parse_positive_float, 1.0)
    new_coords: bool = declare_key(parse_bool, False)

    ignore_thresh: float = declare_key(parse_fraction, 0.5)
    iou_thresh: float = declare_key(parse_non_negative_float, 1.0)
    iou_loss: str = declare_key(make_choice_parser("mse", "iou", "giou", "diou", "ciou"), "mse")
    iou_normalizer: float = declare_key(parse_non_negative_float, 0.75)
    obj_normalizer: float = declare_key(parse_non_negative_float, 1.0)
    cls_normalizer: float = declare_key(parse_float, 1.0)  # Darknet applies it only with counters_per_class.
    delta_normalizer: float = declare_key(parse_non_negative_float, 1.0)
    max_delta: float | None = declare_key(parse_positive_float, None)
    label_smooth_eps: float = declare_key(parse_fraction, 0.0)
    objectness_smooth: bool = declare_key(parse_bool, False)
    focal_loss: bool = declare_key(parse_bool, False)
    counters_per_class: tuple[int, ...] = declare_key(make_list_parser(parse_int), ())
    show_details: bool = declare_key(parse_bool, True)  # It changes the loss that Darknet prints.

    @property
    def anchor_mask(self) -> tuple[int, ...]:
        return self.mask or super().anchor_mask

    @property
    def has_excess_num(self) -> bool:
        """Whether `num` exceeds the number of anchors, and `mask` uses none of the missing ones."""
        anchor_count, remainder = divmod(len(self.anchors), 2)
        return not remainder and max(self.anchor_mask) < anchor_count < self.num

    @property
    def class_weights(self) -> list[float]:
        """Inverse-frequency weights from `counters_per_class`, clamped to `max_delta`."""
        counts = [max(count, 1) for count in self.counters_per_class]
        max_count = max(counts, default=1)
        return [min(max_count / count, self.max_delta or max_count) for count in counts]


@dataclass(frozen=True, kw_only=True)
class GaussianYolo(Yolo):
    """Predicts a standard deviation for each of the four box coordinates."""

    BOX_ENTRIES: ClassVar[int] = 8
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {**Layer.UNSUPPORTED, "yolo_point": "center", "new_coords": "0"}
    UNTRAINABLE: ClassVar[Mapping[str, str]] = {**Yolo.UNTRAINABLE, "objectness_smooth": "0", "focal_loss": "0"}

    uc_normalizer: float = declare_key(parse_non_negative_float, 1.0)


@dataclass(frozen=True, kw_only=True)
class Region(Head):
    """YOLOv2's head. Its anchors are in cells."""

    IGNORED: ClassVar[frozenset[str]] = frozenset({"max", "absolute", "log", "sqrt"})
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        **Layer.UNSUPPORTED,
        "coords": "4",
        "classfix": "0",
        "tree": "",
        "map": "",
    }
    UNTRAINABLE: ClassVar[Mapping[str, str]] = {**Layer.UNTRAINABLE, "focal_loss": "0"}

    softmax: bool = declare_key(parse_bool, False)
    thresh: float = declare_key(parse_fraction, 0.5)
    bias_match: bool = declare_key(parse_bool, False)
    rescore: bool = declare_key(parse_bool, False)
    object_scale: float = declare_key(parse_non_negative_float, 1.0)
    noobject_scale: float = declare_key(parse_non_negative_float, 1.0)
    class_scale: float = declare_key(parse_non_negative_float, 1.0)
    coord_scale: float = declare_key(parse_non_negative_float, 1.0)


HEADS: Mapping[str, type[Head]] = {"yolo": Yolo, "Gaussian_yolo": GaussianYolo, "region": Region}
