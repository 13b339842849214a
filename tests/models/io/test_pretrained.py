"""Initializing a network from pretrained weights."""

import struct
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from cmbn.cfg.overrides import override_classes
from cmbn.models.io.checkpoint import Checkpoint, Model, read_model, save_checkpoint
from cmbn.models.io.darknet_weights import write_weights
from cmbn.models.io.pretrained import initialize_network, read_pretrained
from cmbn.models.io.weights_file import Header, WeightsFile

from helpers import SMALL_CFG, assert_same_state, build_initialized_network, make_small_config

NAMES = ("cat", "dog", "bird")


def compute_class_scores(network):
    images = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    logits = network.eval()(images)[0]
    return network.heads[0].decode_boxes(logits, 64, 64), network.heads[0].compute_class_scores(logits)


@pytest.mark.parametrize("kind", ["yolo", "Gaussian_yolo"])
@pytest.mark.parametrize("file_name", ["model.pt", "model.weights"])
@pytest.mark.parametrize("names", [("Bird", "cat", "dog"), ("dog",), ("fish", "bird", "horse", "cat")])
def test_head_rows_follow_class_names(kind, file_name, names):
    config = override_classes(make_small_config(SMALL_CFG.replace("[yolo]", f"[{kind}]")), len(NAMES))
    source = build_initialized_network(config, seed=1)
    if file_name == "model.pt":
        save_checkpoint(Path(file_name), Checkpoint(Model(source, NAMES, Header())))
    else:
        write_weights(source, Header(), Path(file_name))
        Path("model.names").write_text("\n".join(NAMES))
    config = override_classes(config, len(names))
    network = initialize_network(config, read_pretrained(Path(file_name), config, len(NAMES)), names)
    boxes, scores = compute_class_scores(network)
    source_boxes, source_scores = compute_class_scores(source)
    assert_close(boxes, source_boxes)
    for index, name in enumerate(names):
        sources = [NAMES[old] for old in range(3) if torch.allclose(scores[..., index], source_scores[..., old])]
        assert sources == ([name.lower()] if name.lower() in NAMES else [])


@pytest.mark.parametrize("header", [struct.pack("<5i", 0, 0, 0, 640, 0), struct.pack("<4i", 0, 0, 0, 640)])
def test_version_zero_header_is_read_at_either_size(small_cfg, header):
    network = build_initialized_network(make_small_config())
    write_weights(network, Header(), Path("standard.weights"))
    Path("zero.weights").write_bytes(header + Path("standard.weights").read_bytes()[20:])
    actual, expected = (read_model(f"{name}.weights", small_cfg) for name in ("zero", "standard"))
    assert_same_state(actual.network.state_dict(), expected.network.state_dict())
    assert actual.header.seen == 640
    assert WeightsFile(Path("zero.weights")).infer_class_count(override_classes(network.config, 80)) == 3
