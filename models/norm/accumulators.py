"""What the layers keep of earlier mini-batches: the interface, and the default rule.

Each step of a rule has two halves. A `plan_*` method runs on the host, advances `counts`, and returns a `Plan`. The
other methods do tensor work in place, and depend on nothing but that plan, so a CUDA graph can replay them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...ops.norm_act import Mode
from ...ops.streams import SideStreams
from .source_layer import add_outer_product, broadcast_rows
from .state import FlatLayout, Moments

SAMPLE_INTERVAL = 8  # mini-batches. The covariance is the one costly statistic, and it changes slowly.
SAMPLE_IMAGE_COUNT = 16  # A sample of this many images replaces the covariance, and a smaller one is blended in.
GRADIENT_EMA_RATE = 0.3  # per window of images
# The previous moments weigh at least this many batches. Merely filling the window, they would let each layer amplify
# the errors in the statistics of the one before.
HISTORY_BATCH_COUNT = 3

Coefficients = Sequence[Tensor]


class Variant(NamedTuple):
    """All that selects a code path, and so a CUDA graph."""

    mode: Mode
    momentum: float = 0.0  # of the running statistics
    is_accumulating: bool = False
    reads_patch: bool = False
    sample_weight: float = 0.0  # of this pass in the covariance; 0 if it is not sampled
    is_first: bool = False
    has_unknown_scale: bool = False  # see `PassSize`
    is_exact: bool = False  # The statistics come from a pass over the whole batch.
    reads_running_statistics: bool = False
    slot: int = 0


class Plan(NamedTuple):
    variant: Variant
    coefficients: tuple[float, ...] = ()  # For a pass, the first two are its forward and backward `fraction`.
    image_count: int = 0  # that the statistics of a pass cover


class PassSize(NamedTuple):
    image_count: int
    element_count: int  # per channel, or any multiple that is the same for the whole batch
    min_fraction: float = 0.0  # The mini-batch takes this much of its statistics, and its usual part of the rest.
    has_pretrained_statistics: bool = False
    has_unknown_scale: bool = False  # A loss scaler that the layer cannot see may multiply the gradients.


class StatisticsAccumulator:
    """It keeps nothing, as plain BN does. The other methods are subclasses."""

    USES_SOURCES: ClassVar[bool] = False

    gradient_ema: Tensor | None = None  # (3, C) running means of dγ, dβ and, under an unknown scale, their norm

    def __init__(self, layout: FlatLayout) -> None:
        self.layout = layout
        self.counts = Counter[str]()
        self.vectors: list[Tensor] = []  # all state but the covariances
        self.covariances: list[Tensor] = []  # weight-sized

    def reset_state(self) -> None:
        """Forget all earlier mini-batches."""
        if self.counts:
            self.counts.clear()
            torch._foreach_zero_(self.vectors)

    def plan_pass(self, size: PassSize, momentum: float) -> Plan:
        raise NotImplementedError

    def compute_prior(self, variant: Variant, coefficients: Coefficients) -> tuple[Tensor, Tensor]:
        """Return the mean and variance that the mini-batch's own are merged with."""
        raise NotImplementedError

    def add_sample(self, variant: Variant, index: int, total: Tensor, inverse_std: Tensor, factor: float) -> None:
        """Take the covariance of layer `index` within the mini-batch, which is `total` / `inverse_std` · `factor`."""

    def add_moments(self, variant: Variant, coefficients: Coefficients, moments: Moments, streams: SideStreams) -> None:
        """Take the mini-batch's `moments`, after the forward pass."""

    def add_gradients(self, variant: Variant, coefficients: Coefficients, gradients: Tensor) -> None:
        """Take the result of `norm_act_backward`, after the backward pass."""

    def plan_update(self) -> Plan:
        """Plan `add_weight_gradients` and `compensate_moments`. It changes nothing."""
        return Plan(Variant(Mode.BATCH))

    def end_batch(self) -> None:
        """Advance `counts` past a weight update."""

    def add_weight_gradients(
        self, coefficients: Coefficients, gradients: Sequence[Tensor | None], streams: SideStreams
    ) -> None:
        """Add to each source's weight gradient the part that flows through the other images' statistics."""

    def compensate_moments(self, variant: Variant, coefficients: Coefficients, streams: SideStreams) -> None:
        """Make the statistics describe the sources' new weights."""

    def split_state(self) -> Mapping[str, Sequence[Tensor]]:
        """Return each layer's views of the state, by key."""
        return {}

    def state_dicts(self) -> list[dict[str, Tensor]]:
        """Return each layer's state. The tensors are views, except the counts, which are scalars on the host."""
        counts = {key: torch.tensor(count, device="cpu") for key, count in self.counts.items()}
        views = self.split_state() if counts else {}
        indices = range(len(self.layout.layers))
        return [counts | {key: parts[index] for key, parts in views.items() if parts} for index in indices]

    def load_state_dicts(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        """The reverse of `state_dicts`. A view that `states` lacks keeps its zeros."""
        self.counts = Counter({key: int(value) for key, value in states[0].items() if key.endswith("_count")})
        for key, parts in self.split_state().items():
            for part, state in zip(parts, states, strict=False):
                if key in state:
                    part.copy_(state[key])


class CmBNAccumulator(StatisticsAccumulator):
    """The batch so far, merged with the compensated moments of everything earlier."""

    USES_SOURCES = True

    gradient_ema: Tensor

    def __init__(self, layout: FlatLayout) -> None:
        super().__init__(layout)
        self.current, self.previous, self.merged = (layout.allocate_moments() for _ in range(3))
        self.merged_patches = layout.split_patches(self.merged.patch)
        vectors = layout.allocate_zeros(7, layout.channel_count)
        self.gradient_ema = vectors[:3]
        self.deferred_gradient = vectors[3:5]  # Σ dx·x and Σ dx over the batch, which under BN would be 0
        # The covariance E[(x - μ)(p - m)] is `covariance_scale` times `covariance`, so that an update writes only the
        # former. `weight_projection` is its product with the weight, which is the variance of its samples.
        self.covariance_scale, self.weight_projection = vectors[5:]
        self.vectors = [self.current.data, self.previous.data, vectors]
        self.covariances = [layout.allocate_zeros(sum(layout.weight_sizes))]
        self.covariance = layout.split_rows(self.covariances[0])
        self.layer_scales = layout.split_channels(self.covariance_scale)
        self.layer_projections = layout.split_channels(self.weight_projection)

    def count_previous_images(self) -> int:
        """Return how many images the previous moments stand for, beside those of the batch so far."""
        counts = self.counts
        if counts["collected_image_count"]:
            return counts["collected_image_count"]
        limit = max(self.layout.window - counts["current_image_count"], counts["history_image_count"])
        return min(counts["previous_image_count"], limit)

    def plan_collection(self, image_count: int, momentum: float) -> Plan:
        """Plan a pass over the whole batch, whose statistics then serve every mini-batch until the update."""
        self.counts["collected_image_count"] = image_count
        self.counts["current_image_count"] = self.counts["current_element_count"] = 0
        return Plan(
            Variant(Mode.BATCH, momentum, True, reads_patch=bool(self.layout.sources), is_exact=True), (), image_count
        )

    def plan_pass(self, size: PassSize, momentum: float) -> Plan:
        counts, window, has_sources = self.counts, self.layout.window, bool(self.layout.sources)
        is_first = not counts["pass_count"]
        is_sampled = has_sources and counts["pass_count"] % SAMPLE_INTERVAL == 0
        sample_weight = is_sampled * (1.0 if is_first else min(size.image_count / SAMPLE_IMAGE_COUNT, 1.0))
        variant = Variant(Mode.MERGED, momentum, True, has_sources, sample_weight, is_first, size.has_unknown_scale)
        ema_rate = min(GRADIENT_EMA_RATE * size.image_count / window, 1.0)
        counts["pass_count"] += 1
        if collected_count := counts["collected_image_count"]:
            variant = variant._replace(momentum=0.0, reads_patch=is_sampled, is_exact=True)
            return Plan(variant, (0.0, min(size.image_count / collected_count, 1.0), ema_rate, 1.0), collected_count)

        counts["current_image_count"] += size.image_count
        counts["current_element_count"] += size.element_count
        previous_count = self.count_previous_images()
        total_count = counts["current_image_count"] + previous_count
        previous_fraction = previous_count / total_count
        batch_fraction = size.element_count / counts["current_element_count"]
        fraction = batch_fraction * (1 - previous_fraction)
        # Until the window is full, pretrained running statistics stand in for the rest.
        filled = min(total_count / window, 1.0) if size.has_pretrained_statistics and has_sources else 1.0
        prior_previous = previous_fraction / (1 - fraction) if previous_count else 0.0
        fraction *= filled
        prior_running = (1 - filled) / (1 - fraction) if filled < 1 else 0.0
        fraction += size.min_fraction * (1 - fraction)
        coefficients = fraction, fraction, ema_rate, previous_fraction, batch_fraction, prior_previous, prior_running
        return Plan(variant._replace(reads_running_statistics=filled < 1), coefficients, total_count)

    def compute_prior(self, variant: Variant, coefficients: Coefficients) -> tuple[Tensor, Tensor]:
        if variant.is_exact:
            return self.previous.mean, self.previous.variance
        *_, prior_previous, prior_running = coefficients
        prior = self.current.merge_with(self.previous, prior_previous, self.merged)
        if variant.reads_running_statistics:
            running = self.layout.allocate_moments()
            running.mean.copy_(torch.cat([layer.running_mean for layer in self.layout.layers]))
            running.variance.copy_(torch.cat([layer.running_var for layer in self.layout.layers]))
            prior.merge_with(running, prior_running, prior)
        return prior.mean, prior.variance

    def add_sample(self, variant: Variant, index: int, total: Tensor, inverse_std: Tensor, factor: float) -> None:
        rows = self.covariance[index]
        rows.mul_(broadcast_rows(self.layer_scales[index] * (1 - variant.sample_weight), rows))
        rows.addcdiv_(
            total.nan_to_num_(0, 0, 0), broadcast_rows(inverse_std, rows), value=factor * variant.sample_weight
        )

    def add_moments(self, variant: Variant, coefficients: Coefficients, moments: Moments, streams: SideStreams) -> None:
        if variant.mode == Mode.BATCH:
            self.previous.data.copy_(moments.data)
        elif not variant.is_exact:
            self.current.merge_with(moments, coefficients[4], self.current)
        if not variant.sample_weight:
            return
        # The sample is centered on its own moments. Add the covariance between those and the window's.
        layout, window = self.layout, self.current.merge_with(self.previous, coefficients[3], self.merged)
        differences = layout.split_channels(mean_difference := (moments.mean - window.mean) * variant.sample_weight)
        patches = layout.split_patches(patch_difference := moments.patch - window.patch)
        for index, (source, rows) in enumerate(zip(layout.sources, self.covariance, strict=True)):
            with streams.fork(index, mean_difference, patch_difference):
                add_outer_product(rows, differences[index], patches[index])
                source.dot_with_weight(rows, self.layer_projections[index])
        self.covariance_scale.fill_(1)

    def add_gradients(self, variant: Variant, coefficients: Coefficients, gradients: Tensor) -> None:
        sums, input_sums = gradients.split_with_sizes((3, 2))
        if not variant.has_unknown_scale:  # As in a large batch, every image then gets the same correction.
            sums[2].zero_()
        elif variant.is_first:
            self.gradient_ema[2].copy_(sums[2])
        self.gradient_ema.lerp_(sums, coefficients[2]).nan_to_num_(0, 0, 0)
        self.deferred_gradient.add_(input_sums)

    def plan_update(self) -> Plan:
        """The one coefficient is the previous moments' fraction of the whole."""
        previous_count = self.count_previous_images()
        total_count = self.counts["current_image_count"] + previous_count
        return Plan(Variant(Mode.MERGED, is_accumulating=total_count > 0), (previous_count / max(total_count, 1),))

    def end_batch(self) -> None:
        if counts := self.counts:
            counts["previous_image_count"] = counts["current_image_count"] + self.count_previous_images()
            counts["history_image_count"] = HISTORY_BATCH_COUNT * min(counts["current_image_count"], self.layout.window)
            counts["current_image_count"] = counts["current_element_count"] = counts["collected_image_count"] = 0

    def compute_divisor(self, variance: Tensor) -> Tensor:
        """The covariance over this is R, with <R, W> = 1. Without the floor, R diverges as the projection nears 0."""
        return torch.maximum(self.weight_projection, variance.mul(0.25).add_(self.layout.eps))

    def add_weight_gradients(
        self, coefficients: Coefficients, gradients: Sequence[Tensor | None], streams: SideStreams
    ) -> None:
        """As under BN, the result has no part that only shifts or rescales the sources' outputs."""
        layout, window = self.layout, self.current.merge_with(self.previous, coefficients[0], self.merged)
        terms = self.deferred_gradient.neg()
        self.deferred_gradient.zero_()
        variance_term, mean_term = terms.unbind()
        variance_term.addcmul_(mean_term, window.mean, value=-1).mul_(self.covariance_scale)
        variance_terms = layout.split_channels(variance_term.div_(self.compute_divisor(window.variance)))
        mean_terms = layout.split_channels(mean_term)
        for index, (rows, gradient) in enumerate(zip(self.covariance, gradients, strict=False)):
            if gradient is not None:
                with streams.fork(index, terms):
                    gradient.addcmul_(rows, broadcast_rows(variance_terms[index], rows))
                    add_outer_product(gradient, mean_terms[index], self.merged_patches[index])

    def compensate_moments(self, variant: Variant, coefficients: Coefficients, streams: SideStreams) -> None:
        """The mean is exact. The variance is right to first order, exact under rescaling, and never negative."""
        layout, history = self.layout, self.current.merge_with(self.previous, coefficients[0], self.merged)
        if layout.sources:
            projection = torch.empty_like(self.weight_projection)
            means, projections = layout.split_channels(history.mean), layout.split_channels(projection)
            for index, source in enumerate(layout.sources):
                with streams.fork(index):
                    source.compute_output_mean(self.merged_patches[index], means[index])
                    source.dot_with_weight(self.covariance[index], projections[index])
            streams.join()
            change = projection.mul_(self.covariance_scale) - self.weight_projection
            gain = change.div_(self.compute_divisor(history.variance)).nan_to_num_(0, 0, 0).add_(1)
            history.variance.mul_(gain.square())
            self.covariance_scale.mul_(gain)
            torch.mul(projection, gain, out=self.weight_projection)
        self.previous.data.copy_(history.data)
        self.current.data.zero_()
        self.deferred_gradient.zero_()  # Any that is left was for the old weights.

    def split_state(self) -> Mapping[str, Sequence[Tensor]]:
        layout = self.layout
        return {
            **layout.split_moments("current_moments", self.current),
            **layout.split_moments("previous_moments", self.previous),
            "gradient_ema.mean": layout.split_channels(self.gradient_ema[:2]),
            "gradient_ema.norm": layout.split_channels(self.gradient_ema[2]),
            "deferred_gradient": layout.split_channels(self.deferred_gradient),
            "covariance": self.covariance,
            "covariance_scale": self.layer_scales,
            "weight_projection": self.layer_projections,
        }
