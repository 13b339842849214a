"""Reading and writing Darknet's .weights files."""

import struct

import numpy as np
import pytest
import torch

import cmbn
from cmbn.cfg import load_config
from cmbn.cfg.overrides import override_classes
from cmbn.models.io.darknet_weights import iter_weight_tensors, load_weights, write_weights
from cmbn.models.io.pretrained import build_network
from cmbn.models.io.weights_file import Header, WeightsFile
from cmbn.models.network import Network

from helpers import (
    build_initialized_network,
    get_shared_path,
    make_small_config,
)


@pytest.mark.parametrize("name", ["yolo-fastest-1.1", "yoloface-500k-v2"])
def test_export_darknet_reproduces_trained_files(name):
    source = get_shared_path(f"darknet/trained/{name}.weights")
    assert cmbn.export_darknet(source, "out.weights")[0].read_bytes() == source.read_bytes()


@pytest.fixture
def small_weights(tmp_path):
    write_weights(build_initialized_network(make_small_config(), seed=1), Header(seen=77), tmp_path / "small.weights")
    return tmp_path / "small.weights"


def test_export_darknet_preserves_16_byte_header(small_weights, small_cfg):
    content = struct.pack("<4i", 0, 1, 0, 1234) + small_weights.read_bytes()[20:]
    small_weights.write_bytes(content)
    assert cmbn.export_darknet(small_weights, "out.weights", cfg=small_cfg)[0].read_bytes() == content


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda data: data[:-40], r"ends inside layer 5\. It has 60,\d+ bytes; the cfg needs 60,\d+"),
        (lambda data: data + b"1234", "bytes left over"),
        (lambda data: data[:-4] + struct.pack("<f", np.nan), "layer 5 holds NaN"),
        (lambda data: data[: 20 + 4 * 16 * (27 + 4)], "holds only the first 2 of 7 layers"),
        (lambda data: data[:20] + data[148:] + data[20:148], "negative variance"),
        (lambda data: b"", "neither a Darknet"),
        (lambda data: b"\xff\xd8\xff\xe0" * 100, "neither a Darknet"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    ],
)
def test_load_rejects_corrupt_weights(small_weights, small_cfg, corrupt_bytes, message):
    small_weights.write_bytes(corrupt_bytes(small_weights.read_bytes()))
    with pytest.raises(cmbn.InputError, match=message):
        cmbn.load(small_weights, small_cfg)


def list_loaded_layers(network, source):
    pairs = zip(iter_weight_tensors(network), iter_weight_tensors(source), strict=True)
    return [index for (index, name, a), (_, _, b) in pairs if name == "conv.weight" and torch.equal(a, b)]


def test_build_network_loads_backbone_file(tmp_path, capsys):
    source = build_initialized_network(load_config("yolov4-tiny-cmbn.cfg"), seed=1)
    path = tmp_path / "yolov4-tiny.conv.29"
    write_weights(source, Header(), path)
    path.write_bytes(path.read_bytes()[:19_789_716])
    network = build_network(override_classes(source.config, 2), 80, path)
    assert list_loaded_layers(network, source) == [index for index in source.convolutions if index < 29]
    assert "loaded 29 of 38 layers" in capsys.readouterr().err


@pytest.mark.parametrize("cfg_class_count", [2, 80])
def test_build_network_reinitializes_heads_for_other_class_count(tmp_path, cfg_class_count):
    source = build_initialized_network(load_config("yolov4-tiny-cmbn.cfg"), seed=1)
    path = tmp_path / "coco.weights"
    write_weights(source, Header(seen=10**6), path)
    config = override_classes(source.config, 2)
    network = build_network(config, cfg_class_count, path)
    assert list_loaded_layers(network, source) == [index for index in source.convolutions if index not in (29, 36)]
    with pytest.raises(cmbn.InputError, match="It fits classes=80"):
        load_weights(WeightsFile(path), Network(config))
