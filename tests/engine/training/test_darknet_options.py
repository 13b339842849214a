"""The rest of Darknet's recipe: other heads and inputs, EMA, freezing, DropBlock and self-adversarial training."""

import copy
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import cmbn
from cmbn.cfg.layers import Dropout
from cmbn.cfg.overrides import override_net, rescale_schedule
from cmbn.engine.optim.schedule import Schedule
from cmbn.engine.training import adversarial
from cmbn.engine.training.trainer import Trainer
from cmbn.models.dropblock import DropBlock

from helpers import (
    CPU,
    SMALL_CFG,
    assert_opencv_agrees,
    assert_same_state,
    build_initialized_network,
    clone_state,
    make_random_batch,
    make_small_config,
)

BODY = SMALL_CFG.partition("[yolo]")[0].replace("learning_rate=0.002", "learning_rate=0.004\nadam=1")
YOLO = "[yolo]" + SMALL_CFG.partition("[yolo]")[2]
VARIANTS = {
    "new_coords": BODY.replace("=linear", "=logistic") + YOLO + "new_coords=1\nscale_x_y=2\niou_thresh=.2",
    "gaussian": BODY + YOLO.replace("yolo", "Gaussian_yolo").replace("ciou", "giou"),
    "region": BODY + "[region]\nanchors=1.5,1.5,3,3\nnum=2\nsoftmax=1\nbias_match=1\nobject_scale=5\njitter=.1",
    "gray letterbox": (BODY + YOLO).replace("width=64", "width=96\nchannels=1\nletter_box=1\nmosaic=1"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_option_learns_and_its_export_detects_the_same(name, shapes_yaml, monkeypatch):
    monkeypatch.setattr("cmbn.engine.training.callbacks.run_directory.VALIDATION_COUNT", 1)
    Path("x.cfg").write_text(VARIANTS[name])
    run = cmbn.fit("x.cfg", shapes_yaml, iterations=500, subdivisions=1, workers=0, precision="fp32")
    assert run.map50 > 0.2
    actual, exported = (cmbn.load(each, precision="fp32") for each in (run.best, cmbn.export_darknet(run.best)[0]))
    assert torch.equal(actual(run.example, 0.05).xyxy, exported(run.example, 0.05).xyxy)
    if name in ("new_coords", "region"):
        # OpenCV's [region] does its own suppression.
        assert_opencv_agrees(run.best, sorted(run.example.parent.iterdir()), iou=0.4 if name == "region" else 1)


def test_letterbox_matches_manual_padding(trained):
    plain, boxing = (cmbn.load(trained.best, precision="fp32") for _ in range(2))
    boxing.preprocessor.letter_box, image = True, cv2.imread(str(trained.example))[:, 8:55]
    padded = cv2.copyMakeBorder(image, 0, 0, 8, 9, cv2.BORDER_CONSTANT, value=(128,) * 3)
    assert_close(boxing.preprocessor(image), plain.preprocessor(padded), rtol=0, atol=0.002)
    assert_close(
        boxing(image, 0.05).xyxy[0], plain(padded, 0.05).xyxy[0] - torch.tensor([8, 0, 8, 0]), rtol=0, atol=0.1
    )


def test_ema_follows_the_weights_and_replaces_them_before_freezing(monkeypatch):
    monkeypatch.setattr("cmbn.cfg.net.EMA_ENDS_BEFORE", 5)
    config = override_net(make_small_config(), ema_alpha=0.8)
    trainer = Trainer(build_initialized_network(config), CPU, torch.float32)
    for iteration in range(1, 16):
        trainer.train_step(iteration, make_random_batch(config.net, iteration))
        live = torch.cat([value.detach().flatten() for value in trainer.network.parameters()])
        if iteration == 10:
            expected = live
        elif 10 < iteration < 15:
            expected = 0.8 * expected + 0.2 * live
            assert not torch.allclose(live, expected)
        if iteration == 12:
            resumed = Trainer(copy.deepcopy(trainer.network), CPU, torch.float32)
            resumed.load_state_dict(copy.deepcopy(trainer.state_dict()))
            trainer = resumed
    assert_close(live, expected)
    assert (
        Schedule(rescale_schedule(config, 500).net).freeze_start_iteration
        > 500
        > Schedule(rescale_schedule(make_small_config(), 500).net).freeze_start_iteration
    )


def make_stopbackward_config(until):
    return make_small_config(SMALL_CFG.replace("activation=leaky", f"activation=leaky\nstopbackward={until}", 1))


@pytest.mark.parametrize("until", [1, 11])
def test_stopbackward_freezes_its_layer_and_all_before_it(until):
    trainer = Trainer(build_initialized_network(make_stopbackward_config(until)), CPU, torch.float32)

    def list_changes(iteration):
        before = clone_state(trainer.network)
        trainer.train_step(iteration, make_random_batch(trainer.net))
        after = trainer.network.state_dict()
        names = ("0.conv.weight", "0.norm.running_mean", "2.conv.weight", "2.norm.running_mean", "5.conv.weight")
        return [not torch.equal(before[f"layers.{name}"], after[f"layers.{name}"]) for name in names]

    assert list_changes(10) == [False, until > 1, False, True, True]
    assert list_changes(11) == [until > 1, until > 1, until > 1, True, True]
    assert rescale_schedule(trainer.network.config, 200).nodes[2].layer.stopbackward == (1 if until == 1 else 110)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL_CFG.replace("=linear", "=linear\nstopbackward=1"), "nothing to train"),
        (SMALL_CFG + "counters_per_class=1,2", "one count for each of 3"),
        (VARIANTS["region"].replace("[net]", "[net]\nadversarial_lr=.1"), r"not \[region\]"),
    ],
)
def test_check_trainable_rejects_conflicting_keys(text, message):
    with pytest.raises(cmbn.InputError, match=message):
        make_small_config(text).check_trainable()


@pytest.mark.parametrize(("progress", "side"), [(0.45, 2), (0.85, 4), (1, 4)])
def test_dropblock_zeroes_one_growing_square_and_keeps_the_mean(progress, side):
    torch.manual_seed(0)
    layer, x = DropBlock(Dropout(dropblock=True, probability=0.1, dropblock_size_rel=0.5)), torch.ones(8, 500, 8, 10)
    layer.progress = progress
    zeros = (output := layer(x)) == 0
    assert set(zeros.sum((2, 3)).unique().tolist()) == {0, side**2}
    assert zeros.any(2).sum(2).max() == zeros.any(3).sum(2).max() == side
    seeds = min(progress / 0.85, 1) * 0.1 / side**2
    assert zeros.any((2, 3)).float().mean() == pytest.approx(1 - (1 - seeds) ** 80, abs=0.03)
    assert_close(output.mean((1, 2, 3)), torch.ones(8))
    assert layer.eval()(x) is x


def test_adversarial_pass_hides_objects_and_changes_nothing_else(trained):
    detector = cmbn.load(trained.best, precision="fp32")
    trainer, image = (
        Trainer(detector.backend.model.network, CPU, torch.float32),
        detector.preprocessor(cv2.imread(str(trained.example))),
    )
    before = clone_state(trainer.network)
    perturbed = adversarial.perturb_images(trainer.network, image, torch.float32, 0.01)
    assert (
        detector.backend.compute_logits(perturbed)[0][..., 4].max()
        < detector.backend.compute_logits(image)[0][..., 4].max()
    )
    assert 0 <= perturbed.min() <= perturbed.max() <= 1
    assert_same_state(clone_state(trainer.network), before)
    assert trainer.network.training
    assert all(parameter.grad is None for parameter in trainer.network.parameters())


def test_adversarial_pass_takes_half_of_the_mini_batches_after_warmup(monkeypatch):
    rates, trainer = (
        [],
        Trainer(build_initialized_network(override_net(make_small_config(), adversarial_lr=0.2)), CPU, torch.float32),
    )
    monkeypatch.setattr(
        "cmbn.engine.training.step.perturb_images", lambda _, images, __, rate: rates.append(rate) or images
    )
    for iteration in [2, 10] * 20:
        trainer.train_step(iteration, make_random_batch(trainer.net))
    assert set(rates) == {0.1}
    assert 10 < len(rates) < 30


def test_learning_rate_follows_sigmoid_and_random_policies():
    def get_learning_rate(iteration, **keys):
        return Schedule(override_net(make_small_config(), **keys).net).get_learning_rate(iteration) / 0.002

    assert get_learning_rate(12, policy="sigmoid", step=10, gamma=0.5) == pytest.approx(1 / (1 + np.e))
    assert get_learning_rate(10**6, policy="sigmoid") == 0
    assert np.mean([get_learning_rate(n, policy="random", power=2) for n in range(2, 300)]) == pytest.approx(
        1 / 3, abs=0.05
    )


@pytest.mark.parametrize(
    ("keys", "mixing"),
    [
        ({"mixup": 1}, "mixup"),
        ({"mixup": 3}, "mosaic"),
        ({"mixup": 1, "cutmix": 1}, None),
        ({"mixup": 1, "mosaic": 1}, "mosaic"),
    ],
)
def test_mixing_keys_resolve_as_in_darknet(keys, mixing):
    assert override_net(make_small_config(), **keys).net.mixing == mixing


@pytest.mark.parametrize(("batch", "start"), [(64, 801), (16, 801), (4, 855), (1, 1080)])
def test_freezing_waits_for_running_statistics_at_small_batches(batch, start):
    assert (
        Schedule(override_net(rescale_schedule(make_small_config(), 1000), batch=batch).net).freeze_start_iteration
        == start
    )
