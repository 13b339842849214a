"""Augmentation and loading."""

import itertools

import cv2
import numpy as np
import pytest
import torch

from cmbn import InputError
from cmbn.cfg.overrides import override_heads, override_net, override_size
from cmbn.data.augment import Augmentation
from cmbn.data.dataset import Sample
from cmbn.data.loader import TrainingDataset, iter_batches
from cmbn.data.multiscale import get_input_size
from cmbn.data.reader import read_dataset
from cmbn.utils.boxes import to_xyxy

from helpers import make_small_config


@pytest.fixture
def color_samples(tmp_path):
    """Black images of different sizes, each with one labeled rectangle in the color channel of its class."""
    rng = np.random.default_rng(0)
    samples = []
    for index in range(6):
        height, width = rng.integers(150, 300, 2)
        left, top, w, h = (rng.uniform((0.05, 0.05, 0.2, 0.2), 0.45) * ([width, height] * 2)).astype(int)
        image = np.zeros((height, width, 3), np.uint8)
        image[top : top + h, left : left + w, 2 - index % 3] = 255
        cv2.imwrite(str(tmp_path / f"{index}.png"), image)
        row = [index % 3, (left + w / 2) / width, (top + h / 2) / height, w / width, h / height]
        samples.append(Sample(tmp_path / f"{index}.png", np.float32([row])))
    return samples


GEOMETRY = {
    "jitter": (0, 0.3),
    "resize": (1, 1.5),
    "flip": (False, True),
    "letter_box": (False, True),
    "mixing": (None, "mosaic", "mixup"),
}
APPEARANCE = {"hue": (0, 0.02), "saturation": (1, 1.1), "exposure": (1, 1.1), "blur": (0, 5), "gaussian_noise": (0, 6)}


def list_combinations(axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


ORIENTATION = {"flip_vertical": (False, True), "rotate90": (False, True), "mixing": (None, "mixup")}


@pytest.mark.parametrize("geometry", list_combinations(GEOMETRY) + list_combinations(ORIENTATION)[2:], ids=str)
def test_augment_sample_keeps_boxes_on_their_objects(color_samples, geometry):
    rng = np.random.default_rng(1)
    canvas = np.empty((96, 128, 3), np.uint8)
    max_box_count = 0
    for sample, appearance in zip(itertools.cycle(color_samples), list_combinations(APPEARANCE)):
        labels = Augmentation(**geometry, **appearance).augment_sample(canvas, sample, color_samples, rng)
        expected = np.zeros_like(canvas)
        for class_id, box in zip(labels[:, 0], to_xyxy(labels[:, 1:]) * [128, 96, 128, 96], strict=True):
            left, top, right, bottom = box.round().astype(int)
            expected[top:bottom, left:right, int(class_id)] = 255
        # Only thin regions may differ: rounding at an edge, or a box that was cropped below the minimum size.
        # A rectangle shows as its channel's excess over the minimum channel, even after blending.
        chroma = canvas - canvas.min(2, keepdims=True)
        mismatch = ((chroma > (62 if geometry["mixing"] == "mixup" else 127)) != (expected > 0)).astype(np.uint8)
        side = 6 if appearance["blur"] else 3  # Blurring the background spreads a rectangle into it.
        assert not cv2.erode(mismatch, np.ones((side, side)), borderValue=(0, 0, 0)).any(), appearance
        max_box_count = max(max_box_count, len(labels))
    assert (max_box_count > 1) == bool(geometry["mixing"])


@pytest.mark.parametrize(
    ("keys", "expected"), [({}, 1), ({"flip_vertical": 1}, 2), ({"rotate90": 1}, 4), ({"rotate90": 1, "flip": 1}, 8)]
)
def test_orientation_keys_give_distinct_orientations(color_samples, keys, expected):
    config = override_heads(override_net(make_small_config(), **{"flip": 0} | keys), jitter=0)
    augmentation = Augmentation.from_config(config)
    canvas = np.empty((64, 64, 3), np.uint8)
    rng = np.random.default_rng(0)
    boxes = {tuple(augmentation.augment_sample(canvas, color_samples[0], [], rng)[0].round(3)) for _ in range(60)}
    assert len(boxes) == expected


def test_letterbox_keeps_aspect_ratio_and_pads_with_gray(color_samples):
    canvas = np.empty((64, 256, 3), np.uint8)
    height, width, _ = cv2.imread(str(color_samples[0].image)).shape
    labels = Augmentation(letter_box=True, exposure=2).augment_sample(
        canvas, color_samples[0], color_samples, np.random.default_rng(0)
    )
    np.testing.assert_allclose(
        labels[0, 3:] * (256, 64), color_samples[0].labels[0, 3:] * (width, height) * 64 / height, 1e-5
    )
    assert (canvas[:, :40] == 128).all()


def test_add_noise_has_zero_mean():
    rng = np.random.default_rng(0)
    image = np.full((200, 200, 3), 100, np.uint8)
    outputs = np.stack([Augmentation(gaussian_noise=10).add_noise(image, rng) for _ in range(40)]).reshape(40, -1, 3)
    assert set(outputs.std(1).round().flat) == {0, 10}
    assert np.abs(outputs.mean(1) - 100).max() < 0.3


def test_apply_blur_at_level_1_preserves_boxes():
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(200, 200, 3), dtype=np.uint8)
    outputs = np.stack([Augmentation(blur=1).apply_blur(image, np.float32([[50, 60, 90, 80]]), rng) for _ in range(9)])
    assert (outputs[:, 60:80, 50:90] == image[60:80, 50:90]).all()
    assert {bool(item[:50].std() < 20) for item in outputs} == {False, True}


def test_augment_sample_without_options_equals_opencv_resize(color_samples):
    canvas = np.empty((64, 96, 3), np.uint8)
    labels = Augmentation().augment_sample(canvas, color_samples[0], color_samples, np.random.default_rng(0))
    expected = cv2.resize(cv2.imread(str(color_samples[0].image)), (96, 64))[..., ::-1]
    assert np.abs(canvas.astype(int) - expected).max() <= 8
    np.testing.assert_allclose(labels, color_samples[0].labels, atol=1e-6)


def test_augment_hsv_spans_the_configured_ranges():
    augmentation = Augmentation(hue=0.1, saturation=1.5, exposure=1.5)
    rng = np.random.default_rng(0)
    red = cv2.cvtColor(np.uint8([[[0, 120, 120]]]), cv2.COLOR_HSV2BGR)
    outputs = np.concatenate([augmentation.augment_hsv(red, rng) for _ in range(500)])
    hsv = cv2.cvtColor(outputs, cv2.COLOR_RGB2HSV)[:, 0].astype(int)
    hsv[:, 0] = (hsv[:, 0] + 90) % 180 - 90
    np.testing.assert_allclose([hsv.min(0), hsv.max(0)], [[-18, 80, 80], [18, 180, 180]], atol=4)


def test_iter_batches_depends_only_on_the_seed(shapes_yaml):
    samples = read_dataset(shapes_yaml, "train").splits["train"]

    def load_batches(seed, done, workers):
        source = TrainingDataset(samples, override_net(make_small_config(), mosaic=1), seed)
        return torch.cat(
            [part.flatten() for batch in iter_batches(source, done, workers, False) for item in batch for part in item]
        )

    complete, tail = load_batches(0, 0, 0), load_batches(0, 15, 2)
    assert torch.equal(complete[-len(tail) :], tail)
    assert not torch.equal(load_batches(1, 15, 0)[:1000], tail[:1000])


def test_training_dataset_yields_every_box_once_per_epoch(color_samples):
    dense_samples = [Sample(item.image, item.labels.repeat(300 + index, 0)) for index, item in enumerate(color_samples)]
    source = TrainingDataset(dense_samples, override_heads(make_small_config(), jitter=0), 0)
    counts = torch.cat([(source[index].targets[..., 3] > 0).sum(1) for index in range(3)])
    assert sorted(counts.tolist()) == list(range(300, 306))


def test_get_input_size_spans_darknet_range():
    config = override_net(override_heads(override_size(make_small_config(), 416), random=1), max_batches=5000)
    sides = [get_input_size(config, 0, iteration)[0] for iteration in range(0, 5000, 10)]
    assert set(sides) == set(range(320, 609, 32))
    assert sides[0] == sides[-1] == 608


def test_iter_batches_raises_input_error_for_deleted_image(color_samples):
    color_samples[0].image.unlink()
    with pytest.raises(InputError, match=r"^\S+0\.png: No such file or directory\.$"):
        list(iter_batches(TrainingDataset(color_samples, make_small_config(), 0), 0, 1, False))
