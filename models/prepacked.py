"""Inference on an x86 CPU, where torch would otherwise reorder each weight to oneDNN's layout on every call."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..ops.winograd import select_winograd_transform
from .convolution import Conv2d
from .network import Network


class Prepacked(nn.Module):
    """A convolution and its activation. The best weight layout depends on the input shape, so the first call packs."""

    run: Callable[[Tensor], Tensor]

    def __init__(self, conv: Conv2d, activation: nn.Module) -> None:
        super().__init__()

        def pack_and_run(x: Tensor) -> Tensor:
            self.run = pack_convolution(conv, activation, x)  # This also releases the unpacked weight.
            return self.run(x)

        self.run = pack_and_run

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x)


def pack_convolution(conv: Conv2d, activation: nn.Module, example: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that applies `conv` and `activation`, optimized for the shape of `example`."""
    weight, bias = conv.weight.detach(), conv.bias
    assert bias is not None
    if transform := select_winograd_transform(conv, example):
        transformed_weight = transform.transform_weight(weight)
        return lambda x: activation(transform.convolve(x, transformed_weight).add_(bias[:, None, None]))
    geometry = conv.padding, conv.stride, conv.dilation, conv.groups
    weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, example.shape)
    convolve = torch.ops.mkldnn._convolution_pointwise
    if isinstance(activation, nn.LeakyReLU):  # oneDNN applies it while the result is still in registers.
        return lambda x: convolve(x, weight, bias, *geometry, "leaky_relu", [activation.negative_slope], "")
    return lambda x: activation(convolve(x, weight, bias, *geometry, "none", [], ""))


def prepack_weights(fused: Network, dtype: torch.dtype) -> None:
    """Replace the convolutions of `fused` in place, if oneDNN computes in `dtype` natively."""
    feature = {torch.float32: "avx2", torch.bfloat16: "avx512_bf16"}.get(dtype, "")
    if torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get(feature):
        for index, layer in enumerate(fused.layers):
            if isinstance(layer, nn.Sequential) and len(layer) == 2:
                fused.layers[index] = Prepacked(*layer)
