"""The accumulators of the published methods: Darknet's CmBN, and the CBN of Yao et al. (CVPR 2021)."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...ops.norm_act import Mode
from ...ops.streams import SideStreams
from .accumulators import Coefficients, PassSize, Plan, StatisticsAccumulator, Variant
from .source_layer import broadcast_rows
from .state import FlatLayout, Moments

SLOT_COUNT = 7  # CBN's window holds at most 8 mini-batches, the current one included.


class DarknetCmBNAccumulator(StatisticsAccumulator):
    """The plain mean over the batch's mini-batches so far. Each takes BN's whole gradient for itself."""

    def __init__(self, layout: FlatLayout) -> None:
        super().__init__(layout)
        self.current = layout.allocate_moments()
        self.vectors = [self.current.data]

    def plan_pass(self, size: PassSize, momentum: float) -> Plan:
        count = self.counts["pass_count"] = self.counts["pass_count"] + 1
        return Plan(Variant(Mode.DARKNET, momentum, True), (1 / count, 1.0), count * size.image_count)

    def compute_prior(self, variant: Variant, coefficients: Coefficients) -> tuple[Tensor, Tensor]:
        return self.current.mean, self.current.variance

    def add_moments(self, variant: Variant, coefficients: Coefficients, moments: Moments, streams: SideStreams) -> None:
        self.current.merge_with(moments, coefficients[0], self.current)

    def plan_update(self) -> Plan:
        return Plan(Variant(Mode.DARKNET, is_accumulating=True))

    def end_batch(self) -> None:
        self.counts.clear()

    def compensate_moments(self, variant: Variant, coefficients: Coefficients, streams: SideStreams) -> None:
        self.current.data.zero_()

    def split_state(self) -> Mapping[str, Sequence[Tensor]]:
        return self.layout.split_moments("current_moments", self.current)


class NaiveCBNAccumulator(StatisticsAccumulator):
    """The plain mean over the last few mini-batches, whose statistics are detached and left as they were."""

    def __init__(self, layout: FlatLayout) -> None:
        super().__init__(layout)
        observed = layout.allocate_zeros(SLOT_COUNT, layout.moments_size)
        self.observed = [Moments(row, layout.channel_count) for row in observed]  # a ring buffer
        self.compensated = layout.allocate_zeros(2, SLOT_COUNT, layout.channel_count)  # means and variances
        self.vectors = [observed, self.compensated]

    def plan_pass(self, size: PassSize, momentum: float) -> Plan:
        pass_count, has_sources = self.counts["pass_count"], bool(self.layout.sources)
        self.counts["pass_count"] += 1
        earlier_count = min(math.ceil(self.layout.window / size.image_count) - 1, SLOT_COUNT, pass_count)
        ages = ((pass_count - 1 - slot) % SLOT_COUNT for slot in range(SLOT_COUNT))
        weights = (1 / earlier_count if age < earlier_count else 0.0 for age in ages)
        variant = Variant(Mode.MERGED, momentum, True, has_sources, float(has_sources), slot=pass_count % SLOT_COUNT)
        count = earlier_count + 1
        return Plan(variant, (1 / count, 1 / count, *weights), count * size.image_count)

    def compute_prior(self, variant: Variant, coefficients: Coefficients) -> tuple[Tensor, Tensor]:
        weights, (means, variances) = torch.stack(list(coefficients[2:]))[:, None], self.compensated
        mean = (weights * means).sum(0)
        return mean, (weights * (variances + (means - mean).square())).sum(0)

    def add_moments(self, variant: Variant, coefficients: Coefficients, moments: Moments, streams: SideStreams) -> None:
        self.observed[variant.slot].data.copy_(moments.data)
        self.compensated[:, variant.slot].copy_(torch.stack((moments.mean, moments.variance)))

    def split_state(self) -> Mapping[str, Sequence[Tensor]]:
        views: dict[str, Sequence[Tensor]] = {}
        for slot, observed in enumerate(self.observed):
            views |= self.layout.split_moments(f"slots.{slot}.observed_moments", observed)
            for name, values in zip(("mean", "variance"), self.compensated[:, slot], strict=True):
                views[f"slots.{slot}.compensated_moments.{name}"] = self.layout.split_channels(values)
        return views


class CBNAccumulator(NaiveCBNAccumulator):
    """The same, with each compensated for the updates since. The covariance and the patch give both Jacobians."""

    USES_SOURCES = True

    def __init__(self, layout: FlatLayout) -> None:
        super().__init__(layout)
        self.covariances = [layout.allocate_zeros(sum(layout.weight_sizes)) for _ in range(SLOT_COUNT)]
        self.slot_covariances = [layout.split_rows(flat) for flat in self.covariances]

    def add_sample(self, variant: Variant, index: int, total: Tensor, inverse_std: Tensor, factor: float) -> None:
        rows = self.slot_covariances[variant.slot][index]
        torch.div(total.nan_to_num_(0, 0, 0), broadcast_rows(inverse_std / factor, rows), out=rows)

    def plan_update(self) -> Plan:
        filled_count = min(self.counts["pass_count"], SLOT_COUNT)
        return Plan(Variant(Mode.MERGED, is_accumulating=bool(self.layout.sources), slot=filled_count))

    def compensate_moments(self, variant: Variant, coefficients: Coefficients, streams: SideStreams) -> None:
        """The paper's first-order mean and mean square, with its clamp, written in centered moments."""
        layout = self.layout
        for slot, observed in enumerate(self.observed[: variant.slot]):
            mean, variance = self.compensated[:, slot]
            means, projections = layout.split_channels(mean), layout.split_channels(variance)
            for index, patch in enumerate(layout.split_patches(observed.patch)):
                with streams.fork(index):
                    layout.sources[index].compute_output_mean(patch, means[index])
                    layout.sources[index].dot_with_weight(self.slot_covariances[slot][index], projections[index])
            streams.join()
            variance.mul_(2).sub_(observed.variance).sub_((mean - observed.mean).square_()).clamp_min_(0)

    def split_state(self) -> Mapping[str, Sequence[Tensor]]:
        covariances = {f"slots.{slot}.covariance": rows for slot, rows in enumerate(self.slot_covariances)}
        return {**super().split_state(), **covariances}
