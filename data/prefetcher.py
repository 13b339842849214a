"""Uploading the next batch to the GPU while it works on this one."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import torch
from torch.utils._pytree import tree_leaves, tree_map

from .loader import MiniBatch


def prefetch_to_device(batches: Iterable[list[MiniBatch]], device: torch.device) -> Iterator[list[MiniBatch]]:
    """Yield the pinned `batches` on `device`. The pixels are uploaded as bytes, on a stream of their own."""
    upload_stream, compute_stream = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def upload_batch(batch: list[MiniBatch]) -> tuple[list[MiniBatch], torch.cuda.Event]:
        with torch.cuda.stream(upload_stream):
            return tree_map(lambda tensor: tensor.to(device, non_blocking=True), batch), upload_stream.record_event()

    for uploaded, _ in pairwise(chain(map(upload_batch, batches), [None])):
        assert uploaded
        batch, event = uploaded
        compute_stream.wait_event(event)
        for tensor in tree_leaves(batch):
            tensor.record_stream(compute_stream)  # so that its memory is not reused too soon
        yield batch
