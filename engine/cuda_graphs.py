"""Replaying functions as CUDA graphs: at one or two images, a GPU otherwise waits for kernel launches."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor


class GraphCache:
    """All graphs share one memory pool, so a graph for each input size takes about as much memory as the largest."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream()
        self.warmed_up: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self.buffers: dict[Hashable, Tensor] = {}
        self.release_graphs()

    def release_graphs(self) -> None:
        """Free the pool. Each graph is captured again when it is next needed."""
        if self.graphs:
            torch.cuda.synchronize()
        self.graphs.clear()
        self.buffers.clear()
        self.pool = torch.cuda.graph_pool_handle()
        self.max_input_size = 0

    def run_function(self, key: Hashable, function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        """Call `function(*inputs)` on the device.

        It must depend on no Python value but `key`, and write its results to tensors that outlive this cache.
        """
        key = key, *(each.shape for each in inputs)
        if key not in self.warmed_up:
            self.warm_up_function(function, inputs)
            self.warmed_up.add(key)
            return
        if key not in self.graphs:
            self.capture_graph(key, function, inputs)
        graph, buffers = self.graphs[key]
        for buffer, value in zip(buffers, inputs, strict=True):
            buffer.copy_(value, non_blocking=True)
        graph.replay()

    def warm_up_function(self, function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        """Run eagerly, so that cuDNN tries its algorithms, Triton compiles, and caches fill outside the pool."""
        self.release_graphs()  # or this would need as much memory again
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                function(*(each.to(self.device, non_blocking=True) for each in inputs))
        finally:
            current.wait_stream(self.stream)

    def capture_graph(self, key: Hashable, function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        if inputs[0].numel() > self.max_input_size:  # Blocks that were sized for smaller inputs would go to waste.
            self.release_graphs()
            self.max_input_size = inputs[0].numel()
        buffers = [self.get_buffer(index, each) for index, each in enumerate(inputs)]
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream after a failed capture. The loader's thread goes on pinning memory.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self.pool, self.stream, "thread_local"),
        ):
            function(*buffers)
        self.graphs[key] = graph, buffers

    def get_buffer(self, index: int, like: Tensor) -> Tensor:
        if (key := (index, like.shape, like.dtype)) not in self.buffers:
            self.buffers[key] = torch.empty_like(like, device=self.device)
        return self.buffers[key]
