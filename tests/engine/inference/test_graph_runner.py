"""The CUDA graph path of detection, against the eager path. Without a GPU, a mock replays the graphs."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import cmbn
from cmbn.engine.inference import graph_runner
from cmbn.engine.inference.backends import TorchBackend
from cmbn.engine.inference.graph_runner import GraphRunner
from cmbn.models.io.checkpoint import read_model
from cmbn.ops import nms
from cmbn.utils.images import read_image

from helpers import RECORDED, get_shared_path
from mock_graphs import install_mock_graphs

WEIGHTS = RECORDED / "format-1/best.pt"
IMAGES = [np.random.default_rng(seed).integers(256, size=(50 + seed, 80, 3), dtype=np.uint8) for seed in range(7)]


@pytest.fixture(autouse=True)
def disable_prepacking(monkeypatch):
    """The mock cannot record oneDNN's opaque tensors."""
    monkeypatch.setattr("cmbn.engine.inference.backends.prepack_weights", lambda *_: None)


def load_detectors(device, weights=WEIGHTS, precision="fp32", **options):
    """Return a detector that replays graphs in batches of 2, and an eager one at a batch of 1."""
    graphed = cmbn.load(weights, device=device.type, precision=precision, batch=2, **options)
    graphed.graph_runner = GraphRunner(graphed.backend)
    return graphed, cmbn.load(weights, device=device.type, precision="fp32", batch=1, cuda_graphs=False, **options)


def assert_same_detections(actual, expected, images=IMAGES, thresholds=((0.05, 0.45),)):
    results = (detector.predict_items(enumerate(images), thresholds) for detector in (actual, expected))
    for (_, actual_arrays), (_, expected_arrays) in zip(*results, strict=True):
        for actual_rows, expected_rows in zip(actual_arrays, expected_arrays, strict=True):
            assert len(actual_rows) == len(expected_rows) > 0
            # Rows whose scores differ only by rounding may swap.
            assert np.abs(actual_rows[:, None] - expected_rows).max(2).min(0).max() < 1e-4


@pytest.mark.parametrize("letter_box", [False, True])
def test_graph_detections_equal_eager_ones(graph_device, letter_box):
    graphed, eager = load_detectors(graph_device)
    graphed.preprocessor.letter_box = eager.preprocessor.letter_box = letter_box
    assert_same_detections(graphed, eager, thresholds=[(0.05, 0.45), (0.0, 0.6)])
    assert graphed.graph_runner.is_verified


def test_graph_detections_equal_eager_ones_on_photos(graph_device):
    weights = get_shared_path("darknet/trained/yolo-fastest-1.1.weights")
    graphed, eager = load_detectors(graph_device, weights)
    images = list(map(read_image, sorted(get_shared_path("datasets/coco50/val2017").iterdir())[:4]))
    assert_same_detections(graphed, eager, images, [(0.005, 0.45)])
    assert graphed.graph_runner.is_verified


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(nms, "ITERATION_COUNT", 1), (graph_runner, "MAX_DEVICE_NMS_COUNT", 10), (graph_runner, "MAX_CAPACITY", 256)],
)
def test_graph_detections_stay_exact_past_static_limits(graph_device, monkeypatch, module, name, value):
    monkeypatch.setattr(module, name, value)
    graphed, eager = load_detectors(graph_device)
    assert_same_detections(graphed, eager, thresholds=[(0.0, 0.3)])
    assert graphed.graph_runner


class ReadCounter(TorchFunctionMode):
    """Counts the calls that wait for a device."""

    NAMES = frozenset({"cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"})

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts.update(self.NAMES & {func.__name__})
        return func(*args, **(kwargs or {}))


def test_graph_batch_waits_for_device_once(graph_device):
    graphed, _ = load_detectors(graph_device)
    graphed.predict_batch(IMAGES[:6], 0.05, 0.45)
    with ReadCounter() as counter:
        graphed.predict_batch(IMAGES[:6], 0.05, 0.45)
    assert counter.counts == {"cpu": 3}


def test_compute_tables_reads_no_tensor_value(monkeypatch):
    install_mock_graphs(monkeypatch)
    runner = GraphRunner(TorchBackend(read_model(WEIGHTS), torch.device("meta"), torch.float16))
    inputs = torch.empty(2, 3, 64, 64, device="meta"), torch.empty(2, 2, 4, device="meta")
    assert runner.compute_tables(*inputs, 256, (0.45, 0.6)).shape == (2, 256, 8)


def raise_capture_error(*_):
    raise RuntimeError("capture failed\ndetails")


@pytest.mark.parametrize(
    ("target", "replacement", "cause"),
    [
        ("torch.cuda.graph", raise_capture_error, "capture failed"),
        ("torch.cuda.CUDAGraph.replay", lambda _: None, "the replayed scores differ"),
        (f"{graph_runner.__name__}.compute_nms_states", lambda x, _: torch.zeros_like(x[:, 0]), "NMS on the device"),
    ],
)
def test_graph_failure_falls_back_with_one_line(graph_device, monkeypatch, capsys, target, replacement, cause):
    monkeypatch.setattr(target, replacement)
    graphed, eager = load_detectors(graph_device)
    assert_same_detections(graphed, eager)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_graph_falls_back_to_float32_on_nan(graph_device):
    graphed, eager = load_detectors(graph_device, precision="fp16")
    graphed.backend.network.layers[0].register_forward_hook(lambda _, __, x: x * torch.nan)
    assert_same_detections(graphed, eager)
    assert graphed.graph_runner.is_verified


def test_out_of_memory_halves_batch(graph_device):
    def limit_batch(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    graphed, eager = load_detectors(graph_device)
    graphed.batch_size = 5
    graphed.backend.network.register_forward_pre_hook(limit_batch)
    assert_same_detections(graphed, eager)
    assert graphed.batch_size == 2
    assert graphed.graph_runner.is_verified
