"""The methods that are plain BN at inference, and their phases."""

from dataclasses import dataclass
from enum import IntEnum

from .accumulators import CmBNAccumulator, StatisticsAccumulator
from .baselines import CBNAccumulator, DarknetCmBNAccumulator, NaiveCBNAccumulator

INITIAL_MIN_FRACTION = 0.6  # At 1, the run would start as BN of one image, which learns little.


class Phase(IntEnum):
    WARMUP = 0  # Plain BN: early on, the weights move too fast for earlier statistics to hold.
    ACCUMULATE = 1
    FROZEN = 2  # The running statistics, so that the network adapts to what inference uses.


@dataclass(frozen=True, kw_only=True)
class Method:
    accumulator: type[StatisticsAccumulator] | None = None
    is_windowed: bool = True  # A mini-batch that fills the window is plain BN.
    is_frozen: bool = False
    is_exact: bool = False  # A pass over the whole batch collects the statistics.
    momentum: float | None = None  # of the running statistics, if it does not follow the mini-batch size
    warmup_fraction: float = 0.0  # This and the next are fractions of the run, and only defaults.
    frozen_fraction: float = 0.0
    has_gradual_warmup: bool = False

    def get_warmup_state(self, step: int, warmup_steps: float) -> tuple[Phase, float]:
        """Return the phase and `PassSize.min_fraction` at `step`. A gradual warm-up is half over at `warmup_steps`."""
        if self.has_gradual_warmup:
            remaining = max(1 - step / (2 * warmup_steps), 0.0) if warmup_steps else 0.0
            return Phase.ACCUMULATE, INITIAL_MIN_FRACTION * remaining
        return Phase.WARMUP if step <= warmup_steps else Phase.ACCUMULATE, 0.0


METHODS = {
    "cmbn": Method(accumulator=CmBNAccumulator, warmup_fraction=0.05, frozen_fraction=0.2, has_gradual_warmup=True),
    "cmbn-exact": Method(accumulator=CmBNAccumulator, is_exact=True),
    "cmbn-darknet": Method(accumulator=DarknetCmBNAccumulator, is_windowed=False, momentum=0.01),
    "cbn": Method(accumulator=CBNAccumulator, warmup_fraction=0.25),
    "cbn-naive": Method(accumulator=NaiveCBNAccumulator, warmup_fraction=0.25),
    "bn": Method(),
    "frozen": Method(is_frozen=True, is_windowed=False),
}
