"""From gradients to new weights: Darknet's SGD or Adam, and Muon for the convolutions if the cfg asks for it."""

from typing import Any

import torch
from torch import Tensor

from ...models.network import Network
from ...ops.streams import SideStreams
from .muon import Muon


class Optimizer:
    """All its state is allocated at the start and changes in place, so that a CUDA graph can replay `step`."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self.muon = Muon(network)
        self.base_optimizer = build_optimizer(network, set(self.muon.weights), device)

    def step(
        self, learning_rate: Tensor | float, is_rejected: Tensor, loss_scale: Tensor, streams: SideStreams
    ) -> None:
        """Update the weights from their gradients over `loss_scale`, unless the device flag `is_rejected` is set."""
        for group in self.base_optimizer.param_groups:
            group["lr"] = learning_rate
        if self.base_optimizer.defaults["fused"]:  # As for GradScaler, it unscales and skips on the device.
            vars(self.base_optimizer).update(found_inf=is_rejected.float(), grad_scale=loss_scale)
        self.base_optimizer.step()
        self.muon.step(learning_rate, is_rejected, loss_scale, streams)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.base_optimizer.state_dict()["state"], "muon": self.muon.momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, values in self.state_dict()["state"].items():
            for name, value in values.items():
                value.copy_(state["state"][index][name])
        for index, momentum in enumerate(self.muon.momenta):
            momentum.copy_(state["muon"][index])


def build_optimizer(network: Network, excluded: set[Tensor], device: torch.device) -> torch.optim.Optimizer:
    """Return Darknet's update rule, for a loss that is divided by the batch, on all parameters but `excluded`."""
    net, is_fused = network.config.net, device.type != "meta"
    parameters = [each for each in network.parameters() if each not in excluded]
    if net.adam:
        options: dict[str, Any] = {"betas": (net.beta1, net.beta2), "eps": net.eps / net.batch}
        adam = torch.optim.Adam(
            parameters, weight_decay=net.decay, fused=is_fused, capturable=device.type == "cuda", **options
        )
        vars(adam)["_warned_capturable_if_run_uncaptured"] = True  # The first step of each shape is eager on purpose.
        for each in parameters:
            step = each.new_zeros(()) if is_fused else torch.zeros(())
            adam.state[each] = {"step": step, "exp_avg": torch.zeros_like(each), "exp_avg_sq": torch.zeros_like(each)}
        return adam
    weights, vectors = ([each for each in parameters if (each.ndim > 1) == decays] for decays in (True, False))
    groups: list[dict[str, Any]] = [{"params": weights, "weight_decay": net.decay}, {"params": vectors}]
    sgd = torch.optim.SGD(groups, momentum=net.momentum, fused=is_fused)
    for parameter in parameters:
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
