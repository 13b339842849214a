"""Training on tiles."""

from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from cmbn import InputError
from cmbn.cfg.overrides import override_heads, override_input, override_net, override_training_input
from cmbn.data.check import find_dataset_warnings, get_input_box_sizes
from cmbn.data.dataset import DatasetSplits, Sample
from cmbn.data.loader import TrainingDataset
from cmbn.utils.boxes import to_xyxy
from cmbn.utils.images import read_image

from helpers import make_small_config

SQUARE_SIDE = 12


def write_sample(name, width, height):
    """Write a black image with a white square in every 48 by 48 pixels."""
    image = np.zeros((height, width, 3), np.uint8)
    labels = []
    for top in range(10, height - SQUARE_SIDE, 48):
        for left in range(10, width - SQUARE_SIDE, 48):
            image[top : top + SQUARE_SIDE, left : left + SQUARE_SIDE] = 255
            labels.append([0, left + SQUARE_SIDE / 2, top + SQUARE_SIDE / 2, SQUARE_SIDE, SQUARE_SIDE])
    cv2.imwrite(name, image)
    return Sample(Path(name), np.float32(np.array(labels) / (1, width, height, width, height)))


def make_tiled_config(**keys):
    return override_heads(override_net(make_small_config(), tile_size=64, hue=0, saturation=1, **keys), jitter=0)


@pytest.mark.parametrize("keys", [{}, {"mosaic": 1}, {"letter_box": 1}], ids=str)
@pytest.mark.parametrize("size", [(1400, 900), (200, 40)])
def test_training_tiles_keep_resolution_and_label_all_squares(size, keys):
    dataset = TrainingDataset([write_sample("a.png", *size)], make_tiled_config(**keys), seed=0)
    sides = []
    for index in range(20):
        for image, targets in zip(*(tensor.numpy() for tensor in dataset[index]), strict=True):
            is_white = image[..., 0] > 200
            for left, top, right, bottom in (to_xyxy(targets[targets[:, 3] > 0, 1:]) * 64).round().astype(int):
                assert is_white[top + 1 : bottom - 1, left + 1 : right - 1].all()
                is_white[top:bottom, left:right] = False
                sides.append(right - left)
            assert is_white.sum() <= 4 * SQUARE_SIDE  # Boxes that are cropped to under 2 pixels are dropped.
    assert np.median(sides) == SQUARE_SIDE


def test_tile_epoch_samples_images_by_area():
    samples = [write_sample("a.png", 256, 192), write_sample("b.png", 128, 64), write_sample("c.png", 30, 30)]
    dataset = TrainingDataset(samples, make_tiled_config(), seed=0)
    assert Counter(sample.image.stem for sample in dataset.get_samples(15, 15)) == {"a": 12, "b": 2, "c": 1}


def test_tile_epoch_decodes_each_image_once(monkeypatch):
    decoded = []
    monkeypatch.setattr("cmbn.data.cache.read_image", lambda path: decoded.append(path) or read_image(path))
    monkeypatch.setattr("cmbn.data.cache.MAX_CACHE_BYTES", 0)
    monkeypatch.setattr("cmbn.data.tiles.MAX_GROUP_PIXELS", 2 * 256 * 256)
    samples = [write_sample(f"{index}.png", 256, 256) for index in range(6)]
    dataset = TrainingDataset(samples, make_tiled_config(mosaic=1), seed=0)
    for index in range(6 * 16 // 2):
        dataset[index]
    assert sorted(decoded) == [sample.image for sample in samples]


def test_input_box_sizes_follow_tile_size():
    config = override_input(make_small_config(), 64, tile_size=128)
    np.testing.assert_allclose(get_input_box_sizes(config, [write_sample("a.png", 500, 300)]), 6, rtol=1e-5)


@pytest.mark.parametrize(("side", "tile_size", "expected"), [(640, None, True), (640, 64, False), (64, None, False)])
def test_dataset_warnings_suggest_tiles_for_shrunken_boxes(side, tile_size, expected):
    dataset = DatasetSplits(("a",), {"train": [write_sample("a.png", side, side)]})
    warnings = find_dataset_warnings(dataset, override_input(make_small_config(), None, tile_size))
    assert any("--tile-size 64" in warning for warning in warnings) == expected


@pytest.mark.parametrize(
    ("override", "stored", "size", "tile_size", "expected"),
    [
        (override_training_input, None, None, (130, 96), ((130, 96), 128, 96)),
        (override_training_input, None, 32, 128, ((128, 128), 32, 32)),
        (override_input, None, None, 128, ((128, 128), 64, 64)),
        (override_input, 128, None, 256, ((256, 256), 128, 128)),
        (override_input, 128, None, None, ((128, 128), 64, 64)),
        (override_input, 128, None, (0, 0), (None, 64, 64)),
    ],
)
def test_tile_size_override_sets_input_size(override, stored, size, tile_size, expected):
    net = override(override_net(make_small_config(), tile_size=stored), size, tile_size).net
    assert (net.tile_size, net.width, net.height) == expected


@pytest.mark.parametrize(("tile_size", "overlap"), [(None, 0.2), (64, 0.9), (-5, None), (8, None)])
def test_override_input_rejects_invalid_tiles(tile_size, overlap):
    with pytest.raises(InputError, match="tile"):
        override_input(make_small_config(), None, tile_size, overlap)
