"""CUDA graphs and streams for a CPU."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def find_tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class MockGraph(TorchDispatchMode):
    """As in a graph, capturing changes no value, and a replay has the same addresses and the same Python numbers."""

    def __init__(self):
        super().__init__()
        self.operations, self.snapshots = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func != torch.ops.aten._local_scalar_dense.default, "a capture cannot read the device"
        for storage in (each.untyped_storage() for each in find_tensors(args, kwargs) if not each.is_meta):
            if storage.data_ptr() not in self.snapshots:
                self.snapshots[storage.data_ptr()] = storage, storage.clone()
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func.__name__ and func.namespace != "profiler":
            self.operations.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.operations:
            for old, new in zip(find_tensors(result), find_tensors(func(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@contextmanager
def capture_graph(graph, *_):
    try:
        with graph:
            yield
    finally:
        for storage, values in graph.snapshots.values():
            storage.copy_(values)


class MockStream:
    def wait_stream(self, *_):
        pass

    wait_event = record_event = wait_stream


def install_mock_graphs(monkeypatch):
    mocks = {
        "CUDAGraph": MockGraph,
        "graph": capture_graph,
        "graph_pool_handle": object,
        "Stream": MockStream,
        "current_stream": MockStream,
        "stream": nullcontext,
        "synchronize": lambda: None,
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
