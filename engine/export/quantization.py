"""INT8 quantization by ONNX Runtime, with the most sensitive layers in float if the mAP50 requires it."""

import copy
import logging
import re
import tempfile
from collections.abc import Collection, Sequence
from itertools import batched, cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from numpy.random import default_rng
from torch import Tensor, nn

from ...cfg import Config
from ...cfg.layers import Convolutional
from ...data.reader import read_dataset
from ...models.io.checkpoint import Model
from ...models.io.class_matching import reindex_classes
from ...utils.errors import InputError
from ...utils.extras import import_extra
from ...utils.files import StrPath
from ...utils.images import read_image
from ...utils.logging import log_message, print_result, show_progress
from ..evaluation.evaluator import predict_samples, read_evaluation_data
from ..evaluation.metrics import compute_mean_ap, match_detections
from ..inference.backends import CPU, OnnxBackend, TorchBackend, compile_with_onnxruntime
from ..inference.detector import Detector
from ..inference.onnx_graph import INPUT, DecodingNetwork, extract_subgraph, get_head_names
from ..inference.tiling import TileGrid

MAX_MAP50_LOSS = 0.01
CALIBRATION_IMAGE_COUNT = 64
SENSITIVITY_IMAGE_COUNT = 4
# The operators between convolutions are included, so that their tensors stay 8-bit.
QUANTIZED_OPS = ("Conv", "LeakyRelu", "Relu", "Clip", "MaxPool", "Concat", "Slice", "Resize", "Add")
MAX_WEIGHT_LEVEL = 64  # 7 bits. With 8, sums of products saturate on x86 CPUs without VNNI.


def quantize_graph(graph: Any, model: Model, config: Config, batch: int, data: StrPath) -> Any:
    """Return `graph`, the trace of `model` with `config` and `batch`, in INT8. Prints the mAP50 before and after.

    Activation ranges come from the training split of `data`, and the mAP50 from its validation split.
    """
    reference = Detector(TorchBackend(model, CPU, torch.float32, config))
    dataset, data_indices = read_evaluation_data(reference, data, "val")
    samples = dataset.splits["val"]
    images = read_calibration_images(reference, data)

    def compute_map50(detector: Detector) -> float:
        detections = (reindex_classes(rows, 5, data_indices) for rows in predict_samples(detector, samples))
        return compute_mean_ap(match_detections(zip(detections, samples, strict=True), len(dataset.names)))

    if (float_map50 := compute_map50(reference)) <= MAX_MAP50_LOSS:
        raise InputError(
            f"{data}: the model scores mAP50 {float_map50:.3f}, too low to verify INT8. Pass its own data."
        )
    head_layers = {index - 1 for index in config.heads}  # Box sizes are exponential in their outputs.
    convolutions = {index for index, node in enumerate(config.nodes) if isinstance(node.layer, Convolutional)}
    candidates = sorted(convolutions - head_layers)
    float_count = 0
    with tempfile.TemporaryDirectory() as directory:
        while float_count < len(candidates):
            if float_count == 1:
                candidates = rank_by_sensitivity(model, candidates, torch.cat(images[:SENSITIVITY_IMAGE_COUNT]))
            node_names = select_nodes(graph, config, {*head_layers, *candidates[:float_count]})
            quantized = quantize_nodes(graph, node_names, images, batch, Path(directory))
            serialized = extract_subgraph(quantized, get_head_names(config)).SerializeToString()
            run_graph = compile_with_onnxruntime(serialized, "cpu", "auto")
            map50 = compute_map50(Detector(OnnxBackend(config, model.names, frozenset(), run_graph, batch)))
            layers = f"{len(candidates) - float_count} of {len(convolutions)} convolutions"
            if map50 >= float_map50 - MAX_MAP50_LOSS:
                print_result(f"Validation mAP50: {float_map50:.3f} in float32, {map50:.3f} with {layers} in INT8.")
                return quantized
            log_message(f"With {layers} in INT8, mAP50 falls from {float_map50:.3f} to {map50:.3f}. Trying fewer.")
            float_count = max(min(2 * float_count, (float_count + len(candidates)) // 2), float_count + 1)
    raise InputError(f"{data}: INT8 loses more than {MAX_MAP50_LOSS} of mAP50 in any layer. Omit --int8.")


def read_calibration_images(detector: Detector, data: StrPath) -> list[Tensor]:
    """Return inputs of `detector` from random training images of `data`, or from random tiles of them."""
    samples = read_dataset(data, "train", decode=False).splits["train"]
    rng = default_rng(0)
    indices = rng.permutation(len(samples))[:CALIBRATION_IMAGE_COUNT]
    inputs: list[Tensor] = []
    for index in indices:
        image = read_image(samples[index].image)
        regions = [image]
        if detector.tile_size:
            grid = TileGrid((image.shape[1], image.shape[0]), detector.tile_size, detector.tile_overlap)
            tile_indices = rng.permutation(len(grid.tiles))[: CALIBRATION_IMAGE_COUNT // len(indices)]
            regions = [grid.crop_tile(image, tile_index) for tile_index in tile_indices]
        inputs += map(detector.preprocessor, regions)
    return inputs


def select_nodes(graph: Any, config: Config, float_convolutions: Collection[int]) -> list[str]:
    """Return the nodes of `graph` to quantize: none of `float_convolutions`, nor of the layers that pass them on."""
    float_layers = set(float_convolutions)
    for index, node in enumerate(config.nodes):
        if not isinstance(node.layer, Convolutional) and float_layers & set(node.sources):
            float_layers.add(index)
    matches = ((node.name, re.match(r"/layers\.(\d+)/", node.name)) for node in graph.graph.node)
    return [name for name, match in matches if match and int(match[1]) not in float_layers]


def quantize_nodes(graph: Any, node_names: Sequence[str], images: Sequence[Tensor], batch: int, directory: Path) -> Any:
    """Return a copy of `graph` with `node_names` quantized. The ranges on `images` are cached in `directory`."""
    quantization = import_extra("onnxruntime.quantization", "onnx")
    onnx = import_extra("onnx", "onnx")
    padded = islice(cycle(images), len(images) + -len(images) % batch)
    feeds = ({INPUT: torch.cat(group).contiguous().numpy()} for group in batched(padded, batch))
    if not (float_path := directory / "float.onnx").exists():
        onnx.save(graph, float_path)
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It advises on the root logger to fuse the graph, which is fused already.
    try:
        quantization.quantize_static(
            float_path,
            directory / "int8.onnx",
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=list(QUANTIZED_OPS),
            nodes_to_quantize=node_names,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            calibration_cache_path=directory / "ranges.json",
        )
    finally:
        logging.disable(previous_level)
    return onnx.load(directory / "int8.onnx")


@torch.no_grad()
def rank_by_sensitivity(model: Model, layer_indices: Sequence[int], images: Tensor) -> list[int]:
    """Sort `layer_indices` of `model` by the error in the scores of `images` when only that layer is rounded."""
    module = DecodingNetwork(model.network, torch.float32)
    layers = module.network.layers
    expected = module(images)[1]

    def compute_error(index: int) -> float:
        original = layers[index]
        layers[index] = simulate_int8(original)
        actual = module(images)[1]
        layers[index] = original
        return float((actual - expected).square().sum())

    errors = {index: compute_error(index) for index in show_progress(layer_indices, "Ranking layers", unit="layer")}
    return sorted(errors, key=errors.__getitem__, reverse=True)


def simulate_int8(layer: Any) -> nn.Module:
    """Return a copy of the fused convolutional `layer` that rounds its weight, its input and its outputs."""
    rounded: nn.Sequential = copy.deepcopy(layer)
    weight = rounded.get_parameter("0.weight")
    step = weight.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-20) / MAX_WEIGHT_LEVEL
    weight.div_(step).round_().mul_(step)
    rounded.register_forward_pre_hook(lambda _, inputs: round_to_8_bits(inputs[0]))
    for part in (rounded[0], rounded):
        part.register_forward_hook(lambda _, __, output: round_to_8_bits(output))
    return rounded


def round_to_8_bits(x: Tensor) -> Tensor:
    step = (x.max().clamp_min(1e-20) - x.min().clamp_max(0)) / 255
    return (x / step).round_().mul_(step)
