"""Complete runs: the run directory, stopping and resuming, and checkpoints."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml

import cmbn
from cmbn.__main__ import main
from cmbn.cfg import load_config
from cmbn.engine.training.setup.locking import create_run_directory
from cmbn.engine.training.setup.runtime import Runtime
from cmbn.engine.training.trainer import Trainer
from cmbn.utils.files import open_atomic

from helpers import SMALL_CFG, assert_same_state, read_results

pytestmark = pytest.mark.usefixtures("no_freeze_delay")


def test_fit_learns_and_writes_run_directory(trained, shapes_yaml):
    files = {"last.pt", "best.pt", "best.weights", "model.cfg", "model.names", "results.csv", "results.png"}
    files |= {"precision-recall.png", "confusion.png", "predictions.jpg", "tensorboard", "run.lock"}
    files |= {"best.meta.json", "train.log"}
    assert {path.name for path in trained.folder.iterdir()} == files
    rows = read_results(trained.folder)
    assert list(dict.fromkeys(row["phase"] for row in rows)) == ["burn-in", "pooling", "settling"]
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"])
    assert trained.map50 == max(float(row["map50"]) for row in rows) > 0.3
    for weights in ("best.pt", "best.weights"):
        detector = cmbn.load(trained.folder / weights, device="cpu", precision="fp32")
        assert detector.names == ("circle", "square", "triangle")
        assert cmbn.evaluate(detector, shapes_yaml).map50 == pytest.approx(trained.map50, abs=1e-6)
    assert load_config(trained.folder / "model.cfg").nodes[0].layer.norm == "cmbn"


def test_results_split_the_loss_into_terms(trained):
    for row in read_results(trained.folder):
        terms = [float(row[f"{name}_loss"]) for name in ("box", "objectness", "class")]
        assert min(terms) > 0
        assert sum(terms) == pytest.approx(float(row["loss"]), rel=1e-4)


def test_log_records_fit_and_resume(small_cfg, shapes_yaml, capsys):
    run = cmbn.fit(small_cfg, shapes_yaml, iterations=1, lr=0.003, workers=0)
    cmbn.resume(run.folder, workers=0)
    lines = (run.folder / "train.log").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == capsys.readouterr().err.splitlines()
    fit_call, resume_call = (line for line in lines if line.startswith("# Call"))
    assert "lr=0.003" in fit_call
    assert "cmbn.resume(" in resume_call
    assert f"torch {torch.__version__}" in lines[3]


@pytest.mark.parametrize("stop_at", [3, 9, 18])
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_resume_reproduces_uninterrupted_run(shapes_yaml, monkeypatch, stop_at, signal_number):
    text = SMALL_CFG.replace("[shortcut]", "[dropout]\n[shortcut]").replace("from=-2", "from=-3")
    Path("x.cfg").write_text(text.replace("[net]", f"[net]\nmuon={int(signal_number == signal.SIGTERM)}"))
    monkeypatch.setattr("cmbn.engine.training.callbacks.run_directory.VALIDATION_COUNT", 2)
    options = {"device": "cpu", "workers": 0}
    uninterrupted = cmbn.fit("x.cfg", shapes_yaml, out="whole", **options)

    def update_and_interrupt(self, iteration, batch, original=Trainer.launch_step):
        if iteration == stop_at:
            os.kill(os.getpid(), signal_number)
        return original(self, iteration, batch)

    monkeypatch.setattr(Trainer, "launch_step", update_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        cmbn.fit("x.cfg", shapes_yaml, out="stopped", **options)
    torch.manual_seed(1)
    resumed = cmbn.resume("stopped", **options)
    assert_same_state(*(torch.load(run.folder / "last.pt")["network"] for run in (uninterrupted, resumed)))
    assert [row["loss"] for row in read_results(uninterrupted.folder)] == [
        row["loss"] for row in read_results(resumed.folder)
    ]


def test_fit_never_reuses_run_directory(small_cfg, shapes_yaml):
    directories = [cmbn.fit(small_cfg, shapes_yaml, iterations=1, workers=0).folder for _ in range(2)]
    assert directories == [Path("runs/small"), Path("runs/small-2")]
    with pytest.raises(cmbn.InputError, match="is not empty"):
        cmbn.fit(small_cfg, shapes_yaml, out=directories[0])


def test_fit_applies_epochs_and_resizes_heads(shapes_yaml, capsys):
    Path("x.cfg").write_text(SMALL_CFG.replace("classes=3", "classes=80").replace("max_batches=20", ""))
    config = load_config(cmbn.fit("x.cfg", shapes_yaml, epochs=0.1, batch=10, workers=0).folder / "model.cfg")
    assert (config.net.max_batches, config.classes, config.nodes[-1].shape.channels) == (2, 3, 16)
    assert "from 80 classes to the data's 3" in capsys.readouterr().err


def test_fit_starts_from_weights(trained, small_cfg, shapes_yaml):
    run = cmbn.fit(small_cfg, shapes_yaml, weights=trained.best, iterations=2, workers=0)
    assert run.map50 > 0.7 * trained.map50
    with pytest.raises(cmbn.InputError, match="layer 0 differs"):
        cmbn.fit("yolov4-tiny-cmbn.cfg", shapes_yaml, weights=trained.best)


def test_fit_reports_divergence(shapes_yaml):
    Path("x.cfg").write_text(SMALL_CFG.replace("learning_rate=0.002", "learning_rate=1e30"))
    with pytest.raises(cmbn.InputError, match=r"(?s)diverged.*layer \d.*learning_rate"):
        cmbn.fit("x.cfg", shapes_yaml, iterations=200, workers=0)


def test_open_atomic_keeps_old_file_on_error(tmp_path):
    def write_to_full_disk():
        with open_atomic(tmp_path / "last.pt") as file:
            file.write(b"half")
            raise OSError("No space left on device")

    (tmp_path / "last.pt").write_bytes(b"old")
    with pytest.raises(OSError, match="No space"):
        write_to_full_disk()
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("last.pt", b"old")]


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_load_rejects_foreign_and_corrupt_checkpoints(trained):
    newer = torch.load(trained.best) | {"format": 3}
    for content, message in ((Payload(), "not a cmbn"), ({"model": 1}, "not a cmbn"), (newer, "Update cmbn")):
        torch.save(content, "x.pt")
        with pytest.raises(cmbn.InputError, match=message):
            cmbn.load("x.pt")
    assert not Path("ran").exists()
    for content in (b"", b"text, not tensors", b"hello", trained.best.read_bytes()[:9000]):
        Path("x.pt").write_bytes(content)
        with pytest.raises(cmbn.InputError, match="damaged"):
            cmbn.load("x.pt")


@pytest.mark.parametrize(
    ("options", "phases", "is_logged"),
    [
        ({}, {"burn-in", "pooling", "settling"}, True),
        ({"norm": "bn"}, {"bn"}, False),
        ({"subdivisions": 1}, {"bn"}, False),
    ],
)
def test_fit_replaces_bn_at_small_mini_batch(shapes_yaml, capsys, options, phases, is_logged):
    Path("x.cfg").write_text(SMALL_CFG.replace("batch_normalize=2", "batch_normalize=1"))
    run = cmbn.fit("x.cfg", shapes_yaml, workers=0, **options)
    assert {row["phase"] for row in read_results(run.folder)} == phases
    assert ("this run uses cmbn" in capsys.readouterr().err) == is_logged


@pytest.mark.parametrize("norm", ["gn", "ln", "in"])
def test_per_image_norm_detects_but_has_no_darknet_export(small_cfg, shapes_yaml, norm):
    run = cmbn.fit(small_cfg, shapes_yaml, norm=norm, iterations=4, workers=0, precision="fp32")
    assert cmbn.evaluate(cmbn.load(run.best, precision="fp32"), shapes_yaml).map50 == pytest.approx(run.map50, abs=1e-6)
    with pytest.raises(cmbn.InputError, match=f"method {norm}, which"):
        cmbn.export_darknet(run.best)
    assert not list(run.folder.glob("*.weights"))


def test_concurrent_runs_get_separate_directories():
    barrier = threading.Barrier(8)

    def claim_directory(_):
        barrier.wait()
        with create_run_directory(None, "x") as directory:
            barrier.wait(10)
            return directory

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(claim_directory, range(8)))) == 8


def test_run_directory_is_locked_during_fit_and_resume(small_cfg, shapes_yaml, monkeypatch):
    def try_second_run(self, loop, original=Runtime.run_training):
        with monkeypatch.context() as patch:
            patch.setattr(Runtime, "run_training", original)
            if not Path("run/last.pt").exists():
                with pytest.raises(cmbn.InputError, match="another run is writing"):
                    cmbn.fit(small_cfg, shapes_yaml, out="run", iterations=1, workers=0)
            original(self, loop)
            with pytest.raises(cmbn.InputError, match="another run is writing"):
                cmbn.resume("run", workers=0)

    monkeypatch.setattr(Runtime, "run_training", try_second_run)
    cmbn.fit(small_cfg, shapes_yaml, out="run", iterations=1, workers=0)
    cmbn.resume("run", workers=0)


@pytest.fixture
def moved_data(trained):
    """A copy of the trained run in `run`, and of its data set in `moved`."""
    shutil.copytree(trained.folder, "run")
    shutil.copytree(trained.data.parent, "moved")
    return Path("moved", trained.data.name)


def shift_class_indices(directory):
    for path in (path for path in Path(directory).rglob("*.txt") if "val" in path.parts):
        path.write_text("\n".join(f"{(int(line[0]) + 1) % 3}{line[1:]}" for line in path.read_text().splitlines()))


def test_resume_reads_moved_data(trained, moved_data):
    assert main(["train", "--resume", "run", "--data", str(moved_data)]) == 0
    run = cmbn.resume("run", data=moved_data, workers=0)
    assert (run.map50, run.data) == (trained.map50, moved_data.absolute())


def test_resume_rescores_best_checkpoint_on_changed_labels(trained, moved_data):
    shift_class_indices("moved")
    expected = cmbn.evaluate(cmbn.load(trained.best, precision="fp32"), moved_data).map50
    assert cmbn.resume("run", data=moved_data, workers=0).map50 == pytest.approx(expected, abs=1e-6)
    assert torch.load("run/best.pt")["map50"] == pytest.approx(expected, abs=1e-6)
    assert expected < trained.map50 - 0.1


def test_resume_follows_reordered_classes(trained, moved_data):
    shift_class_indices("moved")
    description = yaml.safe_load(moved_data.read_text()) | {"names": ["triangle", "circle", "square"]}
    moved_data.write_text(yaml.safe_dump(description))
    assert cmbn.resume("run", data=moved_data, workers=0).map50 == trained.map50
