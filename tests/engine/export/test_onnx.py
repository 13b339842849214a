"""ONNX exports in ONNX Runtime and OpenCV 5, and the backends."""

import json
import re
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch

import cmbn
from cmbn.__main__ import main
from cmbn.cfg import load_config
from cmbn.cfg.overrides import override_classes, override_net, override_size
from cmbn.engine.inference.backends import create_onnxruntime_session
from cmbn.models.io.checkpoint import Checkpoint, Model, read_model, save_checkpoint
from cmbn.models.io.weights_file import Header
from cmbn.utils.boxes import to_xyxy
from cmbn.utils.images import read_image

from helpers import (
    CPU,
    RECORDED,
    ROOT,
    SMALL_CFG,
    build_initialized_network,
    get_shared_path,
    make_small_config,
    run_python,
)

BACKENDS = ("torch", "onnxruntime", "openvino")


def save_calibrated_model(config):
    """Save random weights with matching running statistics, and return the path."""
    network = build_initialized_network(override_net(config, norm=config.net.norm or "bn"))
    for layer in network.convolutions.values():
        if layer.norm is None:
            torch.nn.init.normal_(layer.conv.bias)
        else:
            torch.nn.init.uniform_(layer.norm.weight, 0.2, 0.5)
            layer.norm.momentum, layer.norm.window = 1, 1
    with torch.no_grad():
        network(torch.rand(4, config.net.channels, 128, 128))
    save_checkpoint(Path("x.pt"), Checkpoint(Model(network, tuple(map(str, range(config.classes))), Header())))
    return "x.pt"


def compute_reference_outputs(weights, images):
    network = read_model(weights).network.eval().double()
    with torch.no_grad():
        pairs = list(zip(network.heads, network(torch.from_numpy(images).double()), strict=True))
    boxes = torch.cat([head.decode_boxes(z, *images.shape[2:]).flatten(1, 3) for head, z in pairs], 1)
    scores = torch.cat(
        [(head.to_probability(z[..., 4:5]) * head.compute_class_scores(z)).flatten(1, 3) for head, z in pairs], 1
    )
    return to_xyxy(boxes.numpy()), scores.numpy()


def run_onnxruntime(path, images):
    return create_onnxruntime_session(path.read_bytes(), CPU).run(None, {"images": images})


def run_opencv(path, images):
    (net := cv2.dnn.readNetFromONNX(str(path))).setInput(images)
    return net.forward(["boxes", "scores"])


def assert_outputs_match(weights, path, shape, readers=(run_onnxruntime, run_opencv)):
    images = np.random.default_rng(0).random(shape, np.float32)
    if "fastest" in str(weights):  # A trained model detects nothing in noise.
        photos = map(read_image, sorted(get_shared_path("datasets/coco50/val2017").iterdir())[: shape[0]])
        images = cv2.dnn.blobFromImages(list(photos), 1 / 255, shape[:1:-1], swapRB=True)
    expected = compute_reference_outputs(weights, images)
    assert expected[1].std() > 1e-3
    for reader in readers:
        for a, b in zip(reader(path, images), expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "yolov4-tiny",
        "yolov2-tiny",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("yolov4", "yolov4-csp", "yolov7-tiny", "fastest")),
    ],
)
def test_export_onnx_matches_network_in_onnxruntime_and_opencv(name):
    fastest = get_shared_path("darknet/trained/yolo-fastest-1.1.weights")
    weights = (
        fastest if name == "fastest" else save_calibrated_model(load_config(get_shared_path(f"darknet/cfg/{name}.cfg")))
    )
    assert_outputs_match(weights, cmbn.export_onnx(weights, img_size=160), (1, 3, 160, 160))
    assert_outputs_match(weights, cmbn.export_onnx(weights, img_size=96, dynamic=("batch", "size")), (3, 3, 128, 192))


UNCOMMON_LAYERS = """[reorg] stride=2 [upsample] [shortcut] from=3 [route] layers=-1,3 groups=2 group_id=1
[conv] size=3 pad=1 dilation=2 filters=8 activation=swish [shortcut] from=3
[avgpool] [scale_channels] from=-2 [sam] from=-3 [reorg3d] stride=2""".replace(" ", "\n")


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    "text",
    [
        SMALL_CFG.replace("[shortcut]\nfrom=-2", UNCOMMON_LAYERS),
        SMALL_CFG.replace("[yolo]", "[Gaussian_yolo]").replace("[net]", "[net]\nchannels=1\nnorm=gn"),
        SMALL_CFG.replace("=linear", "=logistic").replace("=leaky", "=gelu") + "new_coords=1\nscale_x_y=2",
    ],
    ids=["layers", "gaussian", "new_coords"],
)
def test_export_onnx_supports_all_layers_at_min_and_max_opset(text, opset):
    weights = save_calibrated_model(config := override_classes(make_small_config(text), 3))
    path = cmbn.export_onnx(weights, dynamic=("batch", "size"), opset=opset)
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).opset_import[0].version == opset
    assert_outputs_match(weights, path, (2, config.net.channels, 32, 96), [run_onnxruntime])


@pytest.mark.parametrize(
    ("flags", "outputs"),
    [
        ("--batch 3", {"boxes": [3, 128, 4], "scores": [3, 128, 3]}),
        ("--half --dynamic batch", {"boxes": ["batch", 128, 4], "scores": ["batch", 128, 3]}),
        ("--raw-heads --opset 11 --img-size 96x64", {"head_0": [1, 16, 8, 12]}),
        (
            "--nms --conf 0.01 --dynamic",
            {
                "found_images": ["found"],
                "found_boxes": ["found", 4],
                "found_scores": ["found"],
                "found_classes": ["found"],
            },
        ),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_export_onnx_variant_matches_checkpoint(trained, flags, outputs, backend):
    assert main(["export", "--weights", str(trained.best), "--out", "x.onnx", *flags.split()]) == 0
    onnx.checker.check_model("x.onnx", full_check=True)
    session = create_onnxruntime_session(Path("x.onnx").read_bytes(), CPU)
    assert {each.name: each.shape for each in session.get_outputs()} == outputs
    actual = cmbn.load("x.onnx", backend=backend, precision="fp32")
    reference = cmbn.load(trained.best, precision="fp32", img_size=(actual.width, actual.height))
    images = [read_image(path) for path in sorted(trained.example.parent.iterdir())[:4]]
    assert actual.names == reference.names
    for a, b in zip(*(each.predict_batch(images, 0.3, 0.45) for each in (actual, reference)), strict=True):
        np.testing.assert_allclose(a, b, atol=5e-3 if "half" in flags else 1e-4)


def test_export_onnx_nms_uses_plain_iou(trained):
    detector = cmbn.load(trained.best, precision="fp32")
    detector.nms_power = None
    image = read_image(trained.example)
    _, boxes, scores, classes = run_onnxruntime(
        cmbn.export_onnx(trained.best, nms=True, conf=0.01), detector.preprocessor(image).contiguous().numpy()
    )
    expected = detector.predict_batch([image], 0.01, 0.45)[0]
    assert len(expected) > 3
    np.testing.assert_allclose(np.column_stack((boxes, scores, classes))[np.argsort(-scores)], expected, atol=1e-4)


def test_export_onnx_nms_keeps_more_than_1000_boxes_per_class():
    path = cmbn.export_onnx(RECORDED / "format-1/best.pt", img_size=256, nms=True, conf=0, iou=1)
    classes = run_onnxruntime(path, np.zeros((1, 3, 256, 256), np.float32))[3]
    assert np.bincount(classes).min() > 1000


def test_export_onnx_writes_metadata(trained):
    metadata = {each.key: each.value for each in onnx.load(cmbn.export_onnx(trained.best)).metadata_props}
    (head,) = json.loads(metadata["heads"])
    preprocessing = json.loads(metadata["preprocessing"])
    assert json.loads(metadata["names"]) == ["circle", "square", "triangle"]
    assert (head["anchors"], head["stride"], preprocessing["letter_box"]) == ([[12, 12], [24, 24]], 8, False)


def test_evaluate_onnx_export_excludes_training_images(trained):
    Path("x.yaml").write_text(f"names: [circle, square, triangle]\nval: {trained.example.parent.parent}")
    paths = trained.best, cmbn.export_onnx(trained.best)
    assert [cmbn.evaluate(cmbn.load(path), "x.yaml").images for path in paths] == [30, 30]  # of 230


def test_export_onnx_mismatch_writes_no_file(trained, monkeypatch):
    monkeypatch.setattr("cmbn.ops.activations.MishFunction.apply", torch.relu)  # which tracing does not use
    with pytest.raises(cmbn.InputError, match="does not agree"):
        cmbn.export_onnx(trained.best, "x.onnx")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export --weights {best} --out x.onnx", "x.onnx: exists"),
        ("export --weights {best} --out y.onnx --opset 9", "expected 11 to 20"),
        ("export --weights {best} --out y.onnx --nms --raw-heads", "not both"),
        ("export --weights {best} --half", "--half is for --format onnx"),
        ("export --weights x.onnx", "Pass the source model"),
        ("detect --weights x.onnx --source {image} --backend torch", "only the onnxruntime and openvino"),
        ("detect --weights x.onnx --source {image} --img-size 96", "is fixed at 64x64"),
        ("detect --weights truncated.onnx --source {image}", "or truncated"),
        ("detect --weights foreign.onnx --source {image}", "not written by cmbn"),
    ],
)
def test_onnx_bad_input_reports_cause(trained, capsys, line, message):
    Path("truncated.onnx").write_bytes(cmbn.export_onnx(trained.best, "x.onnx").read_bytes()[:9000])
    onnx.save(onnx.helper.make_model(onnx.load("x.onnx").graph), "foreign.onnx")
    assert main(line.format(best=trained.best, image=trained.example).split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_load_missing_extra_reports_install_command(trained, backend, monkeypatch):
    monkeypatch.setitem(sys.modules, backend, None)
    with pytest.raises(cmbn.InputError, match=f"pip install onnx {backend}"):
        cmbn.load(trained.best, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_load_format_1_file_matches_its_checkpoint(backend):
    directory = RECORDED / "format-1"
    image = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    actual = cmbn.load(directory / "model.onnx", backend=backend, precision="fp32")(image, conf=0.1)
    expected = cmbn.load(directory / "best.pt", precision="fp32")(image, conf=0.1)
    assert len(expected) >= 5
    assert actual.names == expected.names
    torch.testing.assert_close((actual.xyxy, actual.scores), (expected.xyxy, expected.scores), rtol=0, atol=1e-3)


# Prints the state of both telemetry switches at the start of each runtime's first import, then runs `cmbn`.
IMPORT_LOGGER = """
import os, sys
class ImportLogger:
    def find_spec(self, name, *_):
        if name in ("onnxruntime", "openvino"):
            print(name, os.environ.get("ORT_DISABLE_TELEMETRY"), sys.modules.get("openvino_telemetry", "enabled"))
sys.meta_path.insert(0, ImportLogger())
import cmbn
cmbn.export_onnx(sys.argv[1], "x.onnx")
cmbn.load("x.onnx", backend="openvino")
"""


def test_runtime_telemetry_is_disabled_before_import(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    lines = run_python("-c", IMPORT_LOGGER, RECORDED / "format-1/best.pt", check=True).stdout.splitlines()
    assert {line.split()[1] for line in lines if line.startswith("onnxruntime")} == {"1"}
    assert {line.split()[2] for line in lines if line.startswith("openvino")} == {"None"}


@pytest.mark.slow
def test_backends_give_same_map50():
    weights = get_shared_path("darknet/trained/yolo-fastest-1.1.weights")
    data = get_shared_path("datasets/coco50")
    scores = {
        (backend, precision): 100 * cmbn.evaluate(cmbn.load(weights, backend=backend, precision=precision), data).map50
        for backend in BACKENDS
        for precision in ("fp32", "auto")
    }
    print(scores)
    for (_, precision), value in scores.items():
        assert value == pytest.approx(scores["torch", "fp32"], abs=0.05 if precision == "fp32" else 0.3)


@pytest.mark.parametrize(("example", "letter_box"), [(0, 0), (0, 1), (1, 0)])
def test_deployment_examples_match_detector(trained, example, letter_box, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    code = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(encoding="utf-8"))[example]
    assert "cmbn" not in code
    Path("x.cfg").write_text(
        override_net(override_size(load_config(trained.folder / "model.cfg"), 64), letter_box=letter_box).text()
    )
    cmbn.export_onnx(trained.folder / "best.weights", "model.onnx", cfg="x.cfg")
    cv2.imwrite("x.png", read_image(trained.example)[: 52 if letter_box else 64])
    rows = np.float32(
        [line.split()[1:] for line in run_python("-c", code, "x.png", 64, check=True).stdout.splitlines()]
    )
    detector = cmbn.load("model.onnx")
    detector.nms_power = None
    detections = detector("x.png")
    assert len(detections) > 0
    np.testing.assert_allclose(rows, torch.column_stack((detections.scores, detections.xyxy)), atol=0.01)
