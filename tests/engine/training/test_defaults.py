"""The automatic settings of a run."""

from pathlib import Path

import numpy as np
import pytest

import cmbn
from cmbn.cfg import load_config
from cmbn.cfg.overrides import override_classes, override_heads, override_net
from cmbn.data.anchors import compute_mean_best_iou, compute_wh_iou
from cmbn.data.check import get_input_anchors, get_input_box_sizes
from cmbn.data.dataset import Sample
from cmbn.data.reader import read_dataset
from cmbn.engine.training.setup.defaults import TINY_CFG, get_default_epochs, refit_anchors, resolve_config
from cmbn.engine.training.setup.runtime import Runtime
from cmbn.models.io.checkpoint import Checkpoint, Model, save_checkpoint
from cmbn.models.io.darknet_weights import write_weights
from cmbn.models.io.weights_file import Header, WeightsFile

from helpers import build_initialized_network, get_shared_path


def make_samples(width, height, count=300):
    sizes = np.random.default_rng(0).uniform(0.5, 1.5, (count, 2)) * (width, height)
    return [Sample(Path("x.jpg"), np.float32([[0, 0.5, 0.5, *size]])) for size in sizes]


def test_default_epochs_fall_with_image_count():
    epochs = {images: get_default_epochs(images, False) for images in (300, 4800, 118_000)}
    assert epochs == {300: 300, 4800: 150, 118_000: 68}
    assert get_default_epochs(300, True) == 100


def test_refit_anchors_requires_poor_iou_and_enough_boxes():
    config = load_config(TINY_CFG)
    tall_boxes = make_samples(0.03, 0.6)
    refitted = refit_anchors(config, tall_boxes)
    before, after = (
        compute_mean_best_iou(get_input_box_sizes(config, tall_boxes), get_input_anchors(each))
        for each in (config, refitted)
    )
    assert before < 0.3 < 0.7 < after
    assert refit_anchors(config, tall_boxes[:20]) is config
    assert refit_anchors(refitted, tall_boxes) is refitted


@pytest.mark.parametrize("is_file", [False, True])
def test_default_length_applies_only_to_builtin_cfg(shapes_yaml, monkeypatch, is_file):
    started = []

    def record_settings(_, training):
        started.append(training.trainer.net)

    monkeypatch.setattr("cmbn.engine.training.setup.runtime.Runtime.run_training", record_settings)
    Path("own.cfg").write_text(load_config(TINY_CFG).text())
    cmbn.fit("own.cfg" if is_file else TINY_CFG, shapes_yaml, img_size=64)
    assert started[0].max_batches == (10_000 if is_file else -(-get_default_epochs(200, False) * 200 // 16))


def test_resolve_config_keeps_layers_of_darknet_weights():
    weights = get_shared_path("darknet/trained/yolo-fastest-1.1.weights")
    source = load_config(weights.with_suffix(".cfg"))
    tiny = load_config(TINY_CFG)
    config = resolve_config(None, weights)[1]
    assert [node.shape for node in config.nodes] == [node.shape for node in source.nodes]
    assert config.last_head.anchors == source.last_head.anchors
    assert (config.net.batch, config.net.adam, config.net.norm) == (tiny.net.batch, True, "cmbn")


def test_fit_fine_tunes_checkpoint_without_cfg(trained, shapes_yaml):
    assert cmbn.fit(data=shapes_yaml, weights=trained.best, iterations=4, workers=0).map50 > 0.7 * trained.map50


@pytest.fixture
def resolve_run_config(monkeypatch):
    """Return the config that `fit` would train with."""
    configs = []
    monkeypatch.setattr(Runtime, "run_training", lambda _, loop: configs.append(loop.trainer.network.config))

    def run_fit(*arguments, **options):
        cmbn.fit(*arguments, **options)
        return configs.pop()

    return run_fit


def save_tiny_checkpoint(config):
    network = build_initialized_network(override_classes(config, 3))
    save_checkpoint(Path("x.pt"), Checkpoint(Model(network, ("circle", "square", "triangle"), Header())))
    return Path("x.pt")


def get_head_anchors(config):
    return [[head.sizes[index] for index in head.anchor_mask] for head in config.heads.values()]


@pytest.mark.parametrize("cfg", [None, TINY_CFG])
def test_fine_tuning_keeps_task_settings(cfg):
    task = {"flip": 0, "hue": 0, "saturation": 1, "exposure": 1, "mosaic": 0, "letter_box": 1}
    source = override_heads(override_net(load_config(TINY_CFG), **task), jitter=0, resize=1)
    config = resolve_config(cfg, save_tiny_checkpoint(source))[1]
    assert {key: getattr(config.net, key) for key in task} == task
    assert (config.last_head.jitter, config.last_head.resize) == (0, 1)


@pytest.mark.parametrize("cfg", [None, TINY_CFG])
def test_trained_heads_keep_their_anchors(resolve_run_config, shapes_yaml, cfg):
    source = refit_anchors(load_config(TINY_CFG), make_samples(0.03, 0.6))
    config = resolve_run_config(cfg, shapes_yaml, weights=save_tiny_checkpoint(source), img_size=64)
    assert get_head_anchors(config) == get_head_anchors(source)


def test_backbone_gets_refitted_anchors(resolve_run_config):
    tiny = load_config(TINY_CFG)
    write_weights(build_initialized_network(tiny), Header(), Path("x.weights"))
    Path("x.conv.29").write_bytes(WeightsFile(Path("x.weights")).read_first_layers(tiny, 29))
    data = get_shared_path("datasets/bccd")
    config = resolve_run_config(data=data, weights="x.conv.29", img_size=64)
    sizes = get_input_box_sizes(config, read_dataset(data, "train", decode=False).splits["train"])
    before, after = (compute_mean_best_iou(sizes, np.concatenate(get_head_anchors(each))) for each in (tiny, config))
    assert before < 0.3 < 0.7 < after


@pytest.mark.parametrize("is_file", [False, True])
def test_every_box_is_assigned_to_a_predicted_anchor(resolve_run_config, is_file):
    Path("own.cfg").write_text(load_config(TINY_CFG).text())
    data = get_shared_path("datasets/bccd")
    config = resolve_run_config("own.cfg" if is_file else TINY_CFG, data, img_size=128)
    sizes = get_input_box_sizes(config, read_dataset(data, "train", decode=False).splits["train"])
    is_assigned = [
        np.isin(compute_wh_iou(sizes, np.float32(head.sizes)).argmax(0), head.anchor_mask)
        for head in config.heads.values()
    ]
    assert np.any(is_assigned, 0).all()
    assert get_head_anchors(config) == get_head_anchors(load_config(TINY_CFG))


def test_input_anchors_exclude_unused_anchor():
    assert get_input_anchors(load_config(TINY_CFG)).tolist() == [[23, 27], [37, 58], [81, 82], [135, 169], [344, 319]]
