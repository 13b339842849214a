"""One convolution and its norm layer in float64, driven as the trainer drives a network."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cmbn.models.norm import METHODS, CmBN, NormController, Phase
from cmbn.models.norm.norm_pass import Kernels

GEOMETRIES = [
    {"kernel_size": 1, "bias": False},
    {"kernel_size": 3, "padding": 1, "bias": False},
    {"kernel_size": 3, "padding": 1, "stride": 2, "bias": True},
    {"kernel_size": 3, "padding": 2, "dilation": 2, "groups": 2, "bias": True},
    {"kernel_size": (2, 5), "padding": (0, 3), "stride": (3, 1), "groups": 2, "bias": False},
]
geometries = pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
EXACT = {"rtol": 0, "atol": 1e-12}
KERNELS = Kernels()


class Block(nn.Module):
    def __init__(self, geometry=GEOMETRIES[1], window=16, dtype=torch.float64, method="cmbn", image_count=1):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(4, 6, dtype=dtype, **geometry)
        self.norm = CmBN(self.conv, METHODS[method], window)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        nn.init.normal_(self.norm.bias)
        self.phase, self.min_fraction = Phase.ACCUMULATE, 0.0
        self.controller = NormController({"norm": self.norm}, image_count)
        self.accumulator = self.controller.accumulators[0]
        for parameter in self.parameters():
            parameter.grad = torch.zeros_like(parameter)

    def upload_plans(self, plans):
        return [
            (plan.variant, torch.tensor(plan.coefficients, dtype=self.norm.weight.dtype).unbind()) for plan in plans
        ]

    @contextmanager
    def run_pass(self, inputs, x=None):
        """Yields the output. The block may run its backward pass."""
        self.controller.groups[0].image_count = len(inputs)
        with self.controller.run_pass(
            self.upload_plans(self.controller.plan_pass(self.phase, self.min_fraction)), KERNELS
        ):
            yield self.norm.layer_pass.normalize_input(
                self.conv(inputs) if x is None else x, inputs, self.norm.weight, self.norm.bias
            )

    def forward(self, inputs):
        with self.run_pass(inputs) as y:
            return y.detach()

    def normalize_plainly(self, x):
        return F.batch_norm(x, None, None, self.norm.weight, self.norm.bias, training=True)

    def complete_gradients(self):
        self.controller.add_parameter_gradients(self.upload_plans([self.accumulator.plan_update()]), KERNELS.streams)

    def compensate_moments(self):
        self.controller.compensate_moments(self.upload_plans(self.controller.plan_update()), KERNELS.streams)

    def train_step(self, mini_batches, learning_rate=0.05):
        outputs = []
        for inputs in mini_batches:
            with self.run_pass(inputs) as y:
                y.sin().mean().backward()
            outputs.append(y.detach())
        self.complete_gradients()
        for parameter in self.parameters():
            parameter.data -= learning_rate * parameter.grad
        self.zero_grad(set_to_none=False)
        self.compensate_moments()
        return torch.cat(outputs)

    def clone_state(self):
        return {key: value.clone() for key, value in (self.state_dict() | self.controller.state_dict()["norm"]).items()}


def make_images(count, height=7, width=8):
    return torch.randn(count, 4, height, width, dtype=torch.float64) + torch.randn(count, 4, 1, 1) + 1


def flatten_channels(x):
    return x.transpose(0, 1).flatten(1)
