"""What a PyTorch user would write instead: the same graph in torch's own layers, in the usual loop."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cmbn.cfg import Config
from cmbn.cfg.overrides import to_darknet_config
from cmbn.data.loader import MiniBatch
from cmbn.engine.inference.backends import TorchBackend
from cmbn.models.loss import compute_loss
from cmbn.models.network import Network

from .inputs import build_initialized_network


class ReferenceCBN(nn.Module):
    """A reimplementation of the CBN authors' layer, which is not a package, written from the paper's description.

    Autograd gives the two Jacobians, and each slot of the window keeps both and the weight.
    """

    def __init__(self, conv: nn.Conv2d, window: int = 8) -> None:
        super().__init__()
        self.conv, self.slots = conv, deque(maxlen=window - 1)
        self.gamma, self.beta = (nn.Parameter(torch.full((conv.out_channels,), value)) for value in (1.0, 0.0))

    def forward(self, inputs: Tensor) -> Tensor:
        x, weight = self.conv(inputs), self.conv.weight
        current = torch.stack((x.mean((0, 2, 3)), x.square().mean((0, 2, 3))))
        jacobians = torch.stack([torch.autograd.grad(each.sum(), weight, retain_graph=True)[0] for each in current])
        compensated = [
            observed + (slot_jacobians * (weight.detach() - old_weight)).sum((2, 3, 4))
            for observed, slot_jacobians, old_weight in self.slots
        ]
        self.slots.append((current.detach(), jacobians, weight.detach().clone()))
        means, squares = torch.stack([current, *compensated]).unbind(1)
        mean = means.mean(0)
        gain = self.gamma * (squares.maximum(means**2).mean(0) - mean**2 + 1e-5).rsqrt()
        return x * gain[:, None, None] + (self.beta - mean * gain)[:, None, None]


def build_plain_network(config: Config, device: torch.device, is_tuned: bool, uses_cbn: bool = False) -> Network:
    network = build_initialized_network(to_darknet_config(config))
    for index, layer in network.convolutions.items():
        source = layer.conv
        shape = source.in_channels, source.out_channels, source.kernel_size, source.stride, source.padding
        conv = nn.Conv2d(*shape, groups=source.groups, bias=source.bias is not None)
        conv.load_state_dict(source.state_dict())
        parts = [conv] if layer.norm is None else [ReferenceCBN(conv)] if uses_cbn else [conv, nn.BatchNorm2d(shape[1])]
        activation = nn.Mish() if isinstance(layer.activation, nn.Mish) else layer.activation
        network.layers[index] = nn.Sequential(*parts, activation)
    return network.to(device, memory_format=torch.channels_last if is_tuned else torch.contiguous_format)


class PlainBackend(TorchBackend):
    """The plain network in float32, for a `Detector`."""

    def set_precision(self, precision: torch.dtype) -> None:
        self.network = build_plain_network(self.model.network.config, self.device, is_tuned=False).eval()

    def compute_logits(self, images: Tensor) -> list[Tensor]:
        return self.network(images.contiguous())


def make_plain_step(
    network: Network, device: torch.device, precision: torch.dtype
) -> Callable[[Sequence[MiniBatch]], None]:
    """It gets our loss and the cfg's optimizer, so that only the network and the loop differ."""
    is_tuned, net = precision != torch.float32, network.config.net
    optimizer = (torch.optim.Adam if net.adam else torch.optim.SGD)(network.parameters(), 1e-6, weight_decay=net.decay)

    def train_step(batch: Sequence[MiniBatch]) -> None:
        for pixels, targets in batch:
            images = pixels.to(device).permute(0, 3, 1, 2) / 255
            with torch.autocast(device.type, precision, enabled=is_tuned):
                outputs = network(images if is_tuned else images.contiguous())
            deltas, _ = compute_loss(network.heads, outputs, targets.to(device), *images.shape[2:])
            torch.autograd.backward(outputs, [delta / -net.batch for delta in deltas])
        optimizer.step()
        optimizer.zero_grad()

    return train_step
