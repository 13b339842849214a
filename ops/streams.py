"""Side streams for work that the next operation does not wait for.

At one or two images most kernels fill a fraction of the GPU, so a CUDA graph can run several at once.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

MAX_PENDING_JOBS = 8  # Their inputs stay allocated until the main stream has waited for them.


class SideStreams:
    """With `count` = 0, every job runs on the current stream."""

    def __init__(self, count: int = 0) -> None:
        self.streams = [torch.cuda.Stream() for _ in range(count)]
        self.pending: deque[tuple[torch.cuda.Event, tuple[Tensor, ...]]] = deque()

    def fork(self, key: int, *inputs: Tensor) -> AbstractContextManager[None]:
        """Run the block beside the current stream. Blocks with the same `key` run in order.

        `inputs` are the temporary tensors that the block reads.
        """
        return self.use_stream(self.streams[key % len(self.streams)], inputs) if self.streams else nullcontext()

    @contextmanager
    def use_stream(self, stream: torch.cuda.Stream, inputs: tuple[Tensor, ...]) -> Iterator[None]:
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            self.pending.append((stream.record_event(), inputs))
        self.join(MAX_PENDING_JOBS)

    def join(self, remaining: int = 0) -> None:
        """Make the current stream wait for all but the last `remaining` jobs."""
        while len(self.pending) > remaining:
            torch.cuda.current_stream().wait_event(self.pending.popleft()[0])
