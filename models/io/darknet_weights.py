"""Loading and saving a network's tensors as a `.weights` file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import InputError
from ...utils.files import open_atomic
from ..network import Network
from .weights_file import Header, WeightsFile


def iter_weight_tensors(network: Network) -> Iterator[tuple[int, str, Tensor]]:
    """Yield the layer index, name and tensor of everything in `network` that a `.weights` file stores, in order."""
    for index, layer in network.convolutions.items():
        if network.config.nodes[index].owner is not None:
            continue
        state = dict(layer.named_parameters()) | dict(layer.named_buffers())
        names = ("conv.bias", "norm.bias", "norm.weight", "norm.running_mean", "norm.running_var", "conv.weight")
        yield from ((index, name, state[name].detach()) for name in names if name in state)


def write_weights(network: Network, header: Header, path: Path) -> None:
    """Write `header` and the tensors of `network` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(header.to_bytes())
        for _, _, tensor in iter_weight_tensors(network):
            file.write(np.ascontiguousarray(tensor.cpu().numpy(), "<f4").data)


def load_weights(source: WeightsFile, network: Network) -> int:
    """Load the layers that `source` contains into `network`, and return their count."""
    layer_count = source.count_layers(network.config)
    with source.path.open("rb") as file:
        file.seek(source.get_header_size(network.config))
        for index, name, tensor in iter_weight_tensors(network):
            if index >= layer_count:
                break
            values = np.fromfile(file, "<f4", tensor.numel())
            if not np.isfinite(values).all():
                raise InputError(f"{source.path}: layer {index} holds NaN or infinity. Use an earlier backup.")
            if name == "norm.running_var" and values.min() < 0:
                raise InputError(f"{source.path}: layer {index} has a negative variance. Check that the cfg matches.")
            tensor.copy_(torch.from_numpy(values).view(tensor.shape))
    return layer_count
