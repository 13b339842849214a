"""Files that the release of checkpoint format 1 wrote."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cmbn
from cmbn.commands.darknet.callback import Log
from cmbn.engine.training.loop import TrainState
from cmbn.engine.training.trainer import Trainer
from cmbn.models.io.checkpoint import read_checkpoint
from cmbn.models.norm.accumulators import CmBNAccumulator, PassSize

from helpers import CPU, RECORDED, make_random_batch, read_results

DIRECTORY = RECORDED / "format-1"
KEYS = {
    "record.mean": "previous_moments.mean",
    "record.variance": "previous_moments.variance",
    "record.patch": "previous_moments.patch",
    "record_images": "previous_image_count",
    "slope.rows": "covariance",
    "slope.scale": "covariance_scale",
    "slope.along": "weight_projection",
    "trend.sums": "gradient_ema.mean",
}


def resume_trainer(path):
    checkpoint = read_checkpoint(path)
    trainer = Trainer(checkpoint.model.network, CPU, torch.float32)
    trainer.load_state_dict(checkpoint.training["trainer"])
    return trainer


@pytest.mark.parametrize("name", ["last.pt", "cmbn-stopped.pt"])
def test_format_1_loads_its_norm_statistics(name):
    stored, loaded = torch.load(DIRECTORY / name)["network"], resume_trainer(DIRECTORY / name).copy_norm_state()
    assert loaded.keys() == {"0", "2", "3"}
    for index, state in loaded.items():
        assert not state["has_pretrained_statistics"]
        for old, new in KEYS.items():
            assert torch.equal(state[new], stored[f"layers.{index}.norm.memory.history.{old}"]), new


@pytest.mark.parametrize("method", ["cmbn", "cbn"])
def test_format_1_continues_as_its_release_did(method, monkeypatch):
    """With the release's constants and weight term. It treated every loss scale as unknown."""

    def compute_residuals(sums, applied, weight, statistics):
        return (torch.stack(sums) - applied) * weight * statistics[4]

    def add_residuals(self, coefficients, *rest, add_weight_gradients=CmBNAccumulator.add_weight_gradients):
        window, terms = self.current.merge_with(self.previous, coefficients[0], self.merged), self.deferred_gradient
        terms[0] = terms[0] * (window.variance + self.layout.eps).sqrt() + terms[1] * window.mean
        add_weight_gradients(self, coefficients, *rest)

    monkeypatch.setattr("cmbn.ops.norm_act.sum_input_gradient", compute_residuals)
    monkeypatch.setattr(CmBNAccumulator, "add_weight_gradients", add_residuals)
    monkeypatch.setattr("cmbn.models.norm.controller.PassSize", partial(PassSize, has_unknown_scale=True))
    monkeypatch.setattr("cmbn.models.norm.accumulators.SAMPLE_IMAGE_COUNT", 4)
    monkeypatch.setattr("cmbn.models.norm.accumulators.HISTORY_BATCH_COUNT", 0)
    monkeypatch.setattr("cmbn.ops.norm_act.MAX_GRADIENT_RATIO", torch.inf)
    trainer = resume_trainer(DIRECTORY / f"{method}-stopped.pt")
    for iteration in range(11, 15):
        trainer.train_step(iteration, make_random_batch(trainer.net, iteration))
    assert_close(trainer.network.state_dict(), torch.load(DIRECTORY / f"{method}-continued.pt"), rtol=1e-4, atol=1e-5)


def test_format_1_loads_its_loop_state():
    content = torch.load(DIRECTORY / "last.pt")
    content["training"]["log"] = {"losses": [1.5], "maps": [(100, 0.25)], "written": ["last.pt"]}
    torch.save(content, "last.pt")
    checkpoint = read_checkpoint(Path("last.pt"))
    state = TrainState(**checkpoint.training["train_state"])
    assert checkpoint.model.header.seen == 940
    assert (state.iteration, state.elapsed_seconds, state.best_map50) == pytest.approx((235, 6.57793, 0.338558), 1e-5)
    assert [row["iteration"] for row in state.metric_history] == list(range(30, 211, 30))
    assert Log(**checkpoint.training["log"]) == Log([1.5], map_history=[(100, 0.25)], saved_suffixes=["last.pt"])


def test_format_1_run_resumes_with_new_result_columns(shapes_yaml):
    Path("run").mkdir()
    shutil.copy(DIRECTORY / "last.pt", "run")
    shutil.copy(DIRECTORY / "best.pt", "run")
    rows = read_results(cmbn.resume("run", data=shapes_yaml, workers=0).folder)
    assert [bool(row["box_loss"]) for row in rows] == [False] * 8 + [True] * 2


def test_format_1_with_an_unknown_norm_key_is_rejected():
    content = torch.load(DIRECTORY / "cmbn-stopped.pt")
    content["network"]["layers.0.norm.memory.history.other"] = torch.ones(1)
    torch.save(content, "last.pt")
    with pytest.raises(cmbn.InputError, match="damaged"):
        read_checkpoint(Path("last.pt"))


def test_converted_state_dict_of_that_release_continues():
    recorded = torch.load(DIRECTORY / "converted.pt")
    model = cmbn.convert(nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6)), burn_in=0)
    model.load_state_dict(recorded["state"])
    assert_close(model(recorded["input"]), recorded["output"])
