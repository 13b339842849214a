"""A small U-Net at a batch of 1, with `convert` told and not told the run's length.

    python -m benchmarks.accuracy.segmentation

Each image shows one of two classes, which differ in brightness. The statistics of one image hide that difference.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cmbn

STEP_COUNT, SEED_COUNT, SIDE = 300, 3, 24


def build_block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = build_block(1, 8)
        self.inner = nn.Sequential(build_block(8, 16, 2), build_block(16, 8), nn.Upsample(scale_factor=2))
        self.head = nn.Sequential(build_block(16, 8), nn.Conv2d(8, 3, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(torch.cat((x := self.stem(x), self.inner(x)), 1))


def generate_samples(count: int) -> tuple[Tensor, Tensor]:
    """Return noisy images of one disk each, and their labels. The disk's brightness is its class."""
    positions = torch.stack(torch.meshgrid(*[torch.arange(SIDE)] * 2, indexing="ij"), -1)
    distances = (positions - SIDE * torch.rand(count, 1, 1, 2)).norm(dim=-1)
    labels = (distances < 3 + 12 * torch.rand(count, 1, 1)) * torch.randint(1, 3, (count, 1, 1))
    return labels[:, None] + 0.3 * torch.randn(count, 1, SIDE, SIDE), labels


def measure_iou(prepare: Callable[[nn.Module], nn.Module], seed: int) -> float:
    """Train a U-Net after `prepare`, and return its mean IoU over the two classes."""
    torch.manual_seed(seed)
    model = prepare(UNet())
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    for _ in range(STEP_COUNT):
        images, labels = generate_samples(1)
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    images, labels = generate_samples(200)
    with torch.no_grad():
        actual, expected = (
            F.one_hot(each, 3)[..., 1:].flatten(0, 2) for each in (model.eval()(images).argmax(1), labels)
        )
    return float(((actual & expected).sum(0) / (actual | expected).sum(0)).mean())


if __name__ == "__main__":
    variants = {"BN": lambda model: model, "convert(model)": cmbn.convert}
    variants[f"convert(model, steps={STEP_COUNT})"] = partial(cmbn.convert, steps=STEP_COUNT)
    for name, prepare in variants.items():
        print(f"{name:28}", *(f"{measure_iou(prepare, seed):.3f}" for seed in range(SEED_COUNT)), flush=True)
