"""Benchmarks of training. cmbn is in its accumulation phase, which is its slowest."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path

import cv2
import torch
import torch.nn.functional as F

import cmbn
from cmbn.cfg import Config
from cmbn.cfg.overrides import override_classes, override_heads, override_net, to_darknet_config
from cmbn.data.loader import MiniBatch, TrainingDataset, iter_batches
from cmbn.data.reader import read_dataset
from cmbn.engine.training.builder import build_trainer

from ..accuracy.classifier import build_resnet
from . import baselines
from .harness import Baseline, BenchmarkContext, Cases
from .inputs import (
    BATCH,
    FULL,
    TINY,
    build_initialized_network,
    init_device_and_precision,
    make_config,
    make_random_batch,
    write_yolo_split,
)
from .plain import build_plain_network, make_plain_step
from .runner import Job

Step = Callable[[Sequence[MiniBatch]], object]
SIZES = [(TINY, 416, 2), (FULL, 416, 1), (FULL, 160, 4)]  # cfg, side, mini-batch


def make_cmbn_step(config: Config, device: str, precision: str = "auto", recompute: bool = False) -> Step:
    trainer = build_trainer(
        build_initialized_network(config), *init_device_and_precision(device, precision), recompute=recompute
    )
    trainer.schedule.get_learning_rate = lambda _: 1e-6  # Noise must not make it diverge.
    return partial(trainer.train_step, config.net.max_batches * 3 // 4)


def make_baseline_step(
    config: Config, device: str, precision: str = "auto", convert: bool = False, uses_cbn: bool = False
) -> Step:
    target, dtype = init_device_and_precision(device, precision)
    network = build_plain_network(config, target, precision == "auto", uses_cbn)
    return make_plain_step(cmbn.convert(network, burn_in=0) if convert else network, target, dtype)


def make_synthetic_job(make: Callable[..., Step], config: Config, *args: object, **options: object) -> Job:
    return partial(make(config, *args, **options), make_random_batch(config))


def make_dataset_job(
    data: Path, step_count: int, make: Callable[..., Step], config: Config, *args: object, **options: object
) -> Job:
    """As in a real run, the loader starts once: after a fork, each page of memory faults again."""
    step, samples = make(config, *args, **options), read_dataset(data, "train", decode=False).splits["train"]
    stream = iter_batches(TrainingDataset(samples, config, 0), 0, 1, False)
    return lambda: [step(batch) for batch in islice(stream, step_count)]


def make_configs() -> dict[str, Config]:
    """yolov4 takes Adam, as the baselines do: at these sizes on a CPU, Muon would hide the passes."""
    return {
        f"{cfg} at {side}, {part} at a time": override_net(make_config(cfg, side, part), muon=int(cfg == TINY))
        for cfg, side, part in SIZES
    }


def build_training_cases(context: BenchmarkContext) -> Cases:
    """From the aquarium's files to updated weights, with one loader worker."""
    data, cases = context.shared / "datasets/aquarium", {}
    image_list = write_yolo_split(data) / "train.txt"
    for title, config in make_configs().items():
        config, step_count = override_heads(override_classes(config, 7), random=0), 2 if "tiny" in title else 1
        (cfg := Path(f"{len(cases)}.cfg")).write_text(
            override_net(to_darknet_config(config), momentum=0.9).text()
        )  # pytorchyolo needs that key.
        make_job, net = partial(make_dataset_job, data, step_count), config.net
        cases[f"{title}: {step_count * BATCH} images"] = {
            "cmbn": partial(make_job, make_cmbn_step, config, context.device),
            f"cmbn, {context.alternate_precision}": partial(
                make_job, make_cmbn_step, config, context.device, context.alternate_precision
            ),
            "pytorchyolo": Baseline(
                partial(
                    baselines.make_pytorchyolo_training_job,
                    cfg,
                    image_list,
                    net.width,
                    net.mini_batch,
                    step_count,
                    BATCH,
                )
            ),
            "the paper's CBN (reimplemented)": partial(
                make_job, make_baseline_step, config, context.device, "fp32", uses_cbn=True
            ),
        }
    return cases


def build_methods_cases(context: BenchmarkContext) -> Cases:
    """One update of 16 images in our trainer."""
    names = ("bn", "cmbn", "cmbn-exact", "cmbn-darknet", "cbn", "gn")
    return {
        title: {
            name: partial(make_synthetic_job, make_cmbn_step, override_net(config, norm=name), context.device)
            for name in names
        }
        | {"cmbn, recomputing": partial(make_synthetic_job, make_cmbn_step, config, context.device, recompute=True)}
        for title, config in make_configs().items()
    }


def make_resnet_job(convert: bool) -> Job:
    model, images, labels = build_resnet("bn", stem_stride=1), torch.randn(BATCH, 3, 32, 32), torch.arange(BATCH) % 10
    model = cmbn.convert(model, burn_in=0) if convert else model
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def train_step() -> None:
        for inputs, targets in zip(images.split(2), labels.split(2), strict=True):
            F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return train_step


def build_convert_cases(context: BenchmarkContext) -> Cases:
    """One update of 16 images in a plain loop, before and after `cmbn.convert`."""
    jobs = {
        title: partial(make_synthetic_job, make_baseline_step, config, context.device)
        for title, config in make_configs().items()
    }
    jobs["ResNet-20 at 32, 2 at a time, on the CPU"] = make_resnet_job
    return {
        title: {"plain": partial(job, convert=False), "converted": partial(job, convert=True)}
        for title, job in jobs.items()
    }


def make_loading_job(data: Path, side: int, is_cold: bool) -> Job:
    cv2.setNumThreads(0)
    config = override_heads(override_net(make_config(TINY, side), mosaic=1), random=0)
    samples, indices = read_dataset(data, "train", decode=False).splits["train"], count()
    cached = TrainingDataset(samples, config, 0)

    def load_epoch() -> None:
        source = TrainingDataset(samples, config, 0) if is_cold else cached
        for index in islice(indices, len(samples)):
            source[index]

    return load_epoch


def build_loading_cases(context: BenchmarkContext) -> Cases:
    """An epoch of augmented images with mosaic, on one core."""
    cases = {}
    for name, side in (("aquarium", 416), ("bccd", 608)):
        data = context.shared / "datasets" / name
        cases[f"{name} at {side}"] = {
            "cmbn": partial(make_loading_job, data, side, is_cold=False),
            "cmbn, the first epoch": partial(make_loading_job, data, side, is_cold=True),
            "ultralytics": Baseline(
                partial(baselines.make_ultralytics_loading_job, write_yolo_split(data) / "images", 7, side)
            ),
        }
    return cases
