"""Choosing a device and a precision, for GPUs that are described and not present."""

import pytest
import torch

from cmbn import InputError
from cmbn.engine.inference.detector import select_detection_precision
from cmbn.utils import devices

from helpers import CPU, SMALL_CFG, make_small_config


@pytest.fixture
def mock_gpu(monkeypatch):
    def install_gpu(capability):
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_device_name": "GTX",
            "get_device_capability": capability,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return install_gpu


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((5, 2), torch.float32), ((6, 1), torch.float32), ((7, 5), torch.float16), ((8, 6), torch.bfloat16)],
)
def test_select_precision_on_gpu_is_native(mock_gpu, capability, expected):
    mock_gpu(capability)
    assert devices.select_precision("auto", torch.device("cuda")) == expected


@pytest.mark.parametrize(
    ("name", "feature", "expected"),
    [
        ("AMD EPYC", "avx512_f", torch.float32),
        ("AMD EPYC", "avx512_bf16", torch.bfloat16),
        ("Intel Xeon", "avx512_bf16", torch.float32),
        ("Intel Xeon", "amx_bf16", torch.bfloat16),
    ],
)
def test_select_precision_on_cpu(monkeypatch, name, feature, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, feature: True})
    assert devices.select_precision("auto", CPU) == expected


def test_detection_precision_avoids_bfloat16(mock_gpu, monkeypatch):
    mock_gpu((8, 6))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    dense, grouped = make_small_config(), make_small_config(SMALL_CFG.replace("[shortcut]", "groups=2\n[shortcut]"))
    assert select_detection_precision("auto", torch.device("cuda"), dense) == torch.float16
    assert select_detection_precision("auto", CPU, dense) == torch.bfloat16
    assert select_detection_precision("auto", CPU, grouped) == torch.float32
    assert select_detection_precision("bf16", CPU, grouped) == torch.bfloat16


@pytest.mark.parametrize(
    ("capability", "advice"), [((6, 1), "the CUDA 12.6 build"), ((12, 0), "the build for the newest")]
)
def test_select_device_names_the_build_for_an_unsupported_gpu(mock_gpu, monkeypatch, capability, advice):
    def raise_no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore")

    mock_gpu(capability)
    monkeypatch.setattr(torch, "ones", raise_no_kernel)
    with pytest.raises(InputError, match=f"cannot drive the GTX .*no kernel image.*\nInstall {advice}"):
        devices.select_device("auto")


def test_select_device_names_the_build_for_a_cpu_only_torch(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    assert devices.select_device("auto") == CPU
    assert "Install a CUDA build" in capsys.readouterr().err
    with pytest.raises(InputError, match="Install a CUDA build"):
        devices.select_device("0")


@pytest.mark.parametrize(("name", "message"), [("gpu", "expected auto"), ("cuda:1", "numbered 0 to 0")])
def test_select_device_rejects_bad_names(mock_gpu, name, message):
    mock_gpu((8, 6))
    with pytest.raises(InputError, match=message):
        devices.select_device(name)
