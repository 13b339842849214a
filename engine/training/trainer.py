"""Weight updates, and recovery from non-finite ones. Logging, validation and saving belong to the caller.

The host reads a step's result only after it has queued the next step, so the GPU never runs dry. If the result is not
finite, the device has left the weights alone in both steps; the host restores the norm state and queues them again.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...cfg import Config, Net
from ...data.loader import MiniBatch
from ...models.network import Network
from ...models.norm import METHODS, Phase
from ..distributed import DistributedContext
from ..optim.schedule import Schedule
from .loss_scaler import LossScaler
from .step import StepRunner, StepSettings

PHASE_NAMES = {Phase.WARMUP: "burn-in", Phase.ACCUMULATE: "pooling", Phase.FROZEN: "settling"}  # in results.csv


class StepOutput(NamedTuple):
    iteration: int
    loss: float  # per positive prediction, so that it does not follow the box count; NaN if the step was skipped
    darknet_loss: float  # what Darknet prints
    loss_terms: tuple[float, ...]  # the box, objectness and class parts of `loss`


class PendingStep(NamedTuple):
    iteration: int
    batch: Sequence[MiniBatch]
    norm_counts: list[Counter[str]]  # from before the step
    result: Tensor  # on the host: `totals` and `is_rejected`, once `event` has passed
    event: torch.cuda.Event | None


class Trainer:
    def __init__(
        self,
        network: Network,
        device: torch.device,
        precision: torch.dtype,
        recompute: bool = False,
        distributed: DistributedContext | None = None,
    ) -> None:
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device, self.recompute = device, recompute
        self.distributed = distributed or DistributedContext()
        self.runner = StepRunner(network, device)
        self.ema = self.runner.ema
        self.scaler = LossScaler(precision)
        self.pending: deque[PendingStep] = deque()
        self.set_config(network.config, {})

    @property
    def net(self) -> Net:
        net: Net = self.network.config.net
        return net

    @property
    def precision(self) -> torch.dtype:
        return self.scaler.precision

    def set_config(self, config: Config, norm_state: Mapping[str, Mapping[str, Tensor]] | None = None) -> None:
        """Continue with a `config` whose subdivisions or norm methods differ, from `norm_state` or the present one."""
        norm_state = self.copy_norm_state() if norm_state is None else norm_state
        self.network.set_config(config)
        self.runner.build_norm_controller(norm_state)
        # Where CmBN and plain BN layers are mixed, CmBN sets the phases.
        methods = (layer.method for layer in self.network.norm_layers.values())
        method = max(methods, key=lambda each: (bool(each.accumulator), not each.is_frozen), default=METHODS["bn"])
        self.schedule = Schedule(config.net, method)

    def get_phase_name(self, iteration: int) -> str:
        """Return the norm layers' phase at `iteration`, or the name of a method that has no phases."""
        method, scheduled = self.schedule.method, self.schedule.get_norm_phase(iteration)
        if method.is_frozen or not self.net.has_running_statistics:
            return self.net.norm or "frozen"
        groups = [group for group in self.runner.norm.groups if group.first.method == method]
        phase = min((group.select_phase(scheduled) for group in groups), default=Phase.WARMUP)
        if phase == Phase.WARMUP and not any(group.accumulator.vectors for group in groups):
            return "bn"
        is_pretrained = all(group.first.has_pretrained_statistics for group in groups)
        # A row reports the iterations up to `iteration`, so the one that ends the warm-up still belongs to it.
        is_early = phase == Phase.ACCUMULATE and self.schedule.get_min_fraction(iteration - 1) and not is_pretrained
        return PHASE_NAMES[Phase.WARMUP if is_early else phase]

    def get_settings(self, iteration: int) -> StepSettings:
        schedule = self.schedule
        return StepSettings(
            iteration,
            schedule.get_learning_rate(iteration),
            schedule.get_norm_phase(iteration),
            schedule.get_min_fraction(iteration),
            self.precision,
            self.scaler.scale,
            self.recompute,
            self.distributed,
        )

    def train_step(self, iteration: int, batch: Sequence[MiniBatch]) -> float:
        """Update the weights once on the mini-batches of `batch`, and return `StepOutput.loss`."""
        self.launch_step(iteration, batch)
        return list(self.finish_steps(wait=True))[-1].loss

    def finish_steps(self, wait: bool) -> Iterator[StepOutput]:
        """Yield the output of each launched step but the latest. With `wait`, yield that too."""
        is_ema_boundary = bool(self.pending) and self.ema.is_boundary(self.pending[-1].iteration)
        while len(self.pending) > (0 if wait or is_ema_boundary else 1):
            output = self.finish_step()
            if is_ema_boundary and not self.pending and self.ema.cross_boundary():
                self.runner.norm.reset_state()  # It describes other weights.
            yield output

    def launch_step(self, iteration: int, batch: Sequence[MiniBatch]) -> None:
        runner, norm_counts = self.runner, self.runner.norm.get_counts()
        try:
            runner.launch_step(self.get_settings(iteration), batch)
        except BaseException:
            runner.norm.restore_state(norm_counts)
            raise
        result = torch.cat((runner.totals, runner.is_rejected[None])).to("cpu", non_blocking=True)
        event = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        self.pending.append(PendingStep(iteration, batch, norm_counts, result, event))

    def finish_step(self) -> StepOutput:
        """Wait for the oldest pending step. In float16 an overflow is tried again, at a lower scale or in float32."""
        step = self.pending.popleft()
        if step.event:
            step.event.synchronize()
        *sums, positive_count, darknet_total, is_rejected = step.result.tolist()
        world_size = self.distributed.world_size
        loss_terms = tuple(each / max(positive_count, 1 / world_size) for each in sums)
        loss = sum(loss_terms)
        output = StepOutput(
            step.iteration, loss, darknet_total * world_size / (len(self.network.heads) * self.net.batch), loss_terms
        )
        if not is_rejected:
            with self.follow_loss_scale():
                self.scaler.record_success()
            return output
        later_steps, self.pending = self.pending, deque()
        self.runner.is_rejected.zero_()
        self.runner.norm.restore_state(step.norm_counts)
        with self.follow_loss_scale():
            retries = self.scaler.record_failure(step.iteration, loss)
        for each in [step, *later_steps] if retries else later_steps:
            self.launch_step(each.iteration, each.batch)
        return self.finish_step() if retries else output._replace(loss=math.nan)

    @contextmanager
    def follow_loss_scale(self) -> Iterator[None]:
        scale = self.scaler.scale
        yield
        if self.scaler.scale != scale:
            self.runner.norm.scale_gradient_ema(self.scaler.scale / scale, self.runner.is_rejected)

    @contextmanager
    def dry_run_step(self, settings: StepSettings, batch: Sequence[MiniBatch]) -> Iterator[None]:
        """Run a step that changes no weight and exchanges nothing. The block can inspect it; then no trace is left."""
        runner, rng_state, norm_counts = self.runner, self.get_rng_state(), self.runner.norm.get_counts()
        runner.is_rejected.fill_(True)
        try:
            runner.launch_step(settings._replace(distributed=DistributedContext()), batch)
            yield
        finally:
            runner.is_rejected.zero_()
            runner.norm.restore_state(norm_counts)
            self.network.train()
            self.set_rng_state(rng_state)

    def get_rng_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else [])]

    def set_rng_state(self, state: Sequence[Tensor]) -> None:
        torch.set_rng_state(state[0])
        if state[1:] and self.device.type == "cuda":
            torch.cuda.set_rng_state(state[1], self.device)

    def copy_norm_state(self) -> dict[str, dict[str, Tensor]]:
        states = self.runner.norm.state_dict().items()
        return {name: {key: value.to("cpu", copy=True) for key, value in state.items()} for name, state in states}

    def state_dict(self) -> dict[str, Any]:
        """Return all but the network's state. Every process must call it."""
        rank_state = {"rng_state": self.get_rng_state(), "norm_state": self.copy_norm_state()}
        return {
            "optimizer": self.runner.optimizer.state_dict(),
            "loss_scale": self.scaler.scale,
            "successful_step_count": self.scaler.successful_step_count,
            "ema_parameters": self.ema.values,
            "rank_states": self.distributed.all_gather(rank_state),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rank, rank_states = self.distributed.rank, state["rank_states"]
        if rank < len(rank_states):  # A process that the run did not have keeps its seed.
            self.set_rng_state(rank_states[rank]["rng_state"])
        self.set_config(self.network.config, rank_states[rank % len(rank_states)]["norm_state"])
        self.runner.optimizer.load_state_dict(state["optimizer"])
        self.ema.load_values(state["ema_parameters"])
        self.scaler.successful_step_count = state["successful_step_count"]
        # The loaded gradient EMA is at the saved scale, and this run may be in another precision.
        initial_scale, self.scaler.scale = self.scaler.scale, state["loss_scale"]
        if 1 in (initial_scale, self.scaler.scale):
            with self.follow_loss_scale():
                self.scaler.scale = initial_scale
