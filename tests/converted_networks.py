"""A small network for `cmbn.convert`, and a plain training loop."""

import torch
from torch import nn

import cmbn

from blocks import make_images


def build_network():
    torch.manual_seed(0)
    first = nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
    second = nn.Conv2d(6, 8, 3, 2, groups=2, bias=False), nn.BatchNorm2d(8), nn.SiLU()
    return nn.Sequential(*first, *second, nn.Conv2d(8, 2, 1)).double()


def build_converted(**options):
    return cmbn.convert(build_network(), **{"burn_in": 0} | options)


def make_batches(updates=4, accumulated=3, dtype=torch.float64):
    torch.manual_seed(1)
    return [[make_images(1).to(dtype) for _ in range(accumulated)] for _ in range(updates)]


def train_model(model, batches, forward=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    for batch in batches:
        for inputs in batch:
            (forward or model)(inputs).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def list_values(model):
    return [*model.parameters(), *model.buffers()]
