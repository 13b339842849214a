"""Measure how each training setting affects yolov4-tiny's early accuracy.

    python -m benchmarks.recipe [--full] [--jobs N]

Each run enables a different subset of the settings, in a Plackett-Burman design, so every run measures every
setting. All runs train on the same number of pixels. Prints each setting's effect on the validation mAP50.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from tabulate import tabulate

from cmbn.cfg import Config, load_config
from cmbn.cfg.overrides import (
    override_classes,
    override_heads,
    override_layers,
    override_net,
    override_size,
    rescale_schedule,
)
from cmbn.data.anchors import compute_kmeans_anchors
from cmbn.data.check import get_input_box_sizes
from cmbn.data.dataset import DatasetSplits
from cmbn.data.loader import TrainingDataset, iter_batches
from cmbn.data.multiscale import compute_mean_area
from cmbn.data.reader import read_dataset
from cmbn.engine.evaluation.evaluator import match_samples
from cmbn.engine.evaluation.metrics import compute_mean_ap
from cmbn.engine.inference.detector import Detector
from cmbn.engine.training.trainer import Trainer
from cmbn.models.io.checkpoint import Model
from cmbn.models.io.pretrained import build_network
from cmbn.models.io.weights_file import Header
from cmbn.utils.devices import init_training_device, select_precision

# The channel divisor, the input size, and the number of training images of that size.
SHORT_SCALE = (2, 320, 2_400)
FULL_SCALE = (1, 416, 20_000)
DATASETS = ("aquarium", "bccd")
NET_SETTINGS = {  # Each key has its value when off, and when on.
    "muon": (0, 1),
    "learning_rate": (0.001, 0.003),
    "policy": ("steps", "poly"),
    "grow_from": (1, 0.5),
}
HEAD_SETTINGS = {"iou_normalizer": (0.15, 0.5), "iou_thresh": (0.213, 0.4)}
SETTINGS = {**NET_SETTINGS, **HEAD_SETTINGS, "anchors": ("published", "refitted")}
GENERATOR_ROW = [1, 1, 0, 1, 1, 1, 0, 0, 0, 1, 0]  # quadratic residues modulo 11
DESIGN = np.array([*(np.roll(GENERATOR_ROW, shift) for shift in range(11)), [0] * 11])[:, : len(SETTINGS)]


def build_trial_config(
    enabled: np.ndarray, data: DatasetSplits, channel_divisor: int, size: int, image_count: int
) -> Config:
    """Return the config for `data` with the settings that are `enabled`, a row of `DESIGN`."""
    selected = {name: values[on] for (name, values), on in zip(SETTINGS.items(), enabled, strict=True)}
    config = override_size(override_classes(load_config("yolov4-tiny-cmbn"), len(data.names)), size)
    norm_indices = config.norms
    config = override_layers(
        config, lambda i, node: {"filters": node.layer.filters // channel_divisor} if i in norm_indices else {}
    )
    config = override_net(config, steps=(8000, 9000), scales=(0.1, 0.1), **{key: selected[key] for key in NET_SETTINGS})
    config = override_heads(override_net(config, subdivisions=2), **{key: selected[key] for key in HEAD_SETTINGS})
    if selected["anchors"] == "refitted":
        config = override_heads(
            config,
            anchors=compute_kmeans_anchors(get_input_box_sizes(config, data.splits["train"]), 6).sizes.round().tolist(),
        )
        config = override_layers(config, lambda index, _: {"mask": (0, 1, 2)} if index == max(config.heads) else {})
    return rescale_schedule(
        config, round(image_count / compute_mean_area(config, range(config.net.max_batches)) / config.net.batch)
    )


def run_trial(args: argparse.Namespace, run: tuple[int, str]) -> float:
    """Train `run`, a row index of `DESIGN` and a dataset name, and return its validation mAP50."""
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    torch.manual_seed(seed := run[0])
    device = init_training_device("auto")
    data = read_dataset(args.shared / "datasets" / run[1], "train", "val", decode=False)
    config = build_trial_config(DESIGN[seed], data, *(FULL_SCALE if args.full else SHORT_SCALE))
    trainer = Trainer(build_network(config, config.classes, None), device, select_precision("auto", device))
    for iteration, batch in enumerate(
        iter_batches(TrainingDataset(data.splits["train"], config, seed), 0, 0, False), 1
    ):
        trainer.train_step(iteration, batch)
    detector = Detector(Model(trainer.network, data.names, Header()), device, torch.float32)
    print(*run, score := compute_mean_ap(match_samples(detector, data.splits["val"])), flush=True)
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=2, help="concurrent runs, on one core each")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the directory that contains datasets/")
    parser.add_argument("--full", action="store_true", help="full width and longer runs, for a GPU")
    options = parser.parse_args()
    runs = [(row, name) for row in range(len(DESIGN)) for name in DATASETS]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        scores = np.reshape(list(pool.map(partial(run_trial, options), runs)), (-1, len(DATASETS)))
    effects, residuals, *_ = np.linalg.lstsq(np.column_stack((DESIGN, np.ones(len(DESIGN)))), scores)
    errors = 2 * np.sqrt(residuals / (len(DESIGN) - len(effects)) / len(DESIGN))
    names = [*(f"{name}: {off} to {on}" for name, (off, on) in SETTINGS.items()), "all off", "standard error"]
    print(
        tabulate(
            [[name, *row] for name, row in zip(names, [*effects, errors], strict=True)], DATASETS, "github", "+.3f"
        )
    )
