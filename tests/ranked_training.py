"""train.py under torchrun. Each process saves its own weights, and the second asks to stop if a file `stop` exists."""

import os
import signal
import sys
from pathlib import Path

import torch

from cmbn import train
from cmbn.engine.training.trainer import Trainer

exchange_sizes = []


def reduce_all(tensor, real=torch.distributed.all_reduce):
    exchange_sizes.append(len(tensor))
    return real(tensor)


def launch_step(self, iteration, batch, real=Trainer.launch_step):
    if iteration == 333 and self.distributed.rank and Path("stop").exists():
        os.kill(os.getpid(), signal.SIGTERM)
    real(self, iteration, batch)
    if iteration == self.net.max_batches:
        count = exchange_sizes.count(len(self.runner.parameters.gradient))
        torch.save({"network": self.network.state_dict(), "exchange_count": count}, f"rank-{self.distributed.rank}.pt")


torch.distributed.all_reduce = reduce_all
Trainer.launch_step = launch_step
sys.exit(train.main())
