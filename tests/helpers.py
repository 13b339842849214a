"""What several test files need."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import cmbn
from cmbn.cfg import parse_config
from cmbn.data.loader import MiniBatch
from cmbn.models.network import Network
from cmbn.utils.boxes import to_xyxy
from cmbn.utils.images import read_image

ROOT = Path(__file__).resolve().parents[1]
RECORDED = ROOT / "tests" / "recorded"
CPU = torch.device("cpu")

SMALL_CFG = """\
[net]
batch=4
subdivisions=2
width=64
height=64
max_batches=20
learning_rate=0.002
burn_in=2
policy=steps
steps=16,18
scales=.1,.1
hue=.1
saturation=1.5

[convolutional]
batch_normalize=2
filters=16
size=3
stride=2
pad=1
activation=mish

[maxpool]
size=2
stride=2

[convolutional]
batch_normalize=2
filters=32
size=3
stride=2
pad=1
activation=leaky

[convolutional]
batch_normalize=2
filters=32
size=3
pad=1
activation=leaky

[shortcut]
from=-2

[convolutional]
filters=16
size=1
activation=linear

[yolo]
mask=0,1
anchors=12,12, 24,24
num=2
classes=3
iou_loss=ciou
iou_normalizer=0.07
jitter=.1
nms_kind=greedynms
"""


def require_path(path, reason):
    """Skip without `path`, except in CI, where that would hide a check."""
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is absent: {reason}")
    return path


def get_shared_path(relative):
    return require_path(ROOT.parent / "shared" / relative, "it holds real data and Darknet's own files")


def make_small_config(text=SMALL_CFG):
    return parse_config(text, "small.cfg")


def build_initialized_network(config, seed=0):
    torch.manual_seed(seed)
    network = Network(config)
    network.initialize_weights()
    return network


def make_random_batch(net, seed=0):
    """One update's worth of noise, with three boxes in each image."""
    generator = torch.Generator().manual_seed(seed)
    batch = []
    for _ in range(net.subdivisions):
        images = torch.randint(256, (net.mini_batch, net.height, net.width, net.channels), generator=generator)
        targets = torch.zeros(net.mini_batch, 8, 5)
        targets[:, :3, 0] = torch.arange(3)
        targets[:, :3, 1:] = 0.2 + 0.4 * torch.rand(net.mini_batch, 3, 4, generator=generator)
        batch.append(MiniBatch(images.to(torch.uint8), targets))
    return batch


def assert_same_state(a, b):
    assert a.keys() == b.keys()
    assert [key for key in a if not torch.equal(a[key], b[key])] == []


def clone_state(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, encoding="utf-8", **options)


def assert_opencv_agrees(checkpoint, images, iou=1):
    """OpenCV 4 reads the export, and gives the same boxes and scores before suppression."""
    opencv = require_path(ROOT / ".opencv4", ".ci/run installs OpenCV 4 there")
    weights, cfg, _ = cmbn.export_darknet(checkpoint)
    detector = cmbn.load(checkpoint, device="cpu", precision="fp32")
    # Darknet's resize is not OpenCV's, so both get images that already have the network's size.
    sources, images = images, [Path(f"sized-{index}.png") for index in range(len(images))]
    for source, image in zip(sources, images, strict=True):
        cv2.imwrite(str(image), cv2.resize(read_image(source), (detector.width, detector.height)))
    environment = os.environ | {"PYTHONPATH": str(opencv)}
    script = ROOT / "tests" / "opencv_reader.py"
    found = json.loads(run_python(script, cfg, weights, detector.width, *images, env=environment, check=True).stdout)
    assert sum(map(len, found)) >= len(images)
    for image, rows in zip(images, found, strict=True):
        # OpenCV zeroes scores below 0.2. One within the tolerance of that may fall on either side.
        actual = detector.predict_batch([read_image(image)], conf=0.2 - 1e-3, iou=iou)[0]
        expected = np.float32([row for row in rows if row[4] > 0.2]).reshape(-1, 6)
        expected[:, :4] = to_xyxy(expected[:, :4])
        is_match, is_required = np.abs(actual[:, None] - expected).max(2) < 1e-3, actual[:, 4] > 0.2 + 1e-3
        assert is_required.sum() <= len(expected) <= len(actual)
        assert is_match.any(0).all()
        assert is_match[is_required].any(1).all()


def read_results(directory):
    return list(csv.DictReader((directory / "results.csv").read_text().splitlines()))
