"""The log, backups and chart of `detector train`."""

import math
import time
from argparse import Namespace
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...data.formats.darknet import DataFileOptions
from ...engine.training.loop import TrainingLoop
from ...engine.training.trainer import StepOutput
from ...models.io.checkpoint import Checkpoint, save_checkpoint
from ...models.io.darknet_weights import write_weights
from ...utils.files import move_to_backup
from ...utils.logging import log_message, print_result
from .chart import draw_chart
from .mean_ap import print_map

CHART_INTERVAL = 100  # iterations


@dataclass
class Log:
    """The part of a checkpoint that only `detector train` has."""

    losses: list[float] = field(default_factory=list)  # Darknet's running average, at each of the last iterations
    map_history: list[tuple[int, float]] = field(default_factory=list)
    saved_suffixes: list[str] = field(default_factory=list)  # of this run's backups, which it may replace


@dataclass
class DarknetTraining(TrainingLoop):
    args: Namespace
    options: DataFileOptions
    log: Log
    last_time: float = field(default_factory=time.monotonic)

    def get_backup_path(self, suffix: str) -> Path:
        return self.directory / f"{get_base_name(self.args.cfg)}_{suffix}"

    def reserve_backup_path(self, suffix: str) -> Path:
        if suffix not in self.log.saved_suffixes:
            self.log.saved_suffixes.append(suffix)
            return move_to_backup(self.get_backup_path(suffix))
        return self.get_backup_path(suffix)

    def save_weights(self, name: object) -> None:
        self.check_finite_weights()
        log_message(f"Saving weights to {(path := self.reserve_backup_path(f'{name}.weights'))}")
        write_weights(self.trainer.network, self.model.header, path)

    @property
    def resume_hint(self) -> str:
        return f"{self.get_backup_path('last.weights')} as the weights"

    def is_map_due(self, iteration: int) -> bool:
        net, log = self.trainer.net, self.log
        interval = max(100, self.args.mAP_epochs * len(self.dataset.splits["train"]) // net.batch)
        previous = log.map_history[-1][0] if log.map_history else self.state.iteration - len(log.losses)
        return self.args.map and (iteration == net.max_batches or iteration >= max(previous + interval, net.burn_in))

    def is_backup_due(self, iteration: int) -> bool:
        return (
            iteration % (self.options.saveweights or (1000 if self.trainer.net.max_batches < 10_000 else 10_000)) == 0
        )

    def reads_weights(self, iteration: int) -> bool:
        return self.is_map_due(iteration) or self.is_backup_due(iteration) or iteration % self.options.savelast == 0

    def on_step_end(self, output: StepOutput) -> bool:
        net, log = self.trainer.net, self.log
        iteration, loss, darknet_loss, _ = output
        average = log.losses[-1] if log.losses else math.nan
        if not math.isnan(loss):
            average = darknet_loss if math.isnan(average) else 0.9 * average + 0.1 * darknet_loss
        log.losses.append(average)
        previous_time, self.last_time = self.last_time, time.monotonic()
        hours = self.state.elapsed_seconds / len(log.losses) * (net.max_batches - iteration) / 3600
        learning_rate = self.trainer.schedule.get_learning_rate(iteration)
        print_result(
            f"\n {iteration}: {darknet_loss:f}, {average:f} avg loss, {learning_rate:f} rate, "
            f"{self.last_time - previous_time:f} seconds, {iteration * net.batch} images, {hours:f} hours left"
        )
        is_last = iteration == net.max_batches
        if math.isnan(loss) and not is_last:
            return False
        if is_validated := self.is_map_due(iteration):
            self.validate_model()
        if self.is_backup_due(iteration):
            self.save_weights(iteration)
        if is_last:
            self.save_weights("final")
        if is_last or iteration % CHART_INTERVAL == 0:
            draw_chart(get_base_name(self.args.cfg), net, iteration, log.losses, log.map_history)
        return is_validated or is_last or iteration % self.options.savelast == 0

    def validate_model(self) -> None:
        value = print_map(self.build_detector(), self.dataset.splits["val"], self.args)
        print_result(f"\n mean_average_precision (mAP@{self.args.iou_thresh:.2f}) = {value:f} ")
        self.log.map_history.append((self.state.iteration, value))
        if value >= self.state.best_map50:
            self.state.best_map50 = value
            print_result("New best mAP!")
            self.save_weights("best")

    def save_last(self, training: dict[str, Any]) -> None:
        """Beside Darknet's file goes a checkpoint, with all that the format cannot hold."""
        if self.trainer.ema.values:
            with self.trainer.ema.use_ema_parameters():
                self.save_weights("ema")
        path = self.reserve_backup_path("last.pt")
        self.save_weights("last")
        save_checkpoint(path, Checkpoint(self.model, training=training | {"log": asdict(self.log)}))


def get_base_name(cfg: str) -> str:
    return Path(cfg).name.partition(".")[0]
