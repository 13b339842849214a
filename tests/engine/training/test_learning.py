"""The built-in cfgs learn, with the default settings."""

import pytest

import cmbn

from helpers import assert_opencv_agrees, get_shared_path, read_results

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("cfg", "min_map50"), [("yolov4-tiny-cmbn.cfg", 0.9), ("yolov4-cmbn.cfg", 0.5)])
def test_fit_learns_generated_shapes(cfg, min_map50):
    run = cmbn.fit(cfg)
    assert {row["phase"] for row in read_results(run.folder)} == {"burn-in", "pooling", "settling"}
    assert cmbn.evaluate(cmbn.load(run.best, precision="fp32"), run.data, "test").map50 >= min_map50
    assert_opencv_agrees(run.best, sorted(run.example.parent.iterdir())[:20])


@pytest.mark.parametrize("subdivisions", [4, 2])
@pytest.mark.parametrize("cfg", ["yolov4-tiny-cmbn.cfg", "yolov4-cmbn.cfg"])
def test_fit_reduces_loss_at_small_mini_batches(cfg, subdivisions):
    run = cmbn.fit(
        cfg, get_shared_path("datasets/aquarium"), iterations=100, batch=4, subdivisions=subdivisions, img_size=128
    )
    losses = [float(row["loss"]) for row in read_results(run.folder)]
    assert sum(losses[-3:]) < sum(losses[:3])
