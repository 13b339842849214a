"""A run survives too little memory, NaN, a full disk, dead workers and being killed."""

import errno
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cmbn
from cmbn.cfg import load_config
from cmbn.cfg.overrides import override_batch, override_heads, override_size
from cmbn.data.loader import MiniBatch
from cmbn.data.multiscale import get_max_input_size
from cmbn.engine.training.trainer import Trainer
from cmbn.models.io import checkpoint
from cmbn.models.network import Network
from cmbn.models.recompute import is_recomputing

from helpers import RECORDED, ROOT, SMALL_CFG, assert_same_state, read_results

pytestmark = pytest.mark.usefixtures("no_freeze_delay")


@pytest.fixture(autouse=True)
def reduce_validations(monkeypatch):
    monkeypatch.setattr("cmbn.engine.training.callbacks.run_directory.VALIDATION_COUNT", 2)


@pytest.fixture
def mock_gpu(monkeypatch):
    """Holds so many pixels in training, or twice as many when recomputing. It fails after the first layers."""
    limit = {"pixels": 0}

    def forward(self, images, real=Network.forward):
        outputs = real(self, images)
        if torch.is_grad_enabled() and images[:, 0].numel() > limit["pixels"] * (1 + is_recomputing()):
            raise torch.OutOfMemoryError
        return outputs

    monkeypatch.setattr(Network, "forward", forward)
    return limit


def load_weights(run):
    return torch.load(run.folder / "last.pt")["network"]


@pytest.mark.parametrize(
    ("pixels", "subdivisions", "recomputes"),
    [(10**6, 2, False), (96**2 * 3, 4, False), (96**2, 12, False), (5000, 12, True)],
)
def test_memory_search_fits_the_largest_random_size(shapes_yaml, mock_gpu, capsys, pixels, subdivisions, recomputes):
    Path("x.cfg").write_text(
        SMALL_CFG.replace("hue", "resize_step=8\nhue").replace("normalize=2", "normalize=1") + "random=1"
    )
    mock_gpu["pixels"] = pixels
    run = cmbn.fit("x.cfg", shapes_yaml, batch=12, subdivisions=2, iterations=2, workers=0)
    net, stderr = load_config(run.folder / "model.cfg").net, capsys.readouterr().err
    assert (net.batch, net.subdivisions, net.norm) == (12, subdivisions, "cmbn" if subdivisions > 3 else None)
    assert (stderr.count("To fit in memory"), "with --recompute" in stderr) == (subdivisions > 2, recomputes)


def test_memory_search_names_the_largest_size_when_nothing_fits(small_cfg, shapes_yaml, mock_gpu):
    mock_gpu["pixels"] = 40 * 24 // 2
    with pytest.raises(cmbn.InputError, match="largest size that fits is --img-size 40x24"):
        cmbn.fit(small_cfg, shapes_yaml, img_size=(80, 48), workers=0)
    assert not Path("runs").exists()
    cmbn.fit(small_cfg, shapes_yaml, img_size=(40, 24), iterations=1, workers=0)


def test_later_out_of_memory_loses_no_iteration(small_cfg, shapes_yaml, mock_gpu, monkeypatch):
    mock_gpu["pixels"], done = 10**6, []

    def launch_step(self, iteration, batch, real=Trainer.launch_step):
        mock_gpu["pixels"] = 64**2 if iteration >= 8 else 10**6
        loss = real(self, iteration, batch)
        done.append((iteration, len(batch)))
        return loss

    monkeypatch.setattr(Trainer, "launch_step", launch_step)
    run = cmbn.fit(small_cfg, shapes_yaml, workers=1)
    assert done == [(n, 2 if n < 8 else 4) for n in range(1, 21)]
    assert "subdivisions=4" in torch.load(run.folder / "last.pt")["cfg"]


def test_cmbn_exact_falls_back_when_its_pass_does_not_fit(small_cfg, shapes_yaml, monkeypatch, capsys):
    def forward_features(self, images, real=Network.forward_features):
        if self.training and len(images) > 4:
            raise torch.OutOfMemoryError
        return real(self, images)

    monkeypatch.setattr(Network, "forward_features", forward_features)
    for batch, expected in ((4, "cmbn-exact"), (8, "cmbn")):
        run = cmbn.fit(small_cfg, shapes_yaml, norm="cmbn-exact", batch=batch, iterations=2, workers=0)
        net = load_config(run.folder / "model.cfg").net
        assert (net.norm, net.mini_batch) == (expected, 2)
    assert capsys.readouterr().err.count("does not fit in memory, so this run uses cmbn") == 1


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def free_storage(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free_storage, id(storage))
        self.peak = max(self.peak, self.now)
        return result


def test_yolov4_at_608_with_random_sizes_takes_under_5_gb_in_float32():
    config, meta = (
        override_batch(override_heads(override_size(load_config("yolov4-cmbn"), 608), random=1), 2, 2),
        torch.device("meta"),
    )
    assert get_max_input_size(config) == (896, 896)
    with LiveBytes() as memory:
        trainer = Trainer(Network(config), meta, torch.float32)
        batch = [MiniBatch(torch.zeros(1, 896, 896, 3, dtype=torch.uint8), torch.zeros(1, 128, 5))] * 2
        trainer.runner.launch_step(trainer.get_settings(config.net.max_batches // 2), batch)
        with torch.no_grad():
            trainer.network.fuse_conv_bn(torch.float32)(torch.zeros(1, 3, 608, 608, device=meta))
    print(f"{memory.peak / 1e9:.2f} GB")
    assert 2e9 < memory.peak < 5e9


def test_lasting_nan_names_the_layer_and_images_and_keeps_a_finite_checkpoint(small_cfg, shapes_yaml, monkeypatch):
    def launch_step(self, iteration, batch, real=Trainer.launch_step):
        if iteration == 21:
            self.network.layers[3].conv.register_forward_hook(lambda _, __, x: x * torch.nan)
        return real(self, iteration, batch)

    monkeypatch.setattr(Trainer, "launch_step", launch_step)
    with pytest.raises(cmbn.InputError, match=r"output of layer 3 \(\S+small\.cfg:\d+\), on (\S+\.jpg,? ?){4}\."):
        cmbn.fit(small_cfg, shapes_yaml, iterations=40, workers=0, out="run")
    last = torch.load("run/last.pt")
    assert last["training"]["train_state"]["iteration"] == 20
    assert all(value.isfinite().all() for value in last["network"].values())


@pytest.mark.parametrize("freed", [True, False])
def test_full_disk_keeps_the_last_checkpoint_and_the_run(small_cfg, shapes_yaml, monkeypatch, capsys, freed):
    whole, full = cmbn.fit(small_cfg, shapes_yaml, workers=0), []

    class FullDiskFile:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if full[-1:] == [True] and self.file.tell() > 5000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

    @contextmanager
    def open_atomic(path, real=checkpoint.open_atomic):
        with real(path) as file:
            yield FullDiskFile(file)

    def launch_step(self, iteration, batch, real=Trainer.launch_step):
        full.append(iteration < 15 or not freed)
        return real(self, iteration, batch)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "open_atomic", open_atomic)
        patch.setattr(Trainer, "launch_step", launch_step)
        if freed:
            cmbn.fit(small_cfg, shapes_yaml, workers=0, out="run")
        else:
            with pytest.raises(cmbn.InputError, match=r"disk is full.*--resume run"):
                cmbn.fit(small_cfg, shapes_yaml, workers=0, out="run")
    assert "iteration 10 could not be saved" in capsys.readouterr().err
    assert not list(Path("run").glob(".*"))
    assert_same_state(load_weights(cmbn.resume("run", workers=0)), load_weights(whole))


def test_dead_worker_changes_nothing(small_cfg, shapes_yaml, monkeypatch, capsys):
    whole = cmbn.fit(small_cfg, shapes_yaml, workers=0)

    def launch_step(self, iteration, batch, real=Trainer.launch_step):
        if iteration == 4:
            multiprocessing.active_children()[0].kill()
        return real(self, iteration, batch)

    monkeypatch.setattr(Trainer, "launch_step", launch_step)
    assert_same_state(load_weights(cmbn.fit(small_cfg, shapes_yaml, workers=2)), load_weights(whole))
    assert "A loader worker died" in capsys.readouterr().err


def test_format_1_checkpoint_detects_and_resumes():
    source = RECORDED / "format-1"
    Path("run").mkdir()
    for name in ("best.pt", "last.pt"):
        assert torch.load(source / name, weights_only=True)["format"] == 1
        Path("run", name).write_bytes((source / name).read_bytes())
    data = Path("run", torch.load("run/last.pt")["training"]["progress"]["data"])
    cmbn.data.synthetic.generate_dataset(data.parent, 64, {"train": 200, "val": 30}, seed=0)
    stored = torch.load("run/best.pt")["map50"]
    assert cmbn.evaluate(cmbn.load("run/best.pt", precision="fp32"), data).map50 == pytest.approx(stored, abs=0.02)
    assert cmbn.resume("run", workers=0).map50 >= stored > 0.1


@pytest.mark.slow
def test_run_killed_20_times_ends_with_the_same_bytes(shapes_yaml):
    text = SMALL_CFG.replace("[shortcut]", "[dropout]\n[shortcut]").replace("from=-2", "from=-3")
    Path("x.cfg").write_text(text.replace("hue", "mosaic=1\nema_alpha=.99\nhue"))
    # Saving often puts many of the kills in the middle of a save.
    script = "import sys, cmbn.train, cmbn.engine.training.loop as l, cmbn.cfg.net as n; l.MAX_SAVE_INTERVAL = .1; "
    script += "n.EMA_ENDS_BEFORE = 400; sys.exit(cmbn.train.main())"
    command = [sys.executable, "-c", script, "--workers", "2"]
    flags = ["--cfg", "x.cfg", "--data", str(shapes_yaml), "--iterations", "1000", "--out"]
    subprocess.run([*command, *flags, "whole"], check=True)

    def read_saved_iteration():
        with suppress(FileNotFoundError):
            return torch.load("killed/last.pt")["training"]["train_state"]["iteration"]
        return -1

    rng, phases = random.Random(0), set()
    for number in range(20):
        words = ["--resume", "killed"] if number else [*flags, "killed"]
        with subprocess.Popen([*command, *words], stderr=subprocess.PIPE, text=True) as training:
            next(line for line in training.stderr if "iteration" in line and "phase" in line)
            while read_saved_iteration() < 46 * number:
                time.sleep(0.05)
            time.sleep(rng.uniform(0, 0.3))
            training.send_signal((signal.SIGKILL, signal.SIGTERM)[number % 2])
            training.communicate()
        assert training.returncode in (-signal.SIGKILL, -signal.SIGTERM, 130)
        phases.add((read_saved_iteration() > 250) + (read_saved_iteration() >= 855))
    assert phases == {0, 1, 2}
    subprocess.run([*command, "--resume", "killed"], check=True)
    for name in ("best.weights", "best.pt", "confusion.png"):
        assert Path("whole", name).read_bytes() == Path("killed", name).read_bytes(), name
    whole, killed = (torch.load(f"{name}/last.pt") for name in ("whole", "killed"))
    assert_same_state(whole["network"], killed["network"])
    assert_close(*(each["training"]["trainer"]["optimizer"]["state"] for each in (whole, killed)), rtol=0, atol=0)
    assert [row | {"seconds": 0} for row in read_results(Path("whole"))] == [
        row | {"seconds": 0} for row in read_results(Path("killed"))
    ]


def run_torchrun(*words):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    words = [ROOT / "tests" / "ranked_training.py", "--workers=0", "--device=cpu", *words]
    return subprocess.run([*command, *map(str, words)], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_two_processes_agree_learn_as_well_as_one_and_resume(small_cfg, shapes_yaml, trained):
    flags = "--cfg", small_cfg, "--data", shapes_yaml, "--iterations", 800, "--precision", "fp32"
    done = run_torchrun(*flags, "--out", "whole")
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("Done."), done.stderr.count("800/800")) == (1, 1)
    first, second = (torch.load(f"rank-{rank}.pt") for rank in range(2))
    assert_same_state(first["network"], second["network"])
    assert first["exchange_count"] == 800
    best = max(float(row["map50"]) for row in read_results(Path("whole")))
    print(best, trained.map50)
    assert best > 0.95 * trained.map50
    assert cmbn.evaluate(cmbn.load("whole/best.pt", precision="fp32"), shapes_yaml).map50 == pytest.approx(
        best, abs=1e-6
    )

    Path("stop").touch()
    assert "Stopped and saved at iteration 333" in run_torchrun(*flags, "--out", "stopped").stderr
    Path("stop").unlink()
    assert run_torchrun("--resume", "stopped", "--precision", "fp32").returncode == 0
    assert_same_state(torch.load("rank-1.pt")["network"], first["network"])
