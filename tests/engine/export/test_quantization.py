"""INT8 exports."""

import re

import onnx
import pytest
import torch

import cmbn
from cmbn.__main__ import main
from cmbn.engine.export.quantization import rank_by_sensitivity
from cmbn.engine.inference.loading import select_onnx_backend
from cmbn.engine.inference.onnx_graph import bypass_activation_rounding
from cmbn.models.io.checkpoint import Checkpoint, read_model, save_checkpoint
from cmbn.utils.images import read_image

from helpers import RECORDED


def list_int8_layers(path):
    """Return the indices of the layers whose convolution has an 8-bit weight."""
    graph = onnx.load(path).graph
    int8_names = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT8}
    dequantized = {node.output[0] for node in graph.node if node.input and node.input[0] in int8_names}
    convolutions = [node for node in graph.node if node.op_type == "Conv" and node.input[1] in dequantized]
    return [int(re.search(r"\d+", node.name)[0]) for node in convolutions]


@pytest.mark.parametrize("flags", [[], ["--batch", "3", "--nms"], ["--dynamic"]], ids=str)
def test_export_int8_prints_the_map50_that_both_backends_reach(trained, capsys, flags):
    assert (
        main(["export", f"--weights={trained.best}", "--out=x.onnx", "--int8", f"--data={trained.data}", *flags]) == 0
    )
    float_map50, int8_map50 = map(float, re.findall(r"0\.\d+", capsys.readouterr().out))
    assert float_map50 == pytest.approx(trained.map50, abs=1e-3)
    assert int8_map50 >= float_map50 - 0.011
    assert list_int8_layers("x.onnx")
    assert select_onnx_backend(onnx.load("x.onnx"), "auto") == "openvino"
    for backend, tolerance in {"onnxruntime": 1e-3, "openvino": 0.01}.items():
        detector = cmbn.load("x.onnx", backend=backend, device="cpu", precision="fp32")
        assert cmbn.evaluate(detector, trained.data).map50 == pytest.approx(int8_map50, abs=tolerance)


def test_bypass_activation_rounding_connects_mish_to_its_convolution(trained):
    def list_convolution_readers(model):
        outputs = {node.output[0] for node in model.graph.node if node.op_type == "Conv" and "layers.0" in node.name}
        return {node.op_type for node in model.graph.node if outputs & set(node.input)}

    model = onnx.load(cmbn.export_onnx(trained.best, "x.onnx", int8=True, data=trained.data))
    assert list_convolution_readers(model) == {"QuantizeLinear"}
    bypass_activation_rounding(model)
    assert list_convolution_readers(model) == {"QuantizeLinear", "Softplus", "Mul"}


@torch.no_grad()
def add_outlier_channel(model):
    """Make one channel of layer 0 a constant 1,000 that no weight reads. 8 bits cannot hold the others beside it."""
    first, second = (model.network.layers[index] for index in (0, 2))
    first.norm.bias[0] += 1000
    first.norm.weight[0] = 0
    second.conv.weight[:, 0] = 0
    return model


def test_rank_by_sensitivity_finds_layers_around_outlier(trained):
    model = add_outlier_channel(read_model(trained.best))
    images = cmbn.load(trained.best).preprocessor(read_image(trained.example))
    assert rank_by_sensitivity(model, [3, 2, 0], images)[-1] == 3


def test_export_int8_keeps_sensitive_layers_in_float(trained, tmp_path):
    save_checkpoint(path := tmp_path / "x.pt", Checkpoint(add_outlier_channel(read_model(trained.best))))
    exported = cmbn.export_onnx(path, int8=True, data=trained.data)
    assert list_int8_layers(exported) == [3]
    expected, actual = (cmbn.evaluate(cmbn.load(each, precision="fp32"), trained.data) for each in (path, exported))
    assert actual.map50 >= expected.map50 - 0.01


def test_export_int8_writes_nothing_if_no_layer_passes(trained, monkeypatch, tmp_path):
    monkeypatch.setattr("cmbn.engine.export.quantization.MAX_MAP50_LOSS", -1)
    with pytest.raises(cmbn.InputError, match="Omit --int8"):
        cmbn.export_onnx(trained.best, "x.onnx", int8=True, data=trained.data)
    assert not (tmp_path / "x.onnx").exists()


@pytest.mark.parametrize(
    "options",
    [{"int8": True}, {"data": "x"}, *({"int8": True, "data": "x"} | x for x in ({"half": True}, {"opset": 12}))],
)
def test_export_int8_rejects_conflicting_options(options):
    with pytest.raises(cmbn.InputError, match="--int8"):
        cmbn.export_onnx(RECORDED / "format-1/best.pt", **options)
