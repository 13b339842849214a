"""Darknet's layers as modules. Each takes the outputs of its sources, in the cfg's order."""

import copy
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ..cfg import Config, heads
from ..cfg import layers as cfg
from ..ops.activations import ACTIVATIONS
from .convolution import Conv2d
from .dropblock import DropBlock
from .heads import GaussianHead, RegionHead, YoloHead
from .norm import METHODS, CmBN, ImageNorm
from .recompute import is_recomputing, register_recompute

DENORMAL_THRESHOLD = 1e-20


def build_activation(name: str) -> nn.Module:
    """Return a module that may overwrite its input."""
    return copy.deepcopy(ACTIVATIONS[name].module)


class ConvNormAct(nn.Module):
    def __init__(self, layer: cfg.Convolutional, channels: int, method: str | None, window: int) -> None:
        super().__init__()
        dilation = layer.dilation if layer.size > 1 else 1
        geometry = layer.size, layer.stride, layer.effective_padding * dilation, dilation, layer.groups
        self.conv = Conv2d(channels, layer.filters, *geometry, bias=not method)
        self.norm: CmBN | ImageNorm | None = None
        if method in METHODS:
            self.norm = CmBN(self.conv, METHODS[method], window)
        elif method:
            self.norm = ImageNorm(method, layer.filters)
        self.activation_name = layer.activation
        self.activation = build_activation(layer.activation)

    def forward(self, inputs: Tensor) -> Tensor:
        x, norm, activation = self.conv(inputs), self.norm, self.activation.forward
        if isinstance(norm, CmBN) and (layer_pass := norm.layer_pass):
            layer_pass.activation = self.activation_name
            layer_pass.saves_output = x.is_cpu and self.is_in_place and not is_recomputing()
            y = layer_pass.normalize_input(x, inputs, norm.weight, norm.bias)
            return register_recompute(y, partial(layer_pass.forward, x, norm.weight, norm.bias))
        if isinstance(norm, ImageNorm):
            # An in-place activation saves its output under the identity of its input.
            normalized = register_recompute(norm(x), lambda: activation(norm(x)) if self.is_in_place else norm(x))
            return register_recompute(activation(normalized), lambda: activation(norm(x)))
        output: Tensor = activation(x if norm is None else norm(x))
        return output

    @property
    def is_in_place(self) -> bool:
        return getattr(self.activation, "inplace", False)

    def tie_weights(self, owner: "ConvNormAct") -> None:
        """Use the parameters and running statistics of `owner`. The accumulated statistics stay this layer's."""
        for module, source in ((self.conv, owner.conv), (self.norm, owner.norm)):
            if module is not None and source is not None:
                for name, value in (*source.named_parameters(), *source.named_buffers()):
                    setattr(module, name, value)

    def fuse_conv_bn(self, dtype: torch.dtype) -> nn.Module:
        """Return a copy for inference in `dtype`, with any running statistics folded into the weight."""
        conv, norm = copy.deepcopy(self.conv), self.norm
        if isinstance(norm, ImageNorm):
            return nn.Sequential(conv, copy.deepcopy(norm), self.activation).to(dtype)
        if norm is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, None, *statistics, norm.weight, norm.bias)
        # Weight decay leaves denormal numbers in dead filters, and many CPUs take a hundred times as long on those.
        conv.weight.copy_(F.hardshrink(conv.weight, DENORMAL_THRESHOLD))
        return nn.Sequential(conv.to(dtype), self.activation)


class Maxpool(nn.Module):
    def __init__(self, layer: cfg.Maxpool) -> None:
        super().__init__()
        self.size, self.stride, self.padding = layer.window, layer.stride, layer.total_padding

    def forward(self, x: Tensor) -> Tensor:
        # Darknet puts the odd cell of padding after the data. Rounding the output's size up does the same.
        before, odd = divmod(self.padding, 2)
        if self.padding == self.size - 1 and not (odd and self.stride != 2):
            return F.max_pool2d(x, self.size, self.stride, before, ceil_mode=bool(odd))
        return F.max_pool2d(F.pad(x, (before, before + odd) * 2, value=-torch.inf), self.size, self.stride)


class Route(nn.Module):
    def __init__(self, layer: cfg.Route) -> None:
        super().__init__()
        self.groups, self.group = layer.groups, layer.group_id

    def forward(self, *sources: Tensor) -> Tensor:
        if self.groups > 1:
            widths = (int(source.shape[1]) // self.groups for source in sources)
            return torch.cat(
                [x[:, self.group * n : (self.group + 1) * n] for x, n in zip(sources, widths, strict=True)], 1
            )
        return torch.cat(sources, 1) if len(sources) > 1 else sources[0]


class Shortcut(nn.Module):
    def __init__(self, layer: cfg.Shortcut) -> None:
        super().__init__()
        self.activation = build_activation(layer.activation)

    def forward(self, *sources: Tensor) -> Tensor:
        total: Tensor = self.activation(reduce(add_leading_channels, sources))
        return total


def add_leading_channels(x: Tensor, other: Tensor) -> Tensor:
    """Return `x` plus the channels of `other` that it has too."""
    count, other_count = int(x.shape[1]), int(other.shape[1])  # Integers are constants in an export.
    if count > other_count:
        return torch.cat((x[:, :other_count] + other, x[:, other_count:]), 1)
    return x + (other[:, :count] if count < other_count else other)


class Multiply(nn.Module):
    def __init__(self, layer: cfg.Product) -> None:
        super().__init__()
        self.activation = build_activation(layer.activation)

    def forward(self, scales: Tensor, x: Tensor) -> Tensor:
        product: Tensor = self.activation(x * scales)
        return product


class Reorg(nn.Module):
    def __init__(self, layer: cfg.Reorg3d) -> None:
        super().__init__()
        self.stride, self.is_legacy = layer.stride, isinstance(layer, cfg.Reorg)

    def forward(self, x: Tensor) -> Tensor:
        (images, channels, height, width), side = x.shape, self.stride
        # YOLOv2 reads the same memory as a larger map with fewer channels, and its weights have learned that.
        grid = (channels // side**2, height, width) if self.is_legacy else (channels, height // side, width // side)
        squares = x.reshape(images, grid[0], grid[1], side, grid[2], side).permute(0, 3, 5, 1, 2, 4)
        return squares.reshape(images, -1, height // side, width // side)


def get_norm_window(config: Config, method: str | None) -> int:
    """Return the number of images that the statistics of `method` cover."""
    return config.net.batch if method in METHODS and METHODS[method].is_exact else config.net.norm_window


def build_layer(config: Config, index: int, method: str | None) -> nn.Module:
    node = config.nodes[index]
    match node.layer:
        case cfg.Convolutional() as layer:
            return ConvNormAct(layer, node.inputs[0].channels, method, get_norm_window(config, method))
        case cfg.Maxpool() as layer:
            return Maxpool(layer)
        case cfg.Route() as layer:
            return Route(layer)
        case cfg.Shortcut() as layer:
            return Shortcut(layer)
        case cfg.Upsample(stride=stride):
            return nn.Upsample(scale_factor=stride)
        case cfg.Dropout() as layer:
            return DropBlock(layer) if layer.dropblock else nn.Dropout(layer.probability)
        case cfg.Avgpool():
            return nn.AdaptiveAvgPool2d(1)
        case cfg.Product() as layer:
            return Multiply(layer)
        case cfg.Reorg3d() as layer:
            return Reorg(layer)
        case heads.GaussianYolo() as layer:
            return GaussianHead(layer)
        case heads.Yolo() as layer:
            return YoloHead(layer)
        case heads.Region() as layer:
            return RegionHead(layer)
    raise TypeError(f"no module for {node.layer}")
