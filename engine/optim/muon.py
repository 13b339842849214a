"""Muon (Jordan et al., 2024): a weight moves equally far along every singular direction of its momentum."""

import math
from functools import reduce

import torch
from torch import Tensor

from ...models.network import Network
from ...ops.streams import SideStreams

# a·s + b·s³ + c·s⁵, applied a few times, takes every singular value s that is not tiny to about 1.
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
NEWTON_SCHULZ_STEPS = 4
ADAM_RMS_SCALE = 0.2  # the RMS of a step over the learning rate, so that one learning rate serves Adam too


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with singular values near 1. It iterates on the Gram matrix of the shorter side, to save work."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    gram = matrix @ matrix.T
    bound = gram.norm().clamp_min_(torch.finfo(gram.dtype).tiny)  # on the square of the largest singular value
    gram /= bound
    factors: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(torch.addmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal().add_(a)
    return reduce(torch.matmul, factors).mul_(bound.rsqrt_()) @ matrix


class Muon:
    """It takes the weights of the normalized, ungrouped convolutions, and leaves the rest to another optimizer."""

    def __init__(self, network: Network) -> None:
        self.net = network.config.net
        layers = (each for each in network.convolutions.values() if each.norm is not None and each.conv.groups == 1)
        self.weights = list(dict.fromkeys(layer.conv.weight for layer in layers)) if self.net.muon else []
        self.momenta = [torch.zeros_like(weight) for weight in self.weights]

    @torch.no_grad()
    def step(
        self, learning_rate: Tensor | float, is_rejected: Tensor, loss_scale: Tensor, streams: SideStreams
    ) -> None:
        """If the device flag `is_rejected` is set, nothing changes."""
        step_size, beta = -learning_rate * ~is_rejected, self.net.momentum
        for index, (weight, momentum) in enumerate(zip(self.weights, self.momenta, strict=True)):
            if weight.grad is None:
                continue
            with streams.fork(index):
                gradient = weight.grad / loss_scale
                torch.where(is_rejected, momentum, gradient, out=gradient)
                nesterov = gradient.lerp_(momentum.lerp_(gradient, 1 - beta), beta).movedim(1, -1)
                direction = orthogonalize_matrix(rows := nesterov.flatten(1)).reshape(nesterov.shape).movedim(-1, 1)
                direction.mul_(ADAM_RMS_SCALE * math.sqrt(max(rows.shape))).add_(weight, alpha=self.net.decay)
                weight.addcmul_(direction, step_size)
                del gradient, nesterov, rows, direction  # A layer's temporaries must not outlive its turn.
        streams.join()
