"""The set-up steps that `fit`, `resume` and `cmbn detector train` share."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ....cfg import Config
from ....data.check import find_dataset_warnings
from ....data.dataset import DatasetSplits
from ....data.tiles import get_epoch_length
from ....models.network import Network
from ....utils.devices import describe_device, select_precision
from ....utils.errors import InputError
from ....utils.files import StrPath
from ....utils.logging import log_message
from ...distributed import DistributedContext, init_distributed
from ...evaluation.leakage import exclude_training_images, hash_images
from ..builder import build_trainer
from ..loop import TrainingLoop
from ..trainer import Trainer

MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Runtime:
    """Where and how a run executes. Unlike its cfg, these settings may change when it resumes."""

    distributed: DistributedContext
    device: torch.device
    precision: torch.dtype
    cuda_graphs: bool
    workers: int

    def create_trainer(
        self, network: Network, seed: int, recompute: bool = False, state: dict[str, Any] | None = None
    ) -> Trainer:
        """Return a trainer for `network`, resumed from `state` if given. Each rank's RNG is derived from `seed`."""
        if self.distributed.rank:
            torch.manual_seed(seed + self.distributed.rank)
        return build_trainer(
            network,
            self.device,
            self.precision,
            self.distributed,
            recompute=recompute,
            cuda_graphs=self.cuda_graphs,
            state=state,
        )

    def run_training(self, loop: TrainingLoop) -> None:
        """Log the data set's warnings and the run's settings, then run `loop` to its last iteration."""
        config = loop.trainer.network.config
        for warning in find_dataset_warnings(loop.dataset, config) if self.distributed.is_main_process else ():
            log_message(f"warning: {warning}")
        log_message(format_summary(config, loop.dataset))
        processes = f", in {self.distributed.world_size} processes" * (self.distributed.world_size > 1)
        device = describe_device(loop.trainer.device, loop.trainer.precision)
        log_message(f"Running on {device}{processes}, and saving to {loop.directory}.")
        if config.net.ema_alpha and not config.net.ema_iterations:
            log_message("ema_alpha has no effect: the EMA covers max_batches / 2 to max_batches - 1000.")
        loop.run(self.workers)


@contextmanager
def open_runtime(device: str, precision: str, cuda_graphs: bool, workers: int | None = None) -> Iterator[Runtime]:
    """Resolve `device`, `precision` and `workers`, and join the `torchrun` process group if there is one."""
    if workers is not None and workers < 0:
        raise InputError(f"workers {workers}: expected 0 or more.")
    with init_distributed(device) as (distributed, torch_device):
        if workers is None:
            # On a CPU one worker keeps up with the network, and more would compete with it for cores.
            core_count = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            workers = 1 if torch_device.type == "cpu" else min(max(core_count - 1, 1), MAX_DEFAULT_WORKERS)
        yield Runtime(distributed, torch_device, select_precision(precision, torch_device), cuda_graphs, workers)


def set_seed(seed: int) -> None:
    """Validate `seed`, and seed the RNG that initializes the weights."""
    if not 0 <= seed < 2**32:
        raise InputError(f"seed {seed}: expected 0 to {2**32 - 1}.")
    torch.manual_seed(seed)


def prepare_splits(
    dataset: DatasetSplits, data: StrPath, earlier_hashes: Iterable[int]
) -> tuple[DatasetSplits, list[int]]:
    """Return `dataset` with no validation image that the weights are trained on, and the hashes of all such images.

    `earlier_hashes` are those of the pretrained or resumed weights.
    """
    hashes = {*hash_images(dataset.splits["train"]), *earlier_hashes}
    if "val" in dataset.splits:
        dataset = exclude_training_images(dataset, "val", hashes, data)
    return dataset, sorted(hashes)


def format_summary(config: Config, dataset: DatasetSplits) -> str:
    """Return one line with the split sizes of `dataset`, and the input size and length of `config`."""
    net = config.net
    image_count = len(dataset.splits["train"])
    epoch_length = get_epoch_length(dataset.splits["train"], net.tile_size)
    validation = f" and validating on {len(dataset.splits['val']):,}" if "val" in dataset.splits else ""
    return (
        f"Training on {image_count:,} images{validation}, at {net.width}x{net.height}: "
        f"{net.max_batches:,} iterations ({net.max_batches * net.batch / epoch_length:.1f} epochs) "
        f"of {net.batch} images, {net.mini_batch} at a time."
    )
