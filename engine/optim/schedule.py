"""The learning rate and the norm layers' phase, as functions of the iteration. The first is 1."""

import math
from functools import cached_property
from itertools import takewhile
from random import Random

from ...cfg import Net
from ...models.norm import METHODS, Method, Phase

EMA_RECALIBRATION_STEPS = 200  # iterations, in which the running statistics learn the averaged weights
# The running statistics cover this many images. To be frozen, they may span only this many steps at the full rate.
RUNNING_STATISTICS_IMAGE_COUNT, MAX_STALE_STEPS = 300, 20


class Schedule:
    def __init__(self, net: Net, method: Method = METHODS["cmbn"]) -> None:
        self.net, self.method = net, method
        self.warmup_steps = net.max_batches * (method.warmup_fraction if net.norm_burn_in is None else net.norm_burn_in)
        self.frozen_fraction = method.frozen_fraction if net.norm_settle is None else net.norm_settle

    def get_learning_rate(self, iteration: int) -> float:
        net = self.net
        if iteration < net.burn_in:
            return net.learning_rate * math.pow(iteration / net.burn_in, net.power)
        match net.policy:
            case "step":
                return net.learning_rate * net.scale ** (iteration // net.step)
            case "steps":
                passed = takewhile(lambda pair: pair[0] <= iteration, zip(net.steps, net.scales, strict=True))
                return net.learning_rate * math.prod(scale for _, scale in passed)
            case "exp":
                return net.learning_rate * net.gamma**iteration
            case "poly":
                return net.learning_rate * math.pow(1 - iteration / net.max_batches, net.power)
            case "sigmoid":
                return net.learning_rate * (1 - math.tanh(net.gamma * (iteration - net.step) / 2)) / 2
            case "random":
                return net.learning_rate * math.pow(Random(iteration).random(), net.power)
            case "sgdr":
                start, cycle = 0, net.sgdr_cycle or net.max_batches
                while start + cycle < iteration:
                    start, cycle = start + cycle, cycle * net.sgdr_mult
                height = (1 + math.cos(math.pi * (iteration - start) / cycle)) / 2
                return net.learning_rate_min + (net.learning_rate - net.learning_rate_min) * height
        return net.learning_rate

    def get_norm_phase(self, iteration: int) -> Phase:
        if iteration >= self.freeze_start_iteration:
            return Phase.FROZEN
        return self.method.get_warmup_state(iteration, self.warmup_steps)[0]

    def get_min_fraction(self, iteration: int) -> float:
        """Return the weight that a gradual warm-up still gives a mini-batch's own statistics at `iteration`."""
        return self.method.get_warmup_state(iteration, self.warmup_steps)[1]

    @cached_property
    def freeze_start_iteration(self) -> int:
        """Frozen statistics diverge at the full learning rate, so freezing waits until it stays ten times lower."""
        net = self.net
        delay, frozen_count = (
            max(RUNNING_STATISTICS_IMAGE_COUNT // net.batch - MAX_STALE_STEPS, 0),
            round(self.frozen_fraction * net.max_batches),
        )
        last = range(net.max_batches, max(net.max_batches - frozen_count - delay, 0), -1)
        low = takewhile(lambda iteration: self.get_learning_rate(iteration) <= 0.10001 * net.learning_rate, last)
        start = min(low, default=net.max_batches + 1) + delay
        return max(start, net.ema_iterations[-1] + EMA_RECALIBRATION_STEPS) if net.ema_iterations else start
