"""The training loop. A subclass decides what it prints and saves."""

import errno
import math
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...data.dataset import DatasetSplits
from ...data.loader import MiniBatch, TrainingDataset, iter_batches
from ...data.prefetcher import prefetch_to_device
from ...models.io.checkpoint import Model
from ...models.io.weights_file import Header
from ...utils.errors import InputError
from ...utils.logging import log_message, show_progress
from ...utils.signals import handle_stop_signals
from ..inference.detector import Detector
from .anomaly import find_non_finite_layer, locate_first_nan
from .autobatch import find_subdivisions
from .callbacks.results import Row
from .trainer import StepOutput, Trainer

MAX_SAVE_INTERVAL = 600  # seconds
MAX_CONSECUTIVE_SKIPS = 10


@dataclass
class TrainState:
    """The loop's part of a checkpoint."""

    data: str  # absolute, or relative to the run directory
    seed: int
    recompute: bool = False
    iteration: int = 0  # the last one done
    elapsed_seconds: float = 0.0
    best_map50: float = -1.0
    losses: list[float] = field(default_factory=list)  # since the last row
    loss_terms: list[tuple[float, ...]] = field(default_factory=list)  # likewise, see `StepOutput`
    metric_history: list[Row] = field(default_factory=list)
    training_image_hashes: list[int] = field(default_factory=list)  # including those of the pretrained weights


@dataclass
class TrainingLoop(ABC):
    directory: Path
    dataset: DatasetSplits
    trainer: Trainer
    state: TrainState

    @abstractmethod
    def reads_weights(self, iteration: int) -> bool:
        """Return whether `on_step_end` may validate or save after `iteration`, so that no later step may start."""

    @abstractmethod
    def on_step_end(self, output: StepOutput) -> bool:
        """Return whether a checkpoint is due."""

    @abstractmethod
    def save_last(self, training: dict[str, Any]) -> None:
        """It is called in the main process only."""

    @property
    @abstractmethod
    def resume_hint(self) -> str: ...

    @property
    def model(self) -> Model:
        header = Header(seen=self.state.iteration * self.trainer.net.batch)
        return Model(self.trainer.network, self.dataset.names, header, frozenset(self.state.training_image_hashes))

    def build_detector(self, model: Model | None = None) -> Detector:
        """Return a detector for `model`, by default the one in training."""
        self.check_finite_weights()
        runner = self.trainer.runner
        runner.release_memory()
        return Detector(model or self.model, runner.device, torch.float32, cuda_graphs=runner.backend.use_graphs)

    def save_state(self) -> None:
        self.state.recompute = self.trainer.recompute
        training = {"train_state": asdict(self.state), "trainer": self.trainer.state_dict()}
        self.trainer.distributed.run_on_main_process(partial(self.save_last, training))

    def check_finite_weights(self) -> None:
        """Call before anything is saved."""
        if (layer := find_non_finite_layer(self.trainer.network)) is not None:
            self.raise_diverged(f"after iteration {self.state.iteration}, layer {layer} holds NaN or infinity")

    def raise_diverged(self, cause: str) -> NoReturn:
        raise InputError(
            f"Training has diverged: {cause}.\nLower learning_rate (--lr), or raise burn_in (--set). "
            f"The checkpoints in {self.directory} are from before that."
        )

    def run(self, workers: int) -> None:
        self.skip_count = 0  # consecutive
        with handle_stop_signals() as stop:
            while not self.run_steps(workers, stop):
                self.trainer.network.train()
                find_subdivisions(self.trainer, has_failed=True)

    def run_steps(self, workers: int, stop: threading.Event) -> bool:
        """Train to the end, or until `stop` is set. Return False if a step ran out of memory."""
        state, trainer, distributed = self.state, self.trainer, self.trainer.distributed
        total, is_cuda = trainer.net.max_batches, trainer.device.type == "cuda"
        source = TrainingDataset(self.dataset.splits["train"], trainer.network.config, state.seed)
        batches = iter_batches(source, state.iteration, workers, is_cuda, distributed.rank, distributed.world_size)
        batches = prefetch_to_device(batches, trainer.device) if is_cuda else batches
        start_time, self.save_time = time.monotonic() - state.elapsed_seconds, time.monotonic()
        with show_progress(batches, "Training", initial=state.iteration, total=total, smoothing=0.05) as bar:
            for iteration, batch in enumerate(bar, state.iteration + 1):
                outputs: list[StepOutput] = []
                try:
                    trainer.launch_step(iteration, batch)
                    local_flags = stop.is_set(), time.monotonic() - self.save_time > MAX_SAVE_INTERVAL
                    is_stopping, is_overdue = map(any, zip(*distributed.all_gather(local_flags), strict=True))
                    is_final = is_stopping or iteration == total
                    is_overlapped = is_cuda and not (is_final or is_overdue or self.skip_count)
                    outputs.extend(trainer.finish_steps(wait=not is_overlapped or self.reads_weights(iteration)))
                except torch.OutOfMemoryError as error:
                    if distributed.world_size > 1:  # The other processes are in mid-exchange, and cannot roll back.
                        message = f"The GPU is out of memory. Resume with {self.resume_hint} --recompute"
                        raise InputError(message) from error
                    outputs.extend(trainer.finish_steps(wait=True))
                for output in outputs:
                    state.iteration, state.elapsed_seconds = output.iteration, time.monotonic() - start_time
                    bar.set_postfix_str(f"loss {output.loss:.3f}", refresh=False)
                    self.count_skip(output, source, batch)
                    is_latest = output.iteration == iteration
                    # Weights that give NaN are not worth a checkpoint, unless there will be no other.
                    self.record_step(output, is_latest and is_overdue and not self.skip_count, is_latest and is_final)
                if state.iteration + len(trainer.pending) < iteration:
                    return False
                if is_stopping and iteration < total:
                    log_message(f"Stopped and saved at iteration {iteration}. Resume with {self.resume_hint}")
                    raise KeyboardInterrupt
        return True

    def record_step(self, output: StepOutput, is_overdue: bool, is_final: bool) -> None:
        """Log, and save if that is due. A full disk ends the run only if there will be no later checkpoint."""
        try:
            if not (self.on_step_end(output) or is_overdue or is_final):
                return
            self.check_finite_weights()
            self.save_state()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            message = f"The disk is full, so iteration {output.iteration} could not be saved in {self.directory}."
            if is_final:
                fix = f"Free some space, and resume from the last save with {self.resume_hint}"
                raise InputError(f"{message} {fix}") from error
            log_message(f"{message} Free some space: the run continues, and will try again.")
        self.save_time = time.monotonic()

    def count_skip(self, output: StepOutput, source: TrainingDataset, batch: list[MiniBatch]) -> None:
        """Report a skipped step, and stop after too many. By then steps do not overlap, so `batch` is its own."""
        self.skip_count = self.skip_count + 1 if math.isnan(output.loss) else 0
        if self.skip_count:
            log_message(f"Iteration {output.iteration} gave NaN or infinity, and was skipped.")
        if self.skip_count == MAX_CONSECUTIVE_SKIPS:
            count = self.trainer.net.batch
            images = ", ".join(str(each.image) for each in source.get_samples((output.iteration - 1) * count, count))
            location = locate_first_nan(self.trainer, output.iteration, batch)
            self.raise_diverged(
                f"{self.skip_count} iterations in a row gave NaN, the last first in {location}, on {images}"
            )
