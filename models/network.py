"""The network that a cfg describes."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor, nn

from ..cfg import Config
from ..cfg.config import IMAGE_INDEX
from ..cfg.layers import Dropout
from .dropblock import DropBlock
from .heads import Head
from .layers import ConvNormAct, Shortcut, build_layer, get_norm_window
from .norm import METHODS, CmBN


class Network(nn.Module):
    """Its weights hold no values until it is initialized or loaded."""

    def __init__(self, config: Config, layers: Iterable[nn.Module] | None = None) -> None:
        super().__init__()
        config.check_heads()
        self.config = config
        norms = config.norms
        self.layers = nn.ModuleList(layers or (build_layer(config, i, norms.get(i)) for i in range(len(config.nodes))))
        self.heads = [layer for layer in self.layers if isinstance(layer, Head)]
        self.last_reader = {source: index for index, node in enumerate(config.nodes) for source in node.sources}
        self.frozen_count = 0  # how many of the first layers get no gradient
        self.tie_weights()

    @property
    def convolutions(self) -> dict[int, ConvNormAct]:
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, ConvNormAct)}

    @property
    def norm_layers(self) -> dict[int, CmBN]:
        """The norm layers that have running statistics, by layer index."""
        return {index: layer.norm for index, layer in self.convolutions.items() if isinstance(layer.norm, CmBN)}

    def set_config(self, config: Config) -> None:
        """Adopt a `config` with the same layers, whose batch settings and norm methods may differ."""
        self.config, methods = config, config.norms
        for index, norm in self.norm_layers.items():
            norm.method, norm.window = METHODS[methods[index]], get_norm_window(config, methods[index])

    def tie_weights(self) -> None:
        convolutions = self.convolutions
        for index, layer in convolutions.items():
            if (owner := self.config.nodes[index].owner) is not None:
                layer.tie_weights(convolutions[owner])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.tie_weights()  # A move gives each module its own copy of a buffer.
        return self

    def set_iteration(self, iteration: int) -> None:
        """Set the frozen layers and the DropBlock schedule for `iteration`."""
        self.frozen_count = self.config.count_frozen_layers(iteration)
        for layer in self.layers:
            if isinstance(layer, DropBlock):
                layer.progress = iteration / self.config.net.max_batches

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each head's logits for `images`, (N, channels, height, width), RGB or gray from 0 to 1.

        The activations take the dtype of `images`; parameters and statistics keep their own.
        """
        return [head(x) for head, x in zip(self.heads, self.forward_features(images), strict=True)]

    def forward_features(self, images: Tensor) -> list[Tensor]:
        """Return each head's input for `images`."""
        outputs, maps = {IMAGE_INDEX: images}, []
        for index, (node, layer) in enumerate(zip(self.config.nodes, self.layers, strict=True)):
            sources = [outputs[source] for source in node.sources]
            outputs = {source: value for source, value in outputs.items() if self.last_reader[source] > index}
            if isinstance(layer, Head):
                maps.append(output := sources[0])
            else:
                output = (torch.no_grad()(layer.__call__) if index < self.frozen_count else layer)(*sources)
            if isinstance(node.layer, Dropout) and index - 1 in outputs:
                outputs[index - 1] = output  # Darknet drops in place.
            if index in self.last_reader:
                outputs[index] = output
        return maps

    @torch.no_grad()
    def fuse_conv_bn(self, dtype: torch.dtype) -> "Network":
        """Return a copy for inference that computes in `dtype`. Boxes are still decoded in float32."""
        layers = (
            each.fuse_conv_bn(dtype) if isinstance(each, ConvNormAct) else copy.deepcopy(each) for each in self.layers
        )
        return Network(self.config, layers).eval()

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """Use Darknet's initialization, but for two changes that speed up early training."""
        for index, layer in self.convolutions.items():
            bound = math.sqrt(2 / layer.conv.weight[0].numel())
            layer.conv.weight.uniform_(-bound, bound)
            if layer.conv.bias is not None:
                layer.conv.bias.zero_()
            # With zeroed residual branches, a deep network starts as a shallow one. ReLU has no gradient at 0.
            ends_branch = self.last_reader.get(index) == index + 1 and isinstance(self.layers[index + 1], Shortcut)
            if ends_branch and layer.norm is not None and not isinstance(layer.activation, nn.ReLU):
                layer.norm.weight.zero_()
        for index, head in zip(self.config.heads, self.heads, strict=True):
            layer = self.convolutions[index - 1]
            bias = layer.norm.bias if layer.norm is not None else layer.conv.bias
            assert bias is not None
            bias.copy_(head.get_initial_bias())
