"""`--lr`, `--freeze` and `--set`."""

from pathlib import Path

import pytest
import torch

import cmbn
from cmbn.__main__ import main
from cmbn.cfg import load_config
from cmbn.engine.training.setup.defaults import FULL_CFG, TINY_CFG, resolve_config
from cmbn.engine.training.setup.overrides import Overrides, count_backbone_layers, freeze_layers
from cmbn.engine.training.setup.runtime import open_runtime
from cmbn.engine.training.setup.settings import resolve_settings
from cmbn.models.io.checkpoint import read_model


def resolve_run_config(data, values=None, **arguments):
    with open_runtime("cpu", "fp32", False) as runtime:
        return resolve_settings(TINY_CFG, data, None, Overrides(**arguments), values or {}, runtime).config


def list_changes(before, after):
    pairs = zip(before.sections, after.sections, strict=True)
    return [line for old, new in pairs for line in set(new.format_text().split()) - set(old.format_text().split())]


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"lr": 0.0123}, ["learning_rate=0.0123"]),
        ({"values": {"learning_rate": 0.0123}}, ["learning_rate=0.0123"]),
        ({"values": {"burn_in": 7}}, ["burn_in=7"]),
        ({"values": {"b2": "0.9"}}, ["B2=0.9"]),
        ({"values": {"flip": False}}, ["flip=0"]),
        ({"values": {"iou_normalizer": 0.5}}, ["iou_normalizer=0.5"] * 2),
        ({"freeze": 3}, ["stopbackward=1"]),
    ],
)
def test_override_changes_one_setting(shapes_yaml, has_data, arguments, expected):
    data = shapes_yaml if has_data else None
    assert list_changes(resolve_run_config(data), resolve_run_config(data, **arguments)) == expected


def test_set_of_a_key_with_a_flag_equals_that_flag(shapes_yaml):
    actual = resolve_run_config(shapes_yaml, {"max_batches": 50, "batch": 6})
    assert actual.text() == resolve_run_config(shapes_yaml, iterations=50, batch=6).text()


def test_set_anchors_are_not_refitted(shapes_yaml):
    assert set(resolve_run_config(shapes_yaml, {"anchors": [2] * 12}).last_head.anchors) == {2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set mosiac=0", "mosaic"),
        ("--set hue=5", "--set: [net] hue=5: expected 1 or less"),
        ("--set classes=4", "--set classes: expected a key"),
        ("--set learning_rate=0.1 --lr 0.2", "conflicts with --lr"),
        ("--lr 0", "expected a number above 0"),
        ("--freeze 99", "from 0 to 36"),
        ("--freeze neck", "expected backbone"),
    ],
)
def test_invalid_override_is_rejected(flags, message, capsys):
    assert main(["train", "--cfg", TINY_CFG, *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize(("cfg", "expected"), [(TINY_CFG, 26), (FULL_CFG, 102)])
def test_backbone_ends_before_the_neck(cfg, expected):
    assert count_backbone_layers(load_config(cfg)) == expected


def test_freeze_0_trains_a_whole_resnet():
    config = resolve_config(None, Path("timm/resnet18.a1_in1k"))[1]
    assert [config.count_frozen_layers(iteration) for iteration in (1, config.net.max_batches)] == [32, 8]
    assert freeze_layers(config, 0).count_frozen_layers(1) == 0


def test_frozen_layers_keep_their_weights(small_cfg, shapes_yaml):
    first = cmbn.fit(small_cfg, shapes_yaml, iterations=1, workers=0).best
    second = cmbn.fit(small_cfg, shapes_yaml, weights=first, freeze=3, iterations=2, workers=0).best
    before, after = (read_model(path).network.convolutions for path in (first, second))
    assert [index for index in before if torch.equal(before[index].conv.weight, after[index].conv.weight)] == [0, 2]


@pytest.mark.parametrize(("iterations", "is_logged"), [(100, True), (100_000, False)])
def test_short_run_from_scratch_suggests_weights(shapes_yaml, capsys, iterations, is_logged):
    resolve_run_config(shapes_yaml, iterations=iterations)
    assert ("try --weights" in capsys.readouterr().err) == is_logged
