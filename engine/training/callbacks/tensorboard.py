"""TensorBoard logs, if it is installed."""

from importlib.util import find_spec
from pathlib import Path


class TensorBoardLogger:
    def __init__(self, directory: Path | None, first_iteration: int) -> None:
        self.writer = None
        if directory and find_spec("tensorboard"):
            from torch.utils.tensorboard.writer import SummaryWriter

            # What an interrupted run logged past its checkpoint is hidden.
            self.writer = SummaryWriter(str(directory), purge_step=first_iteration, flush_secs=10)

    def log_scalars(self, iteration: int, **values: float) -> None:
        for name, value in values.items() if self.writer else ():
            assert self.writer
            self.writer.add_scalar(name, value, iteration)

    def close(self) -> None:
        if self.writer:
            self.writer.close()
