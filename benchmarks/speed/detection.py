"""Benchmarks of detection."""

import tempfile
from functools import partial
from pathlib import Path

import torch

import cmbn
from cmbn.cfg import load_config
from cmbn.engine.export.quantization import quantize_nodes, select_nodes
from cmbn.engine.inference.onnx_graph import trace_model
from cmbn.engine.inference.pipeline import OutputOptions, run_detection
from cmbn.engine.inference.sources import map_output_names
from cmbn.models.io.checkpoint import read_model
from cmbn.utils.devices import select_device
from cmbn.utils.images import read_image

from . import baselines
from .harness import Baseline, BenchmarkContext, Cases
from .inputs import FASTEST, FULL, TINY, list_test_images, write_test_video, write_untrained_weights
from .plain import PlainBackend
from .runner import Job, bind_subcommand


def make_detection_job(weights: Path, image: Path, **options: str) -> Job:
    """Return a job that detects in the decoded `image`, with `weights` and `options` as for `cmbn.load`."""
    return partial(cmbn.load(weights, **options), read_image(image))


def make_eager_baseline(weights: Path, image: Path, device: str) -> Job:
    """Return a job that detects in the decoded `image` with `weights` in torch's own layers, on `device`."""
    backend = PlainBackend(read_model(weights), select_device(device), torch.float32)
    return partial(cmbn.Detector(backend, cuda_graphs=False), read_image(image))


def write_int8_model(weights: Path, image: Path) -> Path:
    """Write `weights` in INT8, calibrated on `image`. Unlike an export, this takes untrained weights."""
    model = read_model(weights)
    config = model.network.config
    graph = trace_model(model, config)
    node_names = select_nodes(graph, config, {index - 1 for index in config.heads})
    images = [cmbn.Detector(model).preprocessor(read_image(image))]
    directory = Path(tempfile.mkdtemp(dir=Path.cwd()))
    quantize_nodes(graph, node_names, images, 1, directory)
    return directory / "int8.onnx"


def build_detection_cases(context: BenchmarkContext) -> Cases:
    """From a decoded image to detections."""
    sizes = (TINY, 416), (FULL, 608), (FULL, 256), (context.shared / f"{FASTEST}.cfg", 320)
    cases, test_image = {}, list_test_images(context.shared)[0]
    for weights, image in context.trained or [(write_untrained_weights(*pair), test_image) for pair in sizes]:
        int8_path, size = write_int8_model(weights, image), load_config(weights.with_suffix(".cfg")).net.width
        cases[f"{weights.stem} at {size}"] = {
            "cmbn": partial(make_detection_job, weights, image, device=context.device),
            "cmbn, onnxruntime": partial(make_detection_job, weights, image, backend="onnxruntime"),
            "cmbn, openvino": partial(make_detection_job, weights, image, backend="openvino"),
            "cmbn, onnxruntime, INT8": partial(make_detection_job, int8_path, image, backend="onnxruntime"),
            "cmbn, openvino, INT8": partial(make_detection_job, int8_path, image, backend="openvino"),
            "plain PyTorch": partial(make_eager_baseline, weights, image, context.device),
            "OpenCV 4": Baseline(partial(baselines.make_opencv_detection_job, weights, size, image)),
        }
    return cases


def make_batch_job(weights: Path, images: list[Path], **options: object) -> Job:
    """Return a job that detects in the files `images`, with `weights` and `options` as for `cmbn.load`."""
    return partial(cmbn.load(weights, **options), images)


def build_batch_cases(context: BenchmarkContext) -> Cases:
    """From 200 files to detections. Without a GPU, `cuda_graphs` has no effect."""
    images = list_test_images(context.shared) * 4
    cases = {}
    for weights in (write_untrained_weights(TINY, 416), context.shared / f"{FASTEST}.weights"):
        make_job = partial(make_batch_job, weights, images, device=context.device)
        cases[weights.stem] = {
            "default": make_job,
            "batch 1": partial(make_job, batch=1),
            "batch 1, eager": partial(make_job, batch=1, cuda_graphs=False),
        }
    return cases


def make_pipeline_job(weights: Path, backend: str, source: Path) -> Job:
    """Return a job that annotates `source`, with `weights` already loaded into `backend`."""
    detector = cmbn.load(weights, backend=backend)
    sources = map_output_names([source])
    return lambda: run_detection(
        detector, sources, OutputOptions(directory=Path(tempfile.mkdtemp(dir="."))), 0.25, 0.45
    )


def build_backend_cases(context: BenchmarkContext) -> Cases:
    """`detect`, from files to annotated files. ONNX Runtime and OpenVINO load an `.onnx` file."""
    image = list_test_images(context.shared)[0]
    tiny_weights = write_untrained_weights(TINY, 416)
    inputs = {
        f"{TINY}, one image": (tiny_weights, image),
        f"{TINY}, 50 images": (tiny_weights, image.parent),
        "Yolo-Fastest, 200 frames": (context.shared / f"{FASTEST}.weights", write_test_video(context.shared, 200)),
    }
    cases = {}
    for title, (weights, source) in inputs.items():
        onnx_path = cmbn.export_onnx(weights, Path(f"{len(cases)}.onnx").absolute())
        cases[title] = {}
        for backend, path in {"torch": weights, "onnxruntime": onnx_path, "openvino": onnx_path}.items():
            cases[title][backend] = partial(make_pipeline_job, path, backend, source)
            cases[title][f"{backend}, with start-up"] = bind_subcommand(
                "detect", "--weights", path, "--backend", backend, "--source", source, "--out", "{}"
            )
    return cases
