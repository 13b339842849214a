"""One training, and the file of finished ones."""

import csv
import time
from pathlib import Path
from typing import NamedTuple

import torch


class Task(NamedTuple):
    dataset: str
    size: int | tuple[int, int]
    channel_divisor: int
    image_count: int  # the default length


TASKS = {
    "cifar": Task("cifar", 32, 1, 100_000),
    "shapes": Task("shapes", 96, 4, 3_200),
    "bccd": Task("bccd", (160, 128), 4, 2_400),
    "aquarium": Task("aquarium", 160, 4, 2_400),
    "aquarium-full": Task("aquarium", 416, 1, 48_000),  # for a GPU
}


class Trial(NamedTuple):
    task: str
    method: str  # a norm method, renorm or mabn
    mini_batch: int
    engine: str  # product or simulation
    image_count: int
    seed: int
    settings: str = ""  # a detector's KEY=VALUE pairs, separated by spaces


class Result(NamedTuple):
    score: float  # on held-out images: accuracy, or mAP50
    loss: float  # on the test set for cifar; otherwise the mean over the last tenth of training
    seconds: float  # of training: CPU time, or on a GPU wall time
    device: str


BATCH = 16


def get_time(device: torch.device) -> float:
    return time.monotonic() if device.type == "cuda" else time.process_time()


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def read_results(path: Path) -> dict[Trial, Result]:
    rows = csv.DictReader(path.read_text("utf-8").splitlines() if path.exists() else ())
    return dict(
        tuple(kind(*(parse(row[name]) for name, parse in kind.__annotations__.items())) for kind in (Trial, Result))
        for row in rows
    )


def append_result(path: Path, trial: Trial, result: Result) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(Trial._fields + Result._fields)
        writer.writerow([*trial, f"{result.score:.4f}", f"{result.loss:.4f}", round(result.seconds), result.device])
