"""Building a trainer that fits its device, on the fastest backend that works there."""

from collections.abc import Callable
from itertools import pairwise
from textwrap import shorten
from typing import Any

import torch

from ...models.network import Network
from ...utils.errors import InputError
from ...utils.logging import log_message
from ..distributed import DistributedContext
from .autobatch import find_subdivisions, round_up_subdivisions, set_subdivisions
from .self_test import describe_backend, list_backends, verify_backend
from .trainer import Trainer


def build_trainer(
    network: Network,
    device: torch.device,
    precision: torch.dtype,
    distributed: DistributedContext | None = None,
    *,
    recompute: bool = False,
    cuda_graphs: bool = True,
    state: dict[str, Any] | None = None,
) -> Trainer:
    """Return a trainer whose `subdivisions` fit in memory and divide among the processes.

    `state` is a `Trainer.state_dict()` to resume from.
    """
    trainer = Trainer(network, device, precision, recompute, distributed)
    if state:
        trainer.load_state_dict(state)
    net, world_size = trainer.net, trainer.distributed.world_size
    if not (subdivisions := round_up_subdivisions(net.batch, world_size, net.subdivisions)):
        raise InputError(f"{world_size} processes cannot share batch={net.batch}. Make it a multiple of {world_size}.")
    set_subdivisions(trainer, subdivisions)
    backends = list_backends(network.config, device, cuda_graphs)
    for backend, fallback in pairwise(backends):
        trainer.runner.set_backend(backend)
        if not (failure := find_backend_failure(trainer)):
            return trainer
        log_message(
            f"{describe_backend(backend)} failed here ({failure}). Falling back to {describe_backend(fallback)}."
        )
    trainer.runner.set_backend(backends[-1])
    find_subdivisions(trainer)
    return trainer


def find_backend_failure(trainer: Trainer) -> str | None:
    """Test the trainer's backend and fit the run in memory on it. Return what failed in any process, or None."""
    while not (failure := catch_failure(trainer, verify_backend)):
        settings = trainer.net.subdivisions, trainer.recompute
        failure = catch_failure(trainer, find_subdivisions)
        if failure or settings == (trainer.net.subdivisions, trainer.recompute):  # Other settings take other kernels.
            break
    return failure


def catch_failure(trainer: Trainer, function: Callable[[Trainer], None]) -> str | None:
    failure = None
    try:
        function(trainer)
    except torch.OutOfMemoryError:
        pass  # That is for `find_subdivisions` to deal with.
    except InputError:
        raise
    except Exception as error:  # A compiler or a driver can raise any type.
        failure = shorten(f"{type(error).__name__}: {error}", 200)
    return next(filter(None, trainer.distributed.all_gather(failure)), None)
