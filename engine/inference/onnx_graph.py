"""A model as an ONNX graph, traced from the network and from the box decoding that detection uses."""

import io
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...cfg import Config, parse_config
from ...cfg.heads import Region
from ...models.io.checkpoint import Model
from ...models.network import Network
from ...utils.errors import InputError
from ...utils.extras import import_extra
from ...utils.files import check_not_html_or_lfs_pointer, read_bytes
from .postprocess import decode_predictions
from .preprocess import PADDING_VALUE

FORMAT = "1"
INPUT = "images"
DECODED_OUTPUTS = ("boxes", "scores")
NMS_OUTPUTS = ("found_images", "found_boxes", "found_scores", "found_classes")
FLOAT_ACTIVATION_OPS = ("Mish", "Mul", "Sigmoid", "Softplus")  # of Mish and Swish
MAX_BOXES_PER_CLASS = 2**31 - 1  # The NMS operator requires a limit.
MAX_FILE_MB = 2048  # protobuf's limit


class DecodingNetwork(nn.Module):
    """Maps float32 images to the outputs of `decode_predictions`, followed by the input of each head."""

    def __init__(self, network: Network, precision: torch.dtype) -> None:
        super().__init__()
        self.network = network.fuse_conv_bn(precision)
        self.precision = precision

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = [x.float() for x in self.network.forward_features(images.to(self.precision))]
        logits = [head(x) for head, x in zip(self.network.heads, features, strict=True)]
        return *decode_predictions(self.network.heads, logits, images.shape[2], images.shape[3]), *features


def get_head_names(config: Config) -> list[str]:
    """Return the name of the input tensor of each head in `config`."""
    return [f"head_{index}" for index in range(len(config.heads))]


def trace_model(
    model: Model, config: Config, batch: int = 1, dynamic: Sequence[str] = (), half: bool = False, opset: int = 17
) -> Any:
    """Trace `model` at the input size of `config`, with all outputs of `DecodingNetwork`.

    `batch`, `dynamic`, `half` and `opset` are those of `export_onnx`.
    """
    onnx = import_extra("onnx", "onnx")
    head_names = get_head_names(config)
    axis_names = {INPUT: {0: "batch", 2: "height", 3: "width"}}
    axis_names |= {name: {0: "batch", 1: "slots"} for name in DECODED_OUTPUTS}
    axis_names |= {name: {0: "batch", 2: f"{name}_rows", 3: f"{name}_columns"} for name in head_names}
    dynamic_axes = {
        tensor_name: {axis: name for axis, name in axes.items() if ("size" if axis else "batch") in dynamic}
        for tensor_name, axes in axis_names.items()
    }
    module = DecodingNetwork(model.network, torch.float16 if half else torch.float32).cpu().eval()
    images = torch.zeros(batch, config.net.channels, config.net.height, config.net.width)
    buffer = io.BytesIO()
    examples: list[Tensor] = []
    module.register_forward_hook(lambda _, inputs, outputs: examples.extend(x.detach() for x in outputs))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        # The tracing exporter takes seconds where dynamo takes minutes, and only it writes opsets below 18.
        names = {"input_names": [INPUT], "output_names": [*DECODED_OUTPUTS, *head_names], "dynamic_axes": dynamic_axes}
        torch.onnx.export(module, (images,), buffer, dynamo=False, opset_version=opset, **names)  # type: ignore[arg-type]
    graph = onnx.load_from_string(buffer.getvalue())
    # The exporter marks every axis after a dynamic one as unknown.
    for output, example in zip(graph.graph.output, examples, strict=True):
        for axis, length in enumerate(output.type.tensor_type.shape.dim):
            if axis not in dynamic_axes[output.name]:
                length.dim_value = example.shape[axis]
    onnx.helper.set_model_props(graph, build_metadata(model, config))
    return graph


def build_metadata(model: Model, config: Config) -> dict[str, str]:
    """Return the metadata of the graph of `model` at the input size of `config`."""
    net = config.net
    heads = [
        {
            "output": name,
            "kind": config.nodes[index].section.kind,
            "stride": (stride := config.nodes[index].shape.stride),
            "anchors": [
                [side * (stride if isinstance(head, Region) else 1) for side in head.sizes[n]] for n in head.anchor_mask
            ],
            **{key: getattr(head, key) for key in ("scale_x_y", "new_coords", "softmax") if hasattr(head, key)},
        }
        for name, (index, head) in zip(get_head_names(config), config.heads.items(), strict=True)
    ]
    preprocessing = {
        "width": net.width,
        "height": net.height,
        "multiple_of": config.stride,
        "channels": "RGB" if net.channels == 3 else "grey",
        "scale": 1 / 255,
        "resize": "bilinear, with the corner pixels aligned",
        "letter_box": net.letter_box,
        "fill": PADDING_VALUE,
        **({"tile_size": net.tile_size, "tile_overlap": net.tile_overlap} if net.tile_size else {}),
    }
    values = {
        "names": model.names,
        "heads": heads,
        "preprocessing": preprocessing,
        **model.metadata,
    }
    return {
        "cmbn_format": FORMAT,
        "cfg": config.text(),
        **{k: json.dumps(v, ensure_ascii=False) for k, v in values.items()},
    }


def read_onnx(path: Path) -> tuple[Any, Config, tuple[str, ...]]:
    """Return the graph, the config and the class names of the export at `path`."""
    content = read_bytes(path, MAX_FILE_MB)
    check_not_html_or_lfs_pointer(path, content[:100])
    try:
        graph = import_extra("onnx", "onnx").load_from_string(content)
    except Exception as error:  # protobuf's DecodeError
        raise InputError(f"{path}: not an ONNX file, or truncated. Export it again.") from error
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    if "cmbn_format" not in metadata:
        raise InputError(f"{path}: not written by cmbn, so its outputs are unknown. Pass the original model.")
    if metadata["cmbn_format"] != FORMAT:
        raise InputError(f"{path}: cmbn_format is {metadata['cmbn_format']}, expected {FORMAT}. Update cmbn.")
    config = parse_config(metadata["cfg"], f"{path} (its cfg)")
    if not set(get_head_names(config)) <= {name for node in graph.graph.node for name in node.output}:
        raise InputError(f"{path}: another program has modified the graph. Pass the file as it was exported.")
    return graph, config, tuple(json.loads(metadata["names"]))


def get_training_image_hashes(model: Any) -> frozenset[int]:
    """Return the hashes in the metadata of the ONNX `model`. The key is optional."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return frozenset(json.loads(metadata.get("training_image_hashes", "[]")))


def get_best_conf(model: Any) -> float | None:
    """Return the score threshold in the metadata of the ONNX `model`. The key is optional."""
    return next((json.loads(entry.value) for entry in model.metadata_props if entry.key == "best_conf"), None)


def extract_subgraph(model: Any, output_names: Sequence[str]) -> Any:
    """Return the part of the ONNX `model` that computes `output_names`, with the metadata."""
    onnx = import_extra("onnx", "onnx")
    extractor = onnx.utils.Extractor(model)
    for name in output_names:  # A file declares no type for the heads' inputs unless they are its outputs.
        default = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 4)
        extractor.value_infos.setdefault(name, default)
    subgraph = extractor.extract_model([INPUT], output_names)
    subgraph.metadata_props.extend(model.metadata_props)
    return subgraph


def bypass_activation_rounding(model: Any) -> None:
    """In the ONNX `model`, connect each float activation to its convolution's output from before the 8-bit rounding.

    ONNX Runtime needs that rounding to select its integer kernels. OpenVINO does not, and is faster without it.
    """
    producers = {name: node for node in model.graph.node for name in node.output}
    for node in (node for node in model.graph.node if node.op_type in FLOAT_ACTIVATION_OPS):
        for index, name in enumerate(node.input):
            for op_type in ("DequantizeLinear", "QuantizeLinear"):
                name = producer.input[0] if (producer := producers.get(name)) and producer.op_type == op_type else ""
            if name in producers and producers[name].op_type == "Conv":
                node.input[index] = name


def add_nms(model: Any, conf: float, iou: float) -> None:
    """Append ONNX's per-class NMS, at the thresholds `conf` and plain `iou`, to the ONNX `model`."""
    onnx = import_extra("onnx", "onnx")
    node = onnx.helper.make_node
    constants = {"max": [MAX_BOXES_PER_CLASS], "iou": [iou], "conf": [conf], "0": 0, "1": 1, "0,2": [0, 2]}
    values = {f"nms/{name}": torch.tensor(value).numpy() for name, value in constants.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in values.items())
    images, boxes, scores, classes = NMS_OUTPUTS
    model.graph.node.extend(
        (
            node("Transpose", ["scores"], ["nms/scores"], perm=(0, 2, 1)),
            node("NonMaxSuppression", ["boxes", "nms/scores", "nms/max", "nms/iou", "nms/conf"], ["nms/kept"]),
            node("Gather", ["nms/kept", "nms/0"], [images], axis=1),
            node("Gather", ["nms/kept", "nms/1"], [classes], axis=1),
            node("Gather", ["nms/kept", "nms/0,2"], ["nms/indices"], axis=1),
            node("GatherND", ["boxes", "nms/indices"], [boxes]),
            node("GatherND", ["nms/scores", "nms/kept"], [scores]),
        )
    )
    for name in NMS_OUTPUTS:
        dtype = onnx.TensorProto.FLOAT if name in (boxes, scores) else onnx.TensorProto.INT64
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, dtype, ["found", *[4] * (name == boxes)]))
