"""The layer sections: their keys, inputs and output shapes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from .sections import Settings, declare_key
from .values import (
    make_choice_parser,
    make_list_parser,
    make_range_parser,
    parse_bool,
    parse_fraction,
    parse_int,
    parse_non_negative_int,
    parse_positive_int,
)

parse_activation = make_choice_parser(
    "linear", "leaky", "mish", "swish", "relu", "logistic", "relu6", "elu", "selu", "gelu", "tanh"
)


class Shape(NamedTuple):
    channels: int
    height: int
    width: int
    stride: float  # input pixels per cell

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.channels}"


class ShapeError(Exception):
    """A layer is incompatible with its input shapes. The arguments are the responsible cfg key and the message."""


@dataclass(frozen=True, kw_only=True)
class Layer(Settings):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {"dontload": "0", "dontloadscales": "0"}
    UNTRAINABLE: ClassVar[Mapping[str, str]] = {"learning_rate": "1"} | dict.fromkeys(
        ("onlyforward", "dont_update", "burnin_update", "train_only_bn", "clip"), "0"
    )

    # No gradient reaches this layer or any before it: never if this is 1, and otherwise until this iteration.
    stopbackward: int = declare_key(parse_non_negative_int, 0)

    @property
    def inputs(self) -> tuple[int, ...]:
        """The layers that this one reads, as the cfg numbers them: negative is relative."""
        return (-1,)

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return inputs[0]

    def count_operations(self, inputs: Sequence[Shape]) -> int:
        """Return the operations per output element for the input shapes `inputs`, as Darknet counts them."""
        return 0


def compute_window_output_shape(source: Shape, channels: int, size: int, stride: int, padding: int) -> Shape:
    """Return the output shape of a `size` x `size` window over `source`. `padding` is the total for both sides."""
    height, width = ((side + padding - size) // stride + 1 for side in (source.height, source.width))
    if min(height, width) < 1:
        raise ShapeError("size", f"the window is larger than its input, {source}. Increase width and height.")
    return Shape(channels, height, width, source.stride * stride)


@dataclass(frozen=True, kw_only=True)
class Convolutional(Layer):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        **Layer.UNSUPPORTED,
        "stride_x": "",
        "stride_y": "",
        **dict.fromkeys(("antialiasing", "xnor", "binary", "bin_output", "flipped", "coordconv", "reverse"), "0"),
        **dict.fromkeys(("sway", "rotate", "stretch", "stretch_sway", "assisted_excitation", "grad_centr"), "0"),
    }

    filters: int = declare_key(parse_positive_int, 1)
    size: int = declare_key(parse_positive_int, 1)
    stride: int = declare_key(parse_positive_int, 1)
    groups: int = declare_key(parse_positive_int, 1)
    dilation: int = declare_key(parse_positive_int, 1)
    share_index: int | None = declare_key(parse_int, None)  # the layer whose weight and norm this one uses
    pad: bool = declare_key(parse_bool, False)
    padding: int = declare_key(parse_non_negative_int, 0)
    batch_normalize: int = declare_key(make_range_parser(parse_int, 0, 2), 0)
    cbn: bool = declare_key(parse_bool, False)
    activation: str = declare_key(parse_activation, "logistic")

    @property
    def effective_padding(self) -> int:
        """Zeros added on each side, before dilation."""
        return self.size // 2 if self.pad else self.padding

    @property
    def norm(self) -> str | None:
        return "cmbn" if self.cbn else (None, "bn", "cmbn")[self.batch_normalize]

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        (source,) = inputs
        if source.channels % self.groups or self.filters % self.groups:
            raise ShapeError(
                "groups", f"must divide both the {source.channels} input channels and filters={self.filters}."
            )
        if self.dilation > 1 and self.size > 1 and 2 * self.effective_padding != self.size - 1:
            raise ShapeError("dilation", "needs an odd size and pad=1. Otherwise Darknet's output is off center.")
        return compute_window_output_shape(source, self.filters, self.size, self.stride, 2 * self.effective_padding)

    def get_weight_shape(self, source: Shape) -> tuple[int, int, int, int]:
        return self.filters, source.channels // self.groups, self.size, self.size

    def count_operations(self, inputs: Sequence[Shape]) -> int:
        return 2 * math.prod(self.get_weight_shape(inputs[0])[1:])


@dataclass(frozen=True, kw_only=True)
class Maxpool(Layer):
    IGNORED: ClassVar[frozenset[str]] = frozenset({"pad"})
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        **Layer.UNSUPPORTED,
        "antialiasing": "0",
        "maxpool_depth": "0",
        "stride_x": "",
        "stride_y": "",
    }

    stride: int = declare_key(parse_positive_int, 1)
    size: int | None = declare_key(parse_positive_int, None)
    padding: int | None = declare_key(parse_non_negative_int, None)

    @property
    def window(self) -> int:
        return self.size or self.stride

    @property
    def total_padding(self) -> int:
        return self.window - 1 if self.padding is None else self.padding

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return compute_window_output_shape(inputs[0], inputs[0].channels, self.window, self.stride, self.total_padding)

    def count_operations(self, inputs: Sequence[Shape]) -> int:
        return self.window**2


@dataclass(frozen=True, kw_only=True)
class Avgpool(Layer):
    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return inputs[0]._replace(height=1, width=1)


@dataclass(frozen=True, kw_only=True)
class Upsample(Layer):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {**Layer.UNSUPPORTED, "scale": "1"}

    stride: int = declare_key(parse_positive_int, 2)

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        channels, height, width, stride = inputs[0]
        return Shape(channels, height * self.stride, width * self.stride, stride / self.stride)


@dataclass(frozen=True, kw_only=True)
class Dropout(Layer):
    probability: float = declare_key(parse_fraction, 0.2)
    dropblock: bool = declare_key(parse_bool, False)
    dropblock_size_abs: int = declare_key(parse_non_negative_int, 0)  # cells
    dropblock_size_rel: float = declare_key(parse_fraction, 0.0)  # of the map's shorter side


@dataclass(frozen=True, kw_only=True)
class Route(Layer):
    layers: tuple[int, ...] = declare_key(make_list_parser(parse_int))
    groups: int = declare_key(parse_positive_int, 1)
    group_id: int = declare_key(parse_non_negative_int, 0)

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.layers

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        if self.group_id >= self.groups:
            raise ShapeError("group_id", f"must be below groups={self.groups}; the first group is 0.")
        if any(source.channels % self.groups for source in inputs):
            raise ShapeError("groups", f"does not divide the channels of {' and '.join(map(str, inputs))}.")
        check_same_size("layers", inputs)
        return inputs[0]._replace(channels=sum(source.channels for source in inputs) // self.groups)


@dataclass(frozen=True, kw_only=True)
class Shortcut(Layer):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        **Layer.UNSUPPORTED,
        "weights_type": "none",
        "weights_normalization": "none",
    }

    sources: tuple[int, ...] = declare_key(make_list_parser(parse_int), name="from")
    activation: str = declare_key(parse_activation, "linear")

    @property
    def inputs(self) -> tuple[int, ...]:
        return (-1, *self.sources)

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        check_same_size("from", inputs)
        return inputs[0]

    def count_operations(self, inputs: Sequence[Shape]) -> int:
        return len(self.sources)


def check_same_size(key: str, inputs: Sequence[Shape]) -> None:
    if len({(source.height, source.width) for source in inputs}) > 1:
        raise ShapeError(key, f"joins layers of different sizes, {' and '.join(map(str, inputs))}.")


@dataclass(frozen=True, kw_only=True)
class Product(Layer):
    """The elementwise product of the previous layer and layer `source`."""

    source: int = declare_key(parse_int, name="from")
    activation: str = declare_key(parse_activation, "linear")

    @property
    def inputs(self) -> tuple[int, ...]:
        return (-1, self.source)


@dataclass(frozen=True, kw_only=True)
class ScaleChannels(Product):
    scale_wh: bool = declare_key(parse_bool, False)

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        scales, source = inputs
        expected = source._replace(channels=1) if self.scale_wh else source._replace(height=1, width=1)
        if scales[:3] != expected[:3]:
            raise ShapeError("from", f"the previous layer must output {expected}, not {scales}.")
        return source


@dataclass(frozen=True, kw_only=True)
class Sam(Product):
    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        if inputs[0][:3] != inputs[1][:3]:
            raise ShapeError("from", f"multiplies layers of different shapes, {inputs[0]} and {inputs[1]}.")
        return inputs[1]


@dataclass(frozen=True, kw_only=True)
class Reorg3d(Layer):
    """Space-to-depth: each block of `stride` x `stride` cells becomes one cell."""

    UNSUPPORTED: ClassVar[Mapping[str, str]] = {**Layer.UNSUPPORTED, "reverse": "0"}

    stride: int = declare_key(parse_positive_int, 1)

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return compute_window_output_shape(inputs[0], inputs[0].channels * self.stride**2, self.stride, self.stride, 0)


@dataclass(frozen=True, kw_only=True)
class Reorg(Reorg3d):
    """YOLOv2's: the same shape, with the values in another order."""

    def compute_output_shape(self, inputs: Sequence[Shape]) -> Shape:
        if inputs[0].channels % self.stride**2:
            raise ShapeError("stride", f"its square must divide the {inputs[0].channels} input channels.")
        return super().compute_output_shape(inputs)


LAYERS: Mapping[str, type[Layer]] = {
    "convolutional": Convolutional,
    "maxpool": Maxpool,
    "avgpool": Avgpool,
    "upsample": Upsample,
    "dropout": Dropout,
    "route": Route,
    "shortcut": Shortcut,
    "scale_channels": ScaleChannels,
    "sam": Sam,
    "reorg": Reorg,
    "reorg3d": Reorg3d,
}
