"""Measure mAP50 against wall time, with the smallest ultralytics detector as the baseline, on Linux.

    python -m benchmarks.learning --peers DIRECTORY [--out DIRECTORY] [--only TEXT]

Each trial runs on one core, with a schedule scaled to its time budget, which includes validation. Each package reports
its own validation score. Trials whose curve is already in the output directory are skipped.
"""

import argparse
import contextlib
import csv
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import yaml
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont

import cmbn
from cmbn.cfg import Config, load_config
from cmbn.cfg.overrides import override_classes, override_size
from cmbn.data.multiscale import compute_mean_area
from cmbn.data.reader import read_dataset
from cmbn.engine.evaluation.evaluator import match_samples
from cmbn.engine.inference.detector import Detector
from cmbn.engine.training.callbacks.run_directory import VALIDATION_COUNT
from cmbn.engine.training.setup.defaults import apply_default_hyperparameters, resolve_config
from cmbn.models.io.checkpoint import Model
from cmbn.models.io.weights_file import Header

from .speed.baselines import install_baselines
from .speed.inputs import FASTEST, TINY, build_initialized_network, write_yolo_split
from .speed.runner import Job, time_job
from .speed.training import make_cmbn_step, make_synthetic_job

BASELINE_SCRIPT = """from ultralytics import YOLO, settings
settings.update(sync=False)
YOLO("yolo26n.yaml").train(data="data.yaml", time={} / 60, imgsz=416, device="cpu", plots=False, save_dir="run")"""


Columns = tuple[str, str]  # the column names of the seconds and the mAP50 in a trial's results.csv


class Trial(NamedTuple):
    data: str
    name: str
    minutes: float
    train: Callable[[argparse.Namespace, Path, float], Columns]

    def get_curve_path(self, directory: Path) -> Path:
        """Return the path of this trial's CSV file in `directory`."""
        return directory / f"{self.data}-{self.name}.csv"


def train_baseline(args: argparse.Namespace, data: Path, minutes: float) -> Columns:
    """Train yolo26n on `data` for `minutes`."""
    splits = {split: str(write_yolo_split(data, split) / "images") for split in ("train", "val")}
    Path("data.yaml").write_text(yaml.dump(splits | {"names": list(read_dataset(data, "val", decode=False).names)}))
    for directory in (args.peers, args.peers / "Ultralytics"):  # Otherwise ultralytics downloads a font.
        directory.mkdir(exist_ok=True)
        shutil.copy(findfont("DejaVu Sans"), directory / "Arial.ttf")
    command = [sys.executable, "-c", BASELINE_SCRIPT.format(minutes)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(args.peers)}, check=True, stdout=subprocess.DEVNULL)
    return "time", "metrics/mAP50(B)"


def measure_seconds(job: Job) -> float:
    """Return the mean time of three runs of `job`, after one warm-up run."""
    job()
    return fmean(time_job(job)[0] for _ in range(3))


def estimate_iteration_count(minutes: float, config: Config, data: Path) -> int:
    """Estimate how many iterations of `config` on `data` take `minutes`, by timing a step and a short validation."""
    net = config.net
    dataset = read_dataset(data, "val", decode=False)
    config = override_classes(config, len(dataset.names))
    samples = dataset.splits["val"]
    area = compute_mean_area(config, range(net.max_batches)) * net.width * net.height
    size = round(area**0.5 / config.stride) * config.stride
    update = make_synthetic_job(make_cmbn_step, override_size(config, size), "cpu")
    detector = Detector(
        Model(build_initialized_network(config), dataset.names, Header()), torch.device("cpu"), torch.float32
    )
    step_seconds = measure_seconds(update) * area / size**2
    validation_seconds = measure_seconds(lambda: match_samples(detector, samples[:8])) * len(samples) / 8
    return int((60 * minutes - VALIDATION_COUNT * validation_seconds) / (1.05 * step_seconds))


def train_within_budget(minutes: float, data: Path, cfg: str | None, weights: Path | None = None) -> Columns:
    """Train `cfg` or `weights` on `data` for about `minutes`."""
    iterations = estimate_iteration_count(minutes, resolve_config(cfg, weights)[1], data)
    cmbn.fit(cfg, data, weights=weights, out="run", iterations=iterations, workers=0)
    return "seconds", "map50"


def train_tiny(args: argparse.Namespace, data: Path, minutes: float) -> Columns:
    """Train the built-in tiny cfg on `data` for `minutes`."""
    return train_within_budget(minutes, data, TINY)


def fine_tune_fastest(args: argparse.Namespace, data: Path, minutes: float) -> Columns:
    """Fine-tune Yolo-Fastest on `data` for `minutes`."""
    return train_within_budget(minutes, data, None, args.shared / f"{FASTEST}.weights")


def train_fastest_from_scratch(args: argparse.Namespace, data: Path, minutes: float) -> Columns:
    """Train Yolo-Fastest from scratch on `data` for `minutes`, with the default hyperparameters."""
    Path("scratch.cfg").write_text(apply_default_hyperparameters(load_config(args.shared / f"{FASTEST}.cfg")).text())
    return train_within_budget(minutes, data, "scratch.cfg")


TRIALS = [
    *(
        Trial(data, *each)
        for each in (("yolo26n", 20, train_baseline), (TINY, 10, train_tiny))
        for data in ("aquarium", "bccd")
    ),
    Trial("aquarium", "yolo-fastest-fine-tuned", 5, fine_tune_fastest),
    Trial("aquarium", "yolo-fastest-from-scratch", 5, train_fastest_from_scratch),
]


def run_trial(args: argparse.Namespace, trial: Trial) -> None:
    """Run `trial`, and write its curve to `args.out`."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        seconds, score = trial.train(args, args.shared / "datasets" / trial.data, trial.minutes)
        rows = csv.DictReader(next(Path().rglob("results.csv")).read_text().splitlines())
        lines = [f"{row[seconds]},{row[score]}\n" for row in rows]
    trial.get_curve_path(args.out).write_text("".join(["seconds,map50\n", *lines]))


def pin_to_core(cores: "multiprocessing.Queue[int]") -> None:
    """Restrict this process to the next core in `cores`."""
    os.sched_setaffinity(0, {cores.get()})


def plot_curves(directory: Path) -> None:
    """Plot the curves in `directory`, and print each one's best score."""
    figure = Figure((9, 4), layout="constrained")
    for axes, data in zip(figure.subplots(1, 2), ("aquarium", "bccd"), strict=True):
        for trial in (each for each in TRIALS if each.data == data and each.get_curve_path(directory).exists()):
            seconds, scores = np.loadtxt(trial.get_curve_path(directory), delimiter=",", skiprows=1, ndmin=2).T
            axes.plot(seconds / 60, scores, marker=".", label=trial.name)
            print(f"{data}, {trial.name}: best mAP50 {scores.max():.3f}, in {seconds[-1] / 60:.1f} minutes")
        axes.set(title=data, xlabel="Minutes on one core", ylabel="Validation mAP50", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False)
    figure.savefig(directory / "curves.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = partial(parser.add_argument, type=lambda text: Path(text).resolve(), metavar="DIRECTORY")
    add("--peers", required=True, help="install the baseline package here")
    add("--out", default="runs/learning")
    add("--shared", default="../shared", help="the directory that contains datasets/ and darknet/")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the trials whose DATA-NAME contains TEXT")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    options.out.mkdir(parents=True, exist_ok=True)
    install_baselines(options.peers)
    os.environ["OMP_NUM_THREADS"] = "1"
    free_cores = context.Queue()
    for core in (cores := os.sched_getaffinity(0)):
        free_cores.put(core)
    curves = {each: each.get_curve_path(options.out) for each in TRIALS}
    pending_trials = [each for each, curve in curves.items() if options.only in curve.name and not curve.exists()]
    with ProcessPoolExecutor(len(cores), context, pin_to_core, (free_cores,)) as pool:
        list(pool.map(partial(run_trial, options), pending_trials))
    plot_curves(options.out)
