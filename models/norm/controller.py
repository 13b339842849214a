"""All norm layers of a network, driven through each pass and each weight update together."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ...ops.norm_act import Mode
from ...ops.streams import SideStreams
from .accumulators import CmBNAccumulator, Coefficients, PassSize, Plan, StatisticsAccumulator, Variant
from .layer import CmBN
from .methods import Phase
from .norm_pass import Kernels, LayerPass, NormPass
from .state import FlatLayout

# For each group of layers, the variant of its plan, and the coefficients as tensors.
DevicePlans = Sequence[tuple[Variant, Coefficients]]


class LayerGroup:
    """Layers that are always in the same phase, with one accumulator."""

    def __init__(self, layers: Mapping[str, CmBN], image_count: int, has_single_value: bool) -> None:
        self.names, self.layers = list(layers), list(layers.values())
        self.first, self.image_count, self.has_single_value = self.layers[0], image_count, has_single_value
        accumulates = self.select_phase(Phase.ACCUMULATE) == Phase.ACCUMULATE
        kind = (self.first.method.accumulator if accumulates else None) or StatisticsAccumulator
        self.accumulator = kind(layout := FlatLayout(self.layers, kind.USES_SOURCES))
        self.affine_gradient = layout.allocate_zeros(2, layout.channel_count)

    def select_phase(self, scheduled: Phase) -> Phase:
        return self.first.select_phase(scheduled, self.image_count, self.has_single_value)

    def plan_pass(self, scheduled: Phase, min_fraction: float) -> Plan:
        first, phase = self.first, self.select_phase(scheduled)
        momentum = first.select_momentum(self.image_count, first.momentum or 0.0)
        if phase == Phase.ACCUMULATE:
            size = first.describe_pass(
                PassSize(self.image_count, self.image_count), min_fraction, self.has_single_value
            )
            return self.accumulator.plan_pass(size, momentum)
        self.accumulator.reset_state()  # It would miss this mini-batch, and grow stale.
        return Plan(Variant(Mode.BATCH, momentum) if phase == Phase.WARMUP else Variant(Mode.FIXED))

    def plan_collection(self, scheduled: Phase, batch_size: int) -> Plan:
        if self.select_phase(scheduled) == Phase.ACCUMULATE and isinstance(self.accumulator, CmBNAccumulator):
            return self.accumulator.plan_collection(batch_size, self.first.momentum or 0.0)
        return Plan(Variant(Mode.FIXED))


class NormController:
    """An update is `run_pass` for each mini-batch, `add_parameter_gradients`, the step, and `compensate_moments`.

    The state changes in place. `commit_state` keeps a copy, which `restore_state` returns to after a non-finite step.
    """

    def __init__(self, layers: Mapping[str, CmBN], image_count: int, single_value_names: Collection[str] = ()) -> None:
        """`single_value_names` are the `layers` that get one value per channel from a mini-batch of `image_count`."""
        members: dict[tuple[object, ...], dict[str, CmBN]] = {}
        for name, layer in layers.items():
            key = layer.method, layer.has_pretrained_statistics, name in single_value_names
            members.setdefault(key, {})[name] = layer
        self.groups = [LayerGroup(group, image_count, bool(key[-1])) for key, group in members.items()]
        self.accumulators = [group.accumulator for group in self.groups]
        running = (buffer for layer in layers.values() for buffer in (layer.running_mean, layer.running_var))
        self.running_statistics = list(dict.fromkeys(running))
        self.vectors = [*self.running_statistics, *(vector for each in self.accumulators for vector in each.vectors)]
        self.covariances = [covariance for each in self.accumulators for covariance in each.covariances]
        self.committed = [self.flatten_vectors(), *map(Tensor.clone, self.covariances)] if layers else []

    def plan_pass(self, phase: Phase, min_fraction: float = 0.0) -> list[Plan]:
        return [group.plan_pass(phase, min_fraction) for group in self.groups]

    def plan_collection(self, phase: Phase, batch_size: int) -> list[Plan]:
        """Plan a pass without gradients over the whole batch, if the method takes one."""
        if not any(
            group.first.method.is_exact and group.select_phase(phase) == Phase.ACCUMULATE for group in self.groups
        ):
            return []
        return [group.plan_collection(phase, batch_size) for group in self.groups]

    def plan_update(self) -> list[Plan]:
        plans = [accumulator.plan_update() for accumulator in self.accumulators]
        for accumulator in self.accumulators:
            accumulator.end_batch()
        return plans

    @contextmanager
    def run_pass(self, plans: DevicePlans, kernels: Kernels) -> Iterator[None]:
        """The block runs the forward pass of one mini-batch, and any backward pass."""
        passes = [NormPass(each, *plan, kernels) for each, plan in zip(self.accumulators, plans, strict=True)]
        try:
            for group, norm_pass in zip(self.groups, passes, strict=True):
                for index, layer in enumerate(group.layers):
                    layer.layer_pass = LayerPass(norm_pass, index)
            yield
            for group, norm_pass in zip(self.groups, passes, strict=True):
                norm_pass.end_forward()
                if any(gradient is not None for gradient in norm_pass.gradients):
                    group.affine_gradient.add_(norm_pass.end_backward())
        finally:
            kernels.streams.join()
            for layer in (layer for group in self.groups for layer in group.layers):
                layer.layer_pass = None

    def add_parameter_gradients(self, plans: DevicePlans, streams: SideStreams) -> None:
        """Complete the `grad` of the layers and of their sources. One that is None is skipped."""
        for group, (variant, coefficients) in zip(self.groups, plans, strict=True):
            layout = group.accumulator.layout
            if variant.is_accumulating:
                gradients = [source.layer.weight.grad for source in layout.sources]
                # Tied layers add to the same tensor, so they must not run side by side.
                has_ties = len({source.layer.weight for source in layout.sources}) < len(gradients)
                group.accumulator.add_weight_gradients(coefficients, gradients, SideStreams() if has_ties else streams)
            totals: dict[Tensor, Tensor] = {}
            for layer, pair in zip(group.layers, layout.split_channels(group.affine_gradient), strict=True):
                for parameter, part in zip((layer.weight, layer.bias), pair, strict=True):
                    if (gradient := parameter.grad) is not None:
                        totals[gradient] = totals[gradient] + part if gradient in totals else part
            if totals:
                torch._foreach_add_(list(totals), list(totals.values()))
            group.affine_gradient.zero_()
            streams.join()

    def compensate_moments(self, plans: DevicePlans, streams: SideStreams) -> None:
        for accumulator, (variant, coefficients) in zip(self.accumulators, plans, strict=True):
            if variant.is_accumulating:
                accumulator.compensate_moments(variant, coefficients, streams)

    def flatten_vectors(self) -> Tensor:
        return torch.cat([vector.view(-1) for vector in self.vectors])

    def commit_state(self, is_rejected: Tensor | None = None, with_covariances: bool = True) -> None:
        """Keep the state as the one to restore, unless the device flag `is_rejected` is set."""
        values = [self.flatten_vectors(), *(self.covariances if with_covariances else ())] if self.groups else []
        for committed, value in zip(self.committed, values, strict=False):
            if is_rejected is None:
                committed.copy_(value)
            else:
                torch.where(is_rejected, committed, value, out=committed)

    def get_counts(self) -> list[Counter[str]]:
        """Return a copy of the host's part of the state."""
        return [accumulator.counts.copy() for accumulator in self.accumulators]

    def restore_state(self, counts: Sequence[Counter[str]]) -> None:
        """Return to the committed state, whose host part is `counts`."""
        for group, saved in zip(self.groups, counts, strict=True):
            group.accumulator.counts = saved.copy()
            group.affine_gradient.zero_()
        if self.groups:
            parts = self.committed[0].split_with_sizes([vector.numel() for vector in self.vectors])
            for value, committed in zip((*self.vectors, *self.covariances), (*parts, *self.committed[1:]), strict=True):
                value.copy_(committed.view_as(value))

    def reset_state(self) -> None:
        for accumulator in self.accumulators:
            accumulator.reset_state()
        self.commit_state(with_covariances=False)

    def scale_gradient_ema(self, factor: float, is_rejected: Tensor) -> None:
        """Follow a change of the loss scale."""
        for accumulator in self.accumulators:
            if accumulator.gradient_ema is not None:
                accumulator.gradient_ema.mul_(factor)
        self.commit_state(is_rejected, with_covariances=False)

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return each layer's state, by name."""
        return {
            name: state | {"has_pretrained_statistics": torch.tensor(group.first.has_pretrained_statistics)}
            for group in self.groups
            for name, state in zip(group.names, group.accumulator.state_dicts(), strict=True)
        }

    def load_state_dict(self, states: Mapping[str, Mapping[str, Tensor]]) -> None:
        """The layers' `has_pretrained_statistics` must have been set from `states` before this was constructed."""
        for group in self.groups:
            if group.accumulator.vectors:
                group.accumulator.load_state_dicts([states.get(name, {}) for name in group.names])
        self.commit_state()
