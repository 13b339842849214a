"""ResNet-20 on CIFAR-10 in a plain PyTorch loop, through `cmbn.convert`. Its stem has stride 2, to save time."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cmbn
from cmbn.models.norm import METHODS
from cmbn.utils.images import find_images, read_image

from .simulated_methods import SIMULATED_METHODS
from .simulation import simulate_method
from .trial import BATCH, Result, Trial, get_device_name, get_time

WIDTHS = [16] * 4 + [32] * 3 + [64] * 3
LEARNING_RATE = 0.03


def build_conv_norm(method: str, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(outputs // 4, outputs) if method == "gn" else nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, method: str, inputs: int, outputs: int) -> None:
        super().__init__()
        first = build_conv_norm(method, inputs, outputs, 3, outputs // inputs)
        self.body = nn.Sequential(first, nn.ReLU(), build_conv_norm(method, outputs, outputs))
        self.skip = build_conv_norm(method, inputs, outputs, 1, 2) if outputs > inputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def build_resnet(method: str, stem_stride: int = 2) -> nn.Module:
    stem, blocks = build_conv_norm(method, 3, 16, 3, stem_stride), [Block(method, *pair) for pair in pairwise(WIDTHS)]
    model = nn.Sequential(stem, nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return model.to(memory_format=torch.channels_last)


def read_split(directory: Path) -> tuple[Tensor, Tensor]:
    """Return the images and labels of `directory`, which has one subdirectory per class."""
    classes = [find_images(each) for each in sorted(directory.glob("*/"))]
    pixels = np.stack([read_image(path) for paths in classes for path in paths])
    labels = torch.tensor([label for label, paths in enumerate(classes) for _ in paths])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), labels


def train_classifier(trial: Trial, directory: Path, device: torch.device) -> Result:
    """Train on `directory`'s train split, and score on its test split."""
    splits = (read_split(directory / split) for split in ("train", "test"))
    images, labels, test_images, test_labels = (tensor.to(device) for split in splits for tensor in split)
    torch.manual_seed(trial.seed)
    model, step_count = build_resnet(trial.method).to(device), trial.image_count // BATCH
    is_simulated, method = trial.engine == "simulation", METHODS.get(trial.method, METHODS["bn"])
    layers = simulate_method(model, SIMULATED_METHODS[trial.method]) if is_simulated else []
    mini_batch = BATCH if is_simulated else trial.mini_batch
    if method.accumulator and not is_simulated:
        cmbn.convert(model, step_count, method=trial.method)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, step_count, pct_start=0.05, cycle_momentum=False
    )
    order = torch.cat([torch.randperm(len(images)) for _ in range(trial.image_count // len(images) + 1)])
    start = get_time(device)
    for step, indices in enumerate(order[: step_count * BATCH].split(BATCH), 1):
        batch = images[indices] / 64 - 2
        for layer in layers:
            layer.set_schedule(*method.get_warmup_state(step, method.warmup_fraction * step_count), step / step_count)
        if method.is_exact and not is_simulated:
            with cmbn.collect_statistics(model):
                model(batch)
        for inputs, targets in zip(batch.split(mini_batch), labels[indices].split(mini_batch), strict=True):
            (F.cross_entropy(model(inputs), targets, reduction="sum") / BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    seconds = get_time(device) - start
    with torch.no_grad():
        logits = torch.cat([model.eval()(part / 64 - 2) for part in test_images.split(100)])
    accuracy = (logits.argmax(1) == test_labels).float().mean()
    return Result(float(accuracy), float(F.cross_entropy(logits, test_labels)), seconds, get_device_name(device))
