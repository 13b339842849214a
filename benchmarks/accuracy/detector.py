"""yolov4, with all 107 norm layers, in our own trainer."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from cmbn.cfg import Config, load_config
from cmbn.cfg.overrides import (
    override_classes,
    override_layers,
    override_net,
    override_size,
    rescale_schedule,
)
from cmbn.data.dataset import DatasetSplits
from cmbn.data.loader import MiniBatch, TrainingDataset, iter_batches
from cmbn.data.reader import read_dataset
from cmbn.data.synthetic import generate_dataset
from cmbn.engine.evaluation.evaluator import match_samples
from cmbn.engine.evaluation.metrics import compute_mean_ap
from cmbn.engine.inference.detector import Detector
from cmbn.engine.optim.schedule import Schedule
from cmbn.engine.training.builder import build_trainer
from cmbn.engine.training.setup.defaults import refit_anchors
from cmbn.engine.training.setup.demo import configure_demo
from cmbn.engine.training.setup.overrides import apply_values
from cmbn.engine.training.trainer import Trainer
from cmbn.models.io.checkpoint import Model
from cmbn.models.io.weights_file import Header
from cmbn.models.network import Network
from cmbn.models.norm import METHODS
from cmbn.utils.devices import select_precision

from .simulated_methods import SIMULATED_METHODS
from .simulation import simulate_method
from .trial import BATCH, TASKS, Result, Trial, get_device_name, get_time

SHAPES_COUNTS = {"train": 3000, "val": 300}


def build_config(trial: Trial, dataset: DatasetSplits) -> Config:
    task, config = TASKS[trial.task], override_classes(load_config("yolov4-cmbn"), len(dataset.names))
    norms = config.norms
    config = override_layers(
        override_size(config, task.size),
        lambda index, node: {"filters": node.layer.filters // task.channel_divisor} if index in norms else {},
    )
    if task.dataset == "shapes":
        config = configure_demo(config, torch.device("cpu"), torch.float32, keep_size=True)
        config = override_net(config, learning_rate=0.004)
    else:
        config = refit_anchors(config, dataset.splits["train"])
    config = apply_values(config, dict(pair.split("=") for pair in trial.settings.split()))
    if trial.engine == "simulation":
        config = override_net(config, batch=BATCH, subdivisions=1, norm="bn")
    else:
        config = override_net(config, batch=BATCH, subdivisions=BATCH // trial.mini_batch, norm=trial.method)
    return rescale_schedule(config, trial.image_count // BATCH)


def train_simulated(
    network: Network, method: str, batches: Iterable[Sequence[MiniBatch]], device: torch.device
) -> list[float]:
    """Train `network` as `method` would at mini-batch 1, on `batches` of one mini-batch each. Return the losses."""
    layers, net, losses = simulate_method(network, SIMULATED_METHODS[method]), network.config.net, []
    trainer, schedule = Trainer(network, device, torch.float32), Schedule(net, METHODS.get(method, METHODS["bn"]))
    for step, batch in enumerate(batches, 1):
        for layer in layers:
            layer.set_schedule(schedule.get_norm_phase(step), schedule.get_min_fraction(step), step / net.max_batches)
        losses.append(trainer.train_step(step, batch))
    for layer in layers:
        layer.hook.remove()
    return losses


def train_detector(trial: Trial, shared: Path, device: torch.device) -> Result:
    """Each method has its default warm-up and frozen phase. The last weights are scored on the validation split."""
    with tempfile.TemporaryDirectory() as scratch:
        name, size = TASKS[trial.task][:2]
        path = (
            generate_dataset(Path(scratch), size, SHAPES_COUNTS, 0) if name == "shapes" else shared / "datasets" / name
        )
        dataset = read_dataset(path, "train", "val", decode=False)
        torch.manual_seed(trial.seed)
        network = Network(config := build_config(trial, dataset))
        network.initialize_weights()
        batches = iter_batches(
            TrainingDataset(dataset.splits["train"], config, trial.seed), 0, 0, device.type == "cuda"
        )
        start = get_time(device)
        if trial.engine == "simulation":
            losses = train_simulated(network, trial.method, batches, device)
        else:
            trainer = build_trainer(network, device, select_precision("auto", device))
            losses = [trainer.train_step(iteration, batch) for iteration, batch in enumerate(batches, 1)]
        seconds = get_time(device) - start
        detector = Detector(Model(network, dataset.names, Header()), device, torch.float32)
        map50 = compute_mean_ap(match_samples(detector, dataset.splits["val"]))
    return Result(map50, float(np.nanmean(losses[-len(losses) // 10 :])), seconds, get_device_name(device))
