"""`cmbn.load`: from a weights file to a detector on the requested backend."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...cfg.overrides import Size, override_input
from ...models.io.checkpoint import read_model, resolve_class_names
from ...utils.cli import BACKENDS
from ...utils.devices import select_device
from ...utils.errors import InputError
from ...utils.extras import import_extra
from ...utils.files import StrPath
from .backends import CPU, OnnxBackend, TorchBackend, compile_with_onnxruntime, compile_with_openvino
from .detector import Detector, select_detection_precision
from .onnx_graph import (
    bypass_activation_rounding,
    extract_subgraph,
    get_best_conf,
    get_head_names,
    get_training_image_hashes,
    read_onnx,
    trace_model,
)


def load(
    weights: StrPath,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    *,
    img_size: Size | None = None,
    tile_size: Size | None = None,
    tile_overlap: float | None = None,
    batch: int | None = None,
    backend: str = "auto",
    device: str = "auto",
    precision: str = "auto",
    cuda_graphs: bool = True,
) -> Detector:
    """Load `weights`: a checkpoint, an `.onnx` export, or a Darknet `.weights` file with its `cfg` and `names`.

    `cfg` and `names` default to the files next to `weights`. `backend` is `torch`, `onnxruntime` or `openvino`;
    `auto` is torch, or for an `.onnx` file one of the others. The other arguments are the flags of `detect.py`.
    """
    if backend not in BACKENDS:
        raise InputError(f"backend {backend}: expected {', '.join(BACKENDS)}.")
    is_onnx = Path(weights).suffix.lower() == ".onnx"
    if backend == "torch" or (backend == "auto" and not is_onnx):
        torch_device = select_device(device)
        model = read_model(weights, cfg, names)
        dtype = select_detection_precision(precision, torch_device, model.network.config)
        config = override_input(model.network.config, img_size, tile_size, tile_overlap)
        return Detector(TorchBackend(model, torch_device, dtype, config), batch=batch, cuda_graphs=cuda_graphs)

    if backend == "openvino" and device not in ("auto", "cpu"):
        raise InputError(f"device {device}: the openvino backend runs only on the CPU. Use --device cpu.")
    for module in ("onnx",) if backend == "auto" else ("onnx", backend):
        import_extra(module, "openvino" if backend == "openvino" else "onnx")
    if is_onnx:
        graph, config, class_names = read_onnx(Path(weights))
        is_fixed = graph.graph.input[0].type.tensor_type.shape.dim[2].dim_value
        default_size = (config.net.width, config.net.height) if is_fixed else None
        config = override_input(config, default_size if img_size is None else img_size, tile_size, tile_overlap)
        class_names = resolve_class_names(names, config) if names else class_names
        backend = select_onnx_backend(graph, device) if backend == "auto" else backend
    else:
        model = read_model(weights, cfg, names)
        config = override_input(model.network.config, img_size, tile_size, tile_overlap)
        class_names = model.names
        graph = trace_model(model, config)
    batch_size, _, height, width = (axis.dim_value for axis in graph.graph.input[0].type.tensor_type.shape.dim)
    if height and (width, height) != (config.net.width, config.net.height):
        raise InputError(f"{weights}: the input is fixed at {width}x{height}. For other sizes, export with --dynamic.")
    batch_size = batch_size or 1  # A dynamic axis has the length 0.
    subgraph = extract_subgraph(graph, get_head_names(config))
    if backend == "openvino":
        bypass_activation_rounding(subgraph)
        dtype = select_detection_precision(precision, CPU, config)
        run_graph = compile_with_openvino(subgraph.SerializeToString(), config, batch_size, dtype)
    else:
        run_graph = compile_with_onnxruntime(subgraph.SerializeToString(), device, precision)
    onnx_backend = OnnxBackend(config, class_names, get_training_image_hashes(graph), run_graph, batch_size)
    onnx_backend.best_conf = get_best_conf(graph)
    return Detector(onnx_backend, batch=batch)


def select_onnx_backend(graph: Any, device: str) -> str:
    """Return the default backend for the ONNX `graph` on `device`. In INT8, OpenVINO runs Mish much faster."""
    is_int8 = any(node.op_type == "QuantizeLinear" for node in graph.graph.node)
    can_use_openvino = device in ("auto", "cpu") and find_spec("openvino")
    return "openvino" if can_use_openvino and (is_int8 or not find_spec("onnxruntime")) else "onnxruntime"
