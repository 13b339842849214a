"""The training loader: progressive resizing, mix candidates, ordering and the image cache."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from cmbn.cfg.overrides import override_net, override_size
from cmbn.data import cache
from cmbn.data.loader import MAX_UNPOOLED_SAMPLES, TrainingDataset
from cmbn.data.multiscale import compute_mean_area
from cmbn.data.reader import read_dataset

from helpers import make_small_config


def make_dataset(data, config=None, **keys):
    return TrainingDataset(
        read_dataset(data, "train", decode=False).splits["train"],
        override_net(config or make_small_config(), **keys),
        0,
    )


def test_progressive_resize_reaches_full_size_at_75_percent(shapes_yaml):
    dataset = make_dataset(shapes_yaml, override_size(make_small_config(), (400, 200)), grow_from=0.5)
    heights, widths = np.transpose([dataset[2 * update].images.shape[1:3] for update in range(20)])
    assert (widths[0], heights[0]) == (200, 160)
    assert (np.diff(widths) >= 0).all()
    assert widths[14] < 400
    assert set(zip(widths[15:], heights[15:], strict=True)) == {(400, 200)}
    assert compute_mean_area(dataset.config, range(20)) == pytest.approx((widths * heights).mean() / (400 * 200))


def test_mix_candidates_are_small_pools_that_cover_the_dataset(shapes_yaml):
    dataset = make_dataset(shapes_yaml)
    dataset.samples = [replace(dataset.samples[0], image=Path(str(index))) for index in range(MAX_UNPOOLED_SAMPLES + 1)]
    pools = [{sample.image for sample in dataset.get_mix_candidates(position)} for position in range(0, 100_000, 250)]
    assert max(map(len, pools)) <= 32
    assert len(set().union(*pools)) == len(dataset.samples)


def test_image_cache_downscales_large_images_within_its_byte_limit(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2 * 4 * 1000 * 1000)
    images = cache.ImageCache(320, worker_count=2)
    for shape, expected in {(600, 900): (600, 900), (1280, 1920): (640, 960), (640, 4000): (640, 4000)}.items():
        cv2.imwrite(str(path := Path(f"{shape[0]}.png")), np.zeros((*shape, 3), np.uint8))
        assert images[path].shape[:2] == expected
    assert list(images) == [Path("1280.png")]
