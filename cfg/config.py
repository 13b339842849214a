"""A complete cfg: the layer graph, with every shape inferred and validated."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..utils.errors import InputError, format_suggestion, raise_if_errors
from ..utils.files import MAX_CONFIG_MB, StrPath, read_text
from .heads import HEADS, Head, Yolo
from .layers import LAYERS, Convolutional, Layer, Shape, ShapeError
from .net import Net
from .sections import Section, find_unsupported_keys, split_sections

BUILTIN_CFG_DIRECTORY = Path(__file__).parent
LAYER_TYPES = {**LAYERS, **HEADS}
IMAGE_INDEX = -1  # The source of layer 0.
MAX_SECTIONS = 5_000
MAX_PARAMETERS = 2_000_000_000
MAX_OUTPUT_ELEMENTS = 2**32  # in one layer's output for one image


@dataclass(frozen=True)
class Node:
    layer: Layer
    section: Section
    sources: tuple[int, ...]  # indices of the layers it reads
    inputs: tuple[Shape, ...]
    shape: Shape
    owner: int | None = None  # index of the layer whose parameters this one shares

    @property
    def weight_layout(self) -> tuple[tuple[int, ...], bool] | None:
        """A convolution's weight shape and whether it is normalized; None for other layers."""
        conv = self.layer
        return (conv.get_weight_shape(self.inputs[0]), bool(conv.norm)) if isinstance(conv, Convolutional) else None

    @property
    def parameters(self) -> int:
        """The number of values that the layer stores in a .weights file."""
        if not (layout := self.weight_layout) or self.owner is not None:
            return 0
        weight_shape, normalized = layout
        return math.prod(weight_shape) + weight_shape[0] * (4 if normalized else 1)

    @property
    def operations(self) -> int:
        return math.prod(self.shape[:3]) * self.layer.count_operations(self.inputs)


@dataclass(frozen=True)
class Config:
    net: Net
    net_section: Section
    nodes: tuple[Node, ...]

    @property
    def sections(self) -> list[Section]:
        return [self.net_section, *(node.section for node in self.nodes)]

    @cached_property
    def heads(self) -> dict[int, Head]:
        return {index: node.layer for index, node in enumerate(self.nodes) if isinstance(node.layer, Head)}

    @property
    def last_head(self) -> Head:
        return self.heads[max(self.heads)]

    @property
    def classes(self) -> int:
        return self.last_head.classes

    @cached_property
    def stride(self) -> int:
        return math.ceil(max(node.shape.stride for node in self.nodes))

    @property
    def norms(self) -> dict[int, str]:
        """The normalization method of each normalized layer, by layer index."""
        layers = enumerate(node.layer for node in self.nodes)
        frozen = self.count_frozen_layers(math.inf) - 1
        return {
            index: "frozen" if index < frozen and self.net.has_running_statistics else self.net.norm or layer.norm
            for index, layer in layers
            if isinstance(layer, Convolutional) and layer.norm
        }

    def count_frozen_layers(self, iteration: float) -> int:
        """Return the number of leading layers that receive no gradient at `iteration`."""
        stops = enumerate((node.layer.stopbackward for node in self.nodes), 1)
        return max((count for count, until in stops if until == 1 or iteration < until), default=0)

    def text(self) -> str:
        """Serialize the cfg in the strict syntax that every Darknet reader accepts."""
        return "\n".join(section.format_text() for section in self.sections)

    def check_heads(self) -> None:
        """Raise if `filters` does not match `classes`. Training skips this check, since it resizes the heads."""
        errors = []
        for index, head in self.heads.items():
            conv = self.nodes[index - 1]
            expected = head.get_filter_count(head.classes)
            if conv.shape.channels != expected:
                anchors = len(head.anchor_mask)
                kind = self.nodes[index].section.kind
                message = (
                    f"does not fit the [{kind}] section below it, which has {anchors} anchors and classes="
                    f"{head.classes}. Set filters={expected}, "
                    f"that is {anchors} * ({head.BOX_ENTRIES + 1} + {head.classes})."
                )
                errors.append(conv.section.format_error("filters", message))
            if head.classes != self.classes:
                message = f"the last head has classes={self.classes}. All heads need the same."
                errors.append(self.nodes[index].section.format_error("classes", message))
        raise_if_errors(errors)

    def check_trainable(self) -> None:
        """Raise for the errors that affect training but not inference."""
        errors = [error for section in self.sections for error in find_conflicting_keys(section)]
        for settings, section in zip([self.net, *(n.layer for n in self.nodes)], self.sections, strict=True):
            errors += find_unsupported_keys(
                section, settings.UNTRAINABLE, "training does not support this key. Remove it."
            )
        for index, norm in self.norms.items():
            node = self.nodes[index]
            if {"bn": self.net.mini_batch, "in": 1}.get(norm) == node.shape.height == node.shape.width == 1:
                message = f"the method {norm} gets one value per channel here. Use --norm cmbn."
                errors.append(node.section.format_error("batch_normalize", message))
        raise_if_errors([*errors, *self.net.find_training_errors(self.net_section), *self.find_head_training_errors()])

    def find_head_training_errors(self) -> Iterator[str]:
        if (frozen := self.count_frozen_layers(1)) >= max(self.heads):
            yield self.nodes[frozen - 1].section.format_error("stopbackward", "leaves nothing to train. Move it up.")
        for index, head in self.heads.items():
            section = self.nodes[index].section
            if self.net.adversarial_lr and type(head) is not Yolo:
                yield self.net_section.format_error(
                    "adversarial_lr", f"works with [yolo], not [{section.kind}]. Remove it."
                )
            if isinstance(head, Yolo) and len(head.counters_per_class) not in (0, head.classes):
                yield section.format_error("counters_per_class", f"needs one count for each of {head.classes} classes.")


def find_conflicting_keys(section: Section) -> Iterator[str]:
    """Yield an error for each key that `section` repeats with a different value."""
    first = section.options_by_key
    for option in section.options:
        if option.value != first[option.key].value:
            fix = f", or pass --{option.key}" if option.key in ("batch", "subdivisions") else ""
            yield section.format_error(option.key, f"{option.origin} says {option.value} instead. Keep one line{fix}.")


def load_config(cfg: StrPath) -> Config:
    """Read `cfg`, the path of a cfg file or the name of a built-in one."""
    path = Path(cfg)
    if not path.is_file():
        builtin = {file.name: file for file in sorted(BUILTIN_CFG_DIRECTORY.glob("*.cfg"))}
        if not (match := builtin.get(str(cfg)) or builtin.get(f"{cfg}.cfg")):
            raise InputError(f"{cfg}: no such file. The shipped cfgs are {' and '.join(builtin)}.")
        path = match
    return parse_config(read_text(path, MAX_CONFIG_MB), str(cfg))


def parse_config(text: str, name: str) -> Config:
    """Parse the cfg `text`. Error messages use `name` as its file name."""
    sections = split_sections(text, name)
    if not sections or sections[0].kind != "net":
        raise InputError(f"{sections[0].origin if sections else name}: a cfg starts with [net].")
    if len(sections) > MAX_SECTIONS:
        raise InputError(f"{name}: has {len(sections):,} sections. The limit is {MAX_SECTIONS:,}.")
    return build_config(sections)


def build_config(sections: Sequence[Section]) -> Config:
    """Validate `sections`, of which the first is [net], and infer the layer shapes."""
    errors: list[str] = []
    net = Net.parse_section(sections[0], errors)
    layers = [layer for section in sections[1:] if len(errors) < 100 and (layer := parse_layer(section, errors))]
    raise_if_errors(errors)
    assert net
    nodes = infer_shapes(Shape(net.channels, net.height, net.width, 1), layers, sections[1:], errors)
    if nodes:
        # An invalid input size causes shape errors in later layers, so it is reported alone.
        raise_if_errors(list(find_size_errors(net, sections[0], math.ceil(max(node.shape.stride for node in nodes)))))
    raise_if_errors(errors)
    config = Config(net, sections[0], tuple(nodes))
    raise_if_errors(list(find_network_errors(config)))
    return config


def parse_layer(section: Section, errors: list[str]) -> Layer | None:
    if section.kind in LAYER_TYPES:
        return LAYER_TYPES[section.kind].parse_section(section, errors)
    hint = format_suggestion(section.kind, LAYER_TYPES) or f" The supported ones are {', '.join(LAYER_TYPES)}."
    errors.append(f"{section.origin}: [{section.kind}] is not a supported layer.{hint}")
    return None


def infer_shapes(image: Shape, layers: Sequence[Layer], sections: Sequence[Section], errors: list[str]) -> list[Node]:
    """Return the nodes before the first shape error, which is appended to `errors`."""
    nodes: list[Node] = []
    for index, (layer, section) in enumerate(zip(layers, sections, strict=True)):
        if isinstance(layer, Yolo) and layer.has_excess_num:
            # A saved cfg gets the real anchor count, which OpenCV requires.
            layer = replace(layer, num=(anchor_count := len(layer.anchors) // 2))
            section = section.override_options(num=anchor_count)
        sources = tuple(source if source >= 0 else index + source for source in layer.inputs)
        try:
            if not all(0 <= source < index for source in sources) and (index, sources) != (0, (IMAGE_INDEX,)):
                message = f"this is layer {index}, so it can read 0 to {index - 1}, or -1 to -{index}."
                raise ShapeError("layers" if "layers" in section.options_by_key else "from", message)
            inputs = tuple(image if source == IMAGE_INDEX else nodes[source].shape for source in sources)
            node = Node(layer, section, sources, inputs, layer.compute_output_shape(inputs))
            nodes.append(replace(node, owner=resolve_share_index(node, nodes)))
        except ShapeError as error:
            errors.append(section.format_error(*error.args))
            break
    return nodes


def resolve_share_index(node: Node, previous_nodes: Sequence[Node]) -> int | None:
    """Return the absolute index of the layer whose parameters `node` shares, or None."""
    if not isinstance(node.layer, Convolutional) or (index := node.layer.share_index) is None:
        return None
    if (
        not -len(previous_nodes) <= index < len(previous_nodes)
        or previous_nodes[index].weight_layout != node.weight_layout
    ):
        raise ShapeError("share_index", "must name an earlier convolution with the same weight shape and norm.")
    return index % len(previous_nodes)


def find_size_errors(net: Net, section: Section, stride: int) -> Iterator[str]:
    for name, side in (("width", net.width), ("height", net.height)):
        if side % stride:
            below = side - side % stride
            nearest = " or ".join(str(each) for each in (below, below + stride) if each)
            yield section.format_error(name, f"the network's stride, {stride}, must divide it. Use {nearest}.")


def find_network_errors(config: Config) -> Iterator[str]:
    start = config.net_section.origin
    if not config.heads:
        yield f"{start}: the cfg has no [yolo], [Gaussian_yolo] or [region] section, so it is not a detector."
    for index in config.heads:
        if index == 0 or not isinstance(config.nodes[index - 1].layer, Convolutional):
            yield config.nodes[index].section.format_error("", "must follow a [convolutional] section.")
    if large := next((node for node in config.nodes if math.prod(node.shape[:3]) > MAX_OUTPUT_ELEMENTS), None):
        yield large.section.format_error(
            "", f"outputs {large.shape}. The limit is {MAX_OUTPUT_ELEMENTS:,} values for each image."
        )
    if (count := sum(node.parameters for node in config.nodes)) > MAX_PARAMETERS:
        yield f"{start}: the network has {count:,} parameters. The limit is {MAX_PARAMETERS:,}."
