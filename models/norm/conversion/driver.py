"""The counterpart of `NormController` for one converted layer, which is told of no pass and no update.

A user's network may call its layers in any order, any number of times, so each layer has its own accumulator.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ops.norm_act import compute_moments
from ..accumulators import CmBNAccumulator, Coefficients, PassSize, Plan, StatisticsAccumulator
from ..layer import CmBNBase
from ..methods import Phase
from ..norm_pass import Gradients, Kernels, LayerPass, NormPass
from ..source_layer import SourceLayer
from ..state import FlatLayout
from .hooks import UpdateDetector, pop_source

MAX_OPEN_PASSES = 64  # of one layer, that activation checkpointing may ask to recompute
COUNT_KEYS = "update_count", "backward_count", "previous_backward_count"
KERNELS = Kernels()


class LayerDriver:
    def __init__(self, warmup_steps: int, state: dict[str, Tensor] | None = None) -> None:
        self.warmup_steps = warmup_steps
        self.unbound_state = state or {}  # The accumulator is built from it once the source is known.
        self.counts = Counter({key: int(self.unbound_state.pop(key, 0)) for key in COUNT_KEYS})
        self.accumulator: StatisticsAccumulator | None = None
        self.is_compensation_disabled = self.is_collecting = False
        self.detector = UpdateDetector()
        self.open_passes: deque[ConvertedPass] = deque(maxlen=MAX_OPEN_PASSES)
        self.last_pass = "not run", 0  # its phase, and how many images its statistics covered

    def state_dict(self) -> dict[str, Tensor]:
        state = self.accumulator.state_dicts()[0] if self.accumulator else self.unbound_state
        counts = {key: torch.tensor(count, device="cpu") for key, count in self.counts.items() if count}
        return {key: value.clone() for key, value in state.items()} | counts

    def copy_unbound(self) -> "LayerDriver":
        """Return a copy that holds no flat buffers, and so can move to another device or dtype."""
        clone = LayerDriver(self.warmup_steps, self.state_dict())
        clone.is_compensation_disabled, clone.detector = self.is_compensation_disabled, self.detector
        clone.last_pass = self.last_pass
        return clone

    def reset_state(self) -> None:
        self.accumulator, self.unbound_state = None, {}

    def bind_accumulator(self, layer: CmBNBase) -> StatisticsAccumulator:
        if self.accumulator is None:
            assert layer.method.accumulator
            self.accumulator = layer.method.accumulator(FlatLayout([layer], layer.method.accumulator.USES_SOURCES))
            self.accumulator.load_state_dicts([self.unbound_state])
            self.unbound_state = {}
        return self.accumulator

    def normalize_input(self, layer: CmBNBase, x: Tensor, momentum: float) -> Tensor:
        """Return what replaces `F.batch_norm` of `x` in training."""
        source, inputs = pop_source(x)
        if not (is_recomputation := torch._C._current_graph_task_id() != -1):  # in a backward pass
            self.update_source(layer, source)
            self.detect_update(layer)
        phase, size = self.select_phase(layer, x)
        if layer.momentum is not None:  # None asks for a cumulative average.
            momentum = layer.select_momentum(len(x), momentum)
        elif is_calibrating(layer) and phase == Phase.ACCUMULATE and layer.method.accumulator is CmBNAccumulator:
            momentum = 1.0  # With no update, the window is that average already.
        if phase != Phase.ACCUMULATE:
            self.reset_state()  # It would miss this mini-batch, and grow stale.
            self.last_pass = ("plain BN", len(x)) if phase == Phase.WARMUP else ("frozen", 0)
            statistics, momentum = (layer.running_mean, layer.running_var), 0.0 if is_recomputation else momentum
            return F.batch_norm(x, *statistics, layer.weight, layer.bias, phase == Phase.WARMUP, momentum, layer.eps)
        if is_recomputation:
            return self.find_open_pass(x).run_layer(layer, x, None)

        accumulator = self.bind_accumulator(layer)
        if self.is_collecting and isinstance(accumulator, CmBNAccumulator):
            plan = accumulator.plan_collection(len(x), momentum)
        else:
            plan = accumulator.plan_pass(size, momentum)
        name = "exact" if plan.variant.is_exact else "warm-up" if size.min_fraction else "accumulation"
        self.last_pass = name, plan.image_count
        norm_pass = NormPass(accumulator, plan.variant, get_coefficients(plan, accumulator), KERNELS)
        layer_pass = ConvertedPass(norm_pass, 0, counts=self.counts)
        y = layer_pass.run_layer(layer, x, inputs)
        norm_pass.end_forward()
        while self.open_passes and self.open_passes[0].norm_pass.gradients[0] is not None:
            self.open_passes.popleft()
        if not self.is_collecting:
            self.open_passes.append(layer_pass)
        return y

    def select_phase(self, layer: CmBNBase, x: Tensor) -> tuple[Phase, PassSize]:
        size = PassSize(len(x), x.numel() // layer.num_features, has_unknown_scale=x.dtype == torch.float16)
        if self.is_collecting or (self.accumulator and self.accumulator.counts["collected_image_count"]):
            return Phase.ACCUMULATE, size
        if is_calibrating(layer):
            is_accumulating = layer.select_phase(Phase.ACCUMULATE, len(x)) == Phase.ACCUMULATE
            return Phase.ACCUMULATE if is_accumulating else Phase.WARMUP, size
        scheduled, min_fraction = layer.method.get_warmup_state(self.counts["update_count"], self.warmup_steps)
        phase = layer.select_phase(scheduled, len(x), size.element_count == 1)
        return phase, layer.describe_pass(size, min_fraction, size.element_count == 1)

    def update_source(self, layer: CmBNBase, source: SourceLayer | None) -> None:
        # A layer that is shared between several sources has no one weight to compensate for.
        self.is_compensation_disabled |= source is None or layer.source not in (None, source)
        if (source := None if self.is_compensation_disabled else source) != layer.source:
            if self.accumulator:
                self.unbound_state, self.accumulator = self.accumulator.state_dicts()[0], None
            layer.source = source

    def detect_update(self, layer: CmBNBase) -> None:
        parameters = layer.weight, layer.bias, layer.source.layer.weight if layer.source else None
        if not self.detector.has_changed([parameter for parameter in parameters if parameter is not None]):
            return
        self.counts["update_count"] += 1
        self.counts["previous_backward_count"] = self.counts.pop("backward_count", 0)
        self.open_passes.clear()
        if self.accumulator or self.unbound_state:
            accumulator = self.bind_accumulator(layer)
            plan = accumulator.plan_update()
            accumulator.end_batch()
            if plan.variant.is_accumulating:
                accumulator.compensate_moments(plan.variant, get_coefficients(plan, accumulator), KERNELS.streams)

    def find_open_pass(self, x: Tensor) -> "ConvertedPass":
        """Return the pass that is being recomputed. Of several, it is the one that had the mean of `x`."""
        if len(self.open_passes) == 1:
            return self.open_passes[0]
        means = torch.stack([each.statistics[0] for each in self.open_passes])
        return self.open_passes[int((means - compute_moments(x.detach(), means.dtype)[0]).abs().sum(1).argmin())]


def is_calibrating(layer: CmBNBase) -> bool:
    """Return whether `layer` is re-estimating its running statistics, as under SWA's `update_bn`."""
    return layer.momentum is None and not torch.is_grad_enabled()


@dataclass
class ConvertedPass(LayerPass):
    """It returns every gradient through autograd, so that clipping, `GradScaler` and DDP see them whole."""

    counts: Counter[str] = field(default_factory=Counter)
    source_weight: Tensor | None = None
    source_bias: Tensor | None = None

    def run_layer(self, layer: CmBNBase, x: Tensor, inputs: Tensor | None) -> Tensor:
        accumulator = self.norm_pass.accumulator
        layout, count = accumulator.layout, layer.num_features
        weight = layout.allocate_zeros(count) + 1 if layer.weight is None else layer.weight.to(layout.dtype)
        bias = layout.allocate_zeros(count) if layer.bias is None else layer.bias.to(layout.dtype)
        if isinstance(accumulator, CmBNAccumulator) and layer.source and layer.source.layer.weight.requires_grad:
            self.source_weight, self.source_bias = layer.source.layer.weight, layer.source.layer.bias
        return self.normalize_input(x, inputs, weight, bias, self.source_weight, self.source_bias)

    def backward(self, dy: Tensor, x: Tensor, y: Tensor | None, weight: Tensor, bias: Tensor) -> Gradients:
        dx, accumulator = super().backward(dy, x, y, weight, bias)[0], self.norm_pass.accumulator
        assert dx is not None
        d_weight, d_bias = self.norm_pass.end_backward().unbind()
        d_source_weight = d_source_bias = None
        self.counts["backward_count"] += 1
        # The weight's term is weight-sized work, so it waits for the pass that was the last in the previous batch.
        if self.source_weight is not None and self.counts["backward_count"] >= self.counts["previous_backward_count"]:
            d_source_weight = torch.zeros_like(self.source_weight, dtype=weight.dtype)
            coefficients = get_coefficients(accumulator.plan_update(), accumulator)
            accumulator.add_weight_gradients(coefficients, [d_source_weight], KERNELS.streams)
        if self.source_bias is not None:  # A bias shifts the whole window, so its gradient sums to zero.
            d_source_bias = -dx.sum((0, *range(2, x.ndim)), dtype=weight.dtype)
        return dx, d_weight, d_bias, d_source_weight, d_source_bias


def get_coefficients(plan: Plan, accumulator: StatisticsAccumulator) -> Coefficients:
    return upload_values(plan.coefficients, accumulator.layout.dtype, accumulator.layout.device)


@lru_cache(maxsize=1024)
def upload_values(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Coefficients:
    """All layers have the same coefficients, and most batches repeat them."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True).unbind()
