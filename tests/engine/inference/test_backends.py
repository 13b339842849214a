"""ONNX Runtime's device, with a mock of a CUDA build."""

import pytest
import torch

import cmbn
from cmbn.utils.extras import import_extra

from helpers import RECORDED

MODEL = RECORDED / "format-1/model.onnx"


@pytest.fixture
def requested_providers(monkeypatch):
    """Mock a GPU and a runtime that lists CUDA but creates CPU sessions, as it does without the CUDA libraries."""
    runtime = import_extra("onnxruntime", "onnx")
    requested = []

    def create_session(graph, options, providers, original=runtime.InferenceSession):
        requested.extend(providers)
        return original(graph, options, ["CPUExecutionProvider"])

    monkeypatch.setattr(runtime, "InferenceSession", create_session)
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    monkeypatch.setattr("cmbn.engine.inference.backends.select_device", lambda name: torch.device("cuda", 1))
    return requested


@pytest.mark.parametrize("device", ["cuda", "1"])
def test_onnxruntime_rejects_cpu_fallback_when_cuda_is_requested(requested_providers, device):
    with pytest.raises(cmbn.InputError, match=r"could not initialize CUDA.*onnxruntime-gpu\[cuda\]"):
        cmbn.load(MODEL, device=device)


def test_onnxruntime_reports_cpu_fallback_of_auto_device(requested_providers, capsys):
    cmbn.load(MODEL)
    assert "Using the CPU" in capsys.readouterr().err


def test_onnxruntime_fp32_disables_tf32(requested_providers):
    cmbn.load(MODEL, precision="fp32")
    assert requested_providers[0] == ("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})


def test_onnxruntime_cpu_build_rejects_cuda(monkeypatch):
    monkeypatch.setattr(
        import_extra("onnxruntime", "onnx"), "get_available_providers", lambda: ["CPUExecutionProvider"]
    )
    with pytest.raises(cmbn.InputError, match="has no CUDA"):
        cmbn.load(MODEL, device="cuda")
