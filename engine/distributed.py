"""The processes of a training under `torchrun`. Without it there is one, and nothing is exchanged."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..utils.devices import init_training_device
from ..utils.errors import InputError

TIMEOUT = timedelta(hours=2)  # The others wait while the main process checks every image.


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_gather[T](self, local: T) -> list[T]:
        """Return each process's `local` value, in all of them."""
        values = [local] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, local)
        return values

    def run_on_main_process[T](self, job: Callable[[], T]) -> T:
        """Only the main process runs `job`. All get its result, or its error."""
        result: Any = None
        try:
            result = job() if self.is_main_process else None
        except (InputError, OSError) as error:
            result = error
        if isinstance(result := self.all_gather(result)[0], Exception):
            raise result
        return result  # type: ignore[no-any-return]

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """Average the 1-dimensional `tensors` over the processes, in place and in one exchange."""
        if self.world_size > 1:
            flat = torch.cat(list(tensors)) if tensors[1:] else tensors[0]
            dist.all_reduce(flat.div_(self.world_size))
            torch._foreach_copy_(list(tensors), flat.split_with_sizes([len(tensor) for tensor in tensors]))


@contextmanager
def init_distributed(device: str) -> Iterator[tuple[DistributedContext, torch.device]]:
    """Yield this process's context and its `device`. Under `torchrun`, each takes the GPU of its local rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield DistributedContext(), init_training_device(device)
        return
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"device {device}: under torchrun, choose the GPUs with CUDA_VISIBLE_DEVICES.")
    target = init_training_device(os.environ["LOCAL_RANK"] if device != "cpu" and torch.cuda.is_available() else device)
    if owns_group := not dist.is_initialized():
        uses_nccl = target.type == "cuda" and dist.is_nccl_available()
        # Python objects travel through gloo, so that exchanging them does not wait for the GPU.
        dist.init_process_group("cpu:gloo,cuda:nccl" if uses_nccl else "gloo", timeout=TIMEOUT)
    try:
        yield DistributedContext(dist.get_rank(), dist.get_world_size()), target
    finally:
        if owns_group:
            dist.destroy_process_group()
