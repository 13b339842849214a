"""ONNX export, verified against the model before the file is written."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...cfg.overrides import Size, override_size
from ...models.io.checkpoint import read_model
from ...utils.boxes import Floats
from ...utils.errors import InputError, raise_if_errors
from ...utils.extras import import_extra
from ...utils.files import StrPath, increment_path, open_atomic
from ...utils.nms import batched_nms
from ..inference.backends import CPU, create_onnxruntime_session
from ..inference.onnx_graph import (
    DECODED_OUTPUTS,
    INPUT,
    NMS_OUTPUTS,
    DecodingNetwork,
    add_nms,
    extract_subgraph,
    get_head_names,
    trace_model,
)
from .quantization import quantize_graph

OPSETS = range(11, 21)
MIN_INT8_OPSET = 13  # for a scale per channel
TOLERANCE, HALF_TOLERANCE = 1e-3, 0.05  # relative, or absolute for values below 1
MAX_PARAMETER_COUNT = 500_000_000  # An ONNX file cannot exceed 2 GB.


def export_onnx(
    weights: StrPath,
    out: StrPath | None = None,
    *,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    img_size: Size | None = None,
    batch: int = 1,
    dynamic: Sequence[str] = (),
    half: bool = False,
    int8: bool = False,
    data: StrPath | None = None,
    nms: bool = False,
    conf: float = 0.25,
    iou: float = 0.45,
    raw_heads: bool = False,
    opset: int = 17,
) -> Path:
    """Export `weights` to `out`, a new `.onnx` file, after verifying the graph in ONNX Runtime. Returns its path.

    The other arguments are the flags of `export.py`. `dynamic` may contain `batch` and `size`.
    """
    path = increment_path(Path("runs", "export", f"{Path(weights).stem}.onnx")) if out is None else Path(out)
    dynamic = [dynamic] if isinstance(dynamic, str) else dynamic
    checks = {
        f"{path}: the name of an ONNX export must end in .onnx.": path.suffix == ".onnx",
        f"{path}: exists, and an export never replaces files. Pass another --out.": not path.exists(),
        f"opset {opset}: expected {OPSETS[0]} to {OPSETS[-1]}.": opset in OPSETS,
        f"batch {batch}: expected 1 or more.": batch >= 1,
        f"dynamic {dynamic}: expected batch, size, or both.": set(dynamic) <= {"batch", "size"},
        f"conf {conf} and iou {iou}: both must be from 0 to 1.": 0 <= conf <= 1 and 0 <= iou <= 1,
        "NMS needs decoded boxes. Pass --nms or --raw-heads, not both.": not (nms and raw_heads),
        "Pass --int8 together with --data, on which it is calibrated and verified.": int8 == (data is not None),
        "Pass --int8 or --half, not both.": not (int8 and half),
        f"opset {opset}: --int8 needs {MIN_INT8_OPSET} or later.": not int8 or opset >= MIN_INT8_OPSET,
    }
    raise_if_errors([error for error, passed in checks.items() if not passed])
    import_extra("onnxruntime", "onnx")
    model = read_model(weights, cfg, names)
    config = override_size(model.network.config, img_size)
    if sum(node.parameters for node in config.nodes) > MAX_PARAMETER_COUNT * (1 + half):
        raise InputError(f"{weights}: the model exceeds the 2 GB limit of an ONNX file.")
    graph = trace_model(model, config, batch, dynamic, half, opset)
    if nms:
        add_nms(graph, float(conf), float(iou))

    # In float32, the rounding error of the reference could use up the tolerance.
    reference = DecodingNetwork(model.network, torch.float64)
    head_names = get_head_names(config)
    shapes = [(batch, config.net.height, config.net.width)]
    if dynamic:
        other_size = (2 * config.stride, 3 * config.stride) if "size" in dynamic else shapes[0][1:]
        shapes.append((batch + ("batch" in dynamic), *other_size))
    session = create_onnxruntime_session(graph.SerializeToString(), CPU)
    for count, height, width in shapes:
        images = generate_probe_images(count, config.net.channels, height, width)
        actual = session.run([*DECODED_OUTPUTS, *head_names, *NMS_OUTPUTS * nms], {INPUT: images.numpy()})
        with torch.no_grad():
            error = compare_outputs(reference(images), actual, HALF_TOLERANCE if half else TOLERANCE)
        if error or (nms and (error := verify_nms(actual[0], actual[1], actual[-4:], conf, iou))):
            hint = "Omit --half." if half else "Please report this, with the cfg."
            raise InputError(f"The export does not agree with the model, so it was not written: {error}. {hint}")
    if data is not None:
        graph = quantize_graph(graph, model, config, batch, data)
    graph = extract_subgraph(graph, head_names if raw_heads else NMS_OUTPUTS if nms else DECODED_OUTPUTS)
    with open_atomic(path) as file:
        file.write(graph.SerializeToString())
    return path


def generate_probe_images(count: int, channels: int, height: int, width: int) -> Tensor:
    """Return `count` seeded images of mostly low frequencies, which resemble photos more than white noise does."""
    generator = torch.Generator().manual_seed(0)
    smooth = F.interpolate(torch.rand(count, channels, 9, 9, generator=generator), (height, width), mode="bilinear")
    return smooth.lerp(torch.rand(smooth.shape, generator=generator), 0.1)


def compare_outputs(reference: Sequence[Tensor], outputs: Sequence[Floats], tolerance: float) -> str | None:
    """Describe the first of `outputs` that differs from `reference` by more than `tolerance`, or return None."""
    for name, expected, actual in zip(
        (*DECODED_OUTPUTS, *["a head"] * len(reference)), reference, outputs, strict=False
    ):
        if actual.shape != expected.shape:
            return f"{name} has the shape {actual.shape}, expected {tuple(expected.shape)}"
        # The rounding error of a corner scales with its box, and that of a head with its largest value.
        scale = expected.abs().amax(-1 if name in DECODED_OUTPUTS else (), keepdim=True).clamp_min(1)
        error = float(((torch.from_numpy(actual) - expected) / scale)[scale.isfinite().expand_as(expected)].abs().max())
        if not error <= tolerance:
            return f"{name} differs by {error:.2g}"
    return None


def verify_nms(boxes: Floats, scores: Floats, outputs: Sequence[Floats], conf: float, iou: float) -> str | None:
    """Describe how the graph's NMS `outputs` differ from `batched_nms` of its `boxes` and `scores`, or return None."""
    kept_images, _, kept_scores, kept_classes = outputs
    for image_index, (xyxy, image_scores) in enumerate(zip(boxes, scores, strict=True)):
        indices, classes = (image_scores > conf).nonzero()
        keep = batched_nms(xyxy[indices], image_scores[indices, classes], classes, iou, None)
        for class_id in np.unique(np.r_[classes, kept_classes[kept_images == image_index]]):
            expected = image_scores[indices, classes][keep][classes[keep] == class_id]
            actual = kept_scores[(kept_images == image_index) & (kept_classes == class_id)]
            if not np.array_equal(expected, -np.sort(-actual)):
                return f"its NMS keeps different boxes of class {class_id}"
    return None
