"""The cfg's activations and their gradients.

Torch's CPU kernel for Mish, x·tanh(softplus(x)), evaluates three transcendental functions and is the largest cost of
YOLOv4 after the convolutions. One is enough: with s = sigmoid(x), 1 / tanh(softplus(x)) = 1 / (s - s²/2) - 1.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
aten = torch.ops.aten


def compute_mish(x: Tensor) -> Tensor:
    if not x.is_cpu:
        return nn.functional.mish(x)
    s = x.sigmoid()  # The rest is in place, since allocation costs more than the arithmetic.
    divisor = s.addcmul_(s, s, value=-0.5).reciprocal_().sub_(1)
    return torch.div(x, divisor, out=divisor)


def compute_mish_gradient(dy: Tensor, x: Tensor) -> Tensor:
    if not x.is_cpu:
        return aten.mish_backward(dy, x)  # type: ignore[no-any-return]
    # With r = 1 - s and u = 1 / (1 + r²), the derivative is 2u - 1 + 4·x·s·(r·u)². Unlike the usual form
    # in 1 - tanh², it does not cancel in bfloat16.
    s = x.sigmoid()
    r = 1 - s
    u = r.square().add_(1).reciprocal_()
    r.mul_(u).square_()
    return u.add_(u).sub_(1).addcmul_(r, s.mul_(x), value=4).mul_(dy)


class MishFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return compute_mish(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return compute_mish_gradient(dy, *ctx.saved_tensors)


class Mish(nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return super().forward(input)
        output: Tensor = MishFunction.apply(input)
        return output


class Activation(NamedTuple):
    module: nn.Module  # stateless; it may overwrite its input
    backward: Callable[[Tensor, Tensor], Tensor]  # (dy, input) to the input's gradient


ACTIVATIONS: Mapping[str, Activation] = {
    "linear": Activation(nn.Identity(), lambda dy, _: dy),
    "leaky": Activation(nn.LeakyReLU(0.1, inplace=True), lambda dy, x: aten.leaky_relu_backward(dy, x, 0.1, False)),
    "relu": Activation(nn.ReLU(inplace=True), lambda dy, x: aten.threshold_backward(dy, x, 0)),
    "mish": Activation(Mish(), compute_mish_gradient),
    "swish": Activation(nn.SiLU(), aten.silu_backward),
    "logistic": Activation(nn.Sigmoid(), lambda dy, x: aten.sigmoid_backward(dy, x.sigmoid())),
    "relu6": Activation(nn.ReLU6(), lambda dy, x: aten.hardtanh_backward(dy, x, 0, 6)),
    "elu": Activation(nn.ELU(), lambda dy, x: aten.elu_backward(dy, 1, 1, 1, False, x)),
    "selu": Activation(nn.SELU(), lambda dy, x: aten.elu_backward(dy, SELU_ALPHA, SELU_SCALE, 1, False, x)),
    "gelu": Activation(nn.GELU("tanh"), lambda dy, x: aten.gelu_backward(dy, x, approximate="tanh")),
    "tanh": Activation(nn.Tanh(), lambda dy, x: aten.tanh_backward(dy, x.tanh())),
}
