"""A training that validates as it goes, and keeps a run directory."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from ....cfg.class_names import write_names
from ....cfg.overrides import to_darknet_config
from ....data.multiscale import compute_mean_area
from ....models.io.checkpoint import Checkpoint, Model, read_checkpoint, save_checkpoint, write_darknet_model
from ....utils.files import write_text
from ....utils.logging import format_duration, log_message
from ...evaluation.evaluator import PLOT_FILE_NAMES, match_samples, predict_samples, save_evaluation_plots
from ...evaluation.metrics import compute_mean_ap, find_best_conf
from ..loop import TrainingLoop
from ..trainer import StepOutput
from .results import HEADER, Row, format_row, write_results
from .tensorboard import TensorBoardLogger

VALIDATION_COUNT = 10  # in a run, or more if it is long
MAX_VALIDATION_INTERVAL = 1000  # iterations
UNTIMED_STEPS, TIMED_STEPS = 3, 10  # before the estimate of the remaining time


@dataclass(frozen=True)
class Run:
    """A finished training."""

    folder: Path
    data: Path  # what it was trained on; a generated set lies inside `folder`
    example: Path  # a validation image
    map50: float  # on the validation set, of `best`

    @property
    def best(self) -> Path:
        return self.folder / "best.pt"


class RunDirectoryCallback(TrainingLoop):
    @property
    def resume_hint(self) -> str:
        return f"--resume {self.directory}"

    def run(self, workers: int) -> None:
        distributed, state, best_path = self.trainer.distributed, self.state, self.directory / "best.pt"
        if not state.iteration:
            self.save_state()  # From here on, however the run ends, it can resume.
        self.timing_start = state.iteration + UNTIMED_STEPS, 0.0
        if state.iteration < self.trainer.net.max_batches:
            log_message(f"Resuming after iteration {state.iteration:,}.\n" * (state.iteration > 0) + HEADER)
        else:
            log_message(f"This run is finished. To train further, start another with --weights {best_path}.")
        log_directory = self.directory / "tensorboard" if distributed.is_main_process else None
        self.logger = TensorBoardLogger(log_directory, state.iteration + 1)
        with closing(self.logger):
            super().run(workers)
        best_model = read_checkpoint(best_path).model
        if best_model.best_conf:
            log_message(f"{best_path}: its F1 is highest at --conf {best_model.best_conf}, which --conf best selects.")
        best = self.build_detector(best_model)
        samples, paths = self.dataset.splits["val"], [self.directory / name for name in PLOT_FILE_NAMES]
        predictions = predict_samples(best, samples, distributed)
        distributed.run_on_main_process(partial(save_evaluation_plots, paths, predictions, samples, self.dataset.names))

    def get_result(self) -> Run:
        example = self.dataset.splits["val"][0].image
        example = example.relative_to(Path.cwd()) if example.is_relative_to(Path.cwd()) else example
        return Run(self.directory, self.directory / self.state.data, example, self.state.best_map50)

    def reads_weights(self, iteration: int) -> bool:
        total = self.trainer.net.max_batches
        return iteration == total or iteration % min(math.ceil(total / VALIDATION_COUNT), MAX_VALIDATION_INTERVAL) == 0

    def on_step_end(self, output: StepOutput) -> bool:
        iteration = output.iteration
        self.log_eta()
        if is_finite := not math.isnan(output.loss):
            self.state.losses.append(output.loss)
            self.state.loss_terms.append(output.loss_terms)
            self.logger.log_scalars(
                iteration, loss=output.loss, rate=self.trainer.schedule.get_learning_rate(iteration)
            )
        if is_due := self.reads_weights(iteration) and (is_finite or iteration == self.trainer.net.max_batches):
            self.validate_model()
        return is_due

    def log_eta(self) -> None:
        """Once, log how long the rest will take. Growing images slow it by no more than their area."""
        (first, start_seconds), state, total = self.timing_start, self.state, self.trainer.net.max_batches
        if state.iteration == first:
            self.timing_start = first, state.elapsed_seconds
        elif state.iteration == first + TIMED_STEPS < total:
            seconds = state.elapsed_seconds - start_seconds
            bounds = seconds / TIMED_STEPS * (total - state.iteration), self.estimate_remaining_seconds(seconds, first)
            duration = " to ".join(dict.fromkeys(map(format_duration, bounds)))
            log_message(f"At this pace, the rest takes {duration}, and validation comes on top.")
            config = self.trainer.network.config
            if config.count_frozen_layers(state.iteration) > config.count_frozen_layers(total):
                log_message("Steps take longer once the frozen layers start to train.")

    def estimate_remaining_seconds(self, seconds: float, start: int = 0) -> float:
        """The steps after `start` took `seconds`, and time is taken as proportional to the images' area."""
        config, iteration = self.trainer.network.config, self.state.iteration
        past, remaining = range(start, iteration), range(iteration, config.net.max_batches)
        area_ratio = compute_mean_area(config, remaining or past) / compute_mean_area(config, past)
        return seconds * len(remaining) / len(past) * area_ratio

    def save_last(self, training: dict[str, Any]) -> None:
        write_text(self.directory / "model.cfg", to_darknet_config(self.trainer.network.config, keep_cmbn=True).text())
        write_names(self.directory / "model.names", self.dataset.names)
        save_checkpoint(self.directory / "last.pt", Checkpoint(self.model, training=training))

    def validate_model(self) -> None:
        state, trainer, iteration = self.state, self.trainer, self.state.iteration
        class_matches = match_samples(self.build_detector(), self.dataset.splits["val"], group=trainer.distributed)
        map50 = compute_mean_ap(class_matches)
        row = Row(
            iteration=iteration,
            loss=float(f"{fmean(state.losses or [math.nan]):.6g}"),
            rate=float(f"{trainer.schedule.get_learning_rate(iteration):.6g}"),
            map50=map50,
            phase=trainer.get_phase_name(iteration),
            seconds=round(state.elapsed_seconds, 1),
        )
        if len(state.loss_terms) == len(state.losses) > 0:
            means = (float(f"{fmean(term):.6g}") for term in zip(*state.loss_terms, strict=True))
            row["box_loss"], row["objectness_loss"], row["class_loss"] = means
        log_message(format_row(row, trainer.net.max_batches, self.estimate_remaining_seconds(state.elapsed_seconds)))
        self.logger.log_scalars(iteration, map50=map50)
        state.metric_history.append(row)
        state.losses.clear()
        state.loss_terms.clear()
        if map50 >= state.best_map50:
            model = replace(self.model, best_conf=find_best_conf(class_matches))
            trainer.distributed.run_on_main_process(partial(save_best_model, self.directory, model, map50))
            state.best_map50 = map50
        trainer.distributed.run_on_main_process(partial(write_results, self.directory, state.metric_history))


def save_best_model(directory: Path, model: Model, map50: float) -> None:
    """Save `model`, which scores `map50`, as the best of the run in `directory`."""
    if model.network.config.net.has_running_statistics:
        write_darknet_model(model, directory / "best.weights")
    save_checkpoint(directory / "best.pt", Checkpoint(model, map50))
