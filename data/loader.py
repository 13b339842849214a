"""Training mini-batches, built in worker processes.

Each is a pure function of the seed and its index in the run, independent of the number of workers.
"""

import math
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import default_rng
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..cfg import Config
from ..utils.errors import InputError
from ..utils.logging import log_message
from .augment import Augmentation
from .cache import ImageCache
from .dataset import Sample
from .multiscale import get_input_size, get_max_input_size
from .tiles import TileSampler

SHUFFLE_STREAM, AUGMENT_STREAM, MIX_STREAM = 0, 2, 3  # Independent streams of one seed. The sizes have stream 1.
MAX_UNPOOLED_SAMPLES, MIX_POOL_SIZE, MIX_POOL_PERIOD = 512, 32, 256  # images
CHUNK_IMAGE_COUNT = 8  # A worker sends this many at a time, since each transfer costs the main process a millisecond.


class MiniBatch(NamedTuple):
    images: Tensor  # (N, height, width, channels) uint8, RGB or gray
    targets: Tensor  # (N, M, 5) class and normalized xywh, padded with rows of zeros


class TrainingDataset(Dataset[MiniBatch | InputError]):
    """Every mini-batch of a run, by index."""

    def __init__(self, samples: Sequence[Sample], config: Config, seed: int) -> None:
        self.samples = samples
        self.config = config
        self.seed = seed
        self.tile_sampler = TileSampler(samples, config.net.tile_size) if config.net.tile_size else None

    @cached_property
    def augmentation(self) -> Augmentation:
        """Created in each worker, with that worker's fraction of the cache."""
        worker = get_worker_info()
        worker_count = worker.num_workers if worker else 1
        if self.tile_sampler:
            cache = ImageCache(math.inf, worker_count, self.tile_sampler.max_group_pixels)
        else:
            cache = ImageCache(max(get_max_input_size(self.config)), worker_count)
        return replace(Augmentation.from_config(self.config), read=cache.__getitem__)

    def __getitem__(self, index: int) -> MiniBatch | InputError:
        net = self.config.net
        start = index * net.mini_batch
        width, height = get_input_size(self.config, self.seed, index // net.subdivisions)
        rng = default_rng((self.seed, AUGMENT_STREAM, index))
        images = np.empty((net.mini_batch, height, width, net.channels), np.uint8)
        labels = []
        for sample, canvas in zip(self.get_samples(start, net.mini_batch), images, strict=True):
            try:
                labels.append(self.augmentation.augment_sample(canvas, sample, self.get_mix_candidates(start), rng))
            except InputError as error:
                return error  # Raised in a worker, it would reach the user wrapped in a traceback.
        # Powers of two keep the number of distinct shapes small, without a limit on the box count.
        targets = np.zeros((len(labels), 1 << (max(8, *map(len, labels)) - 1).bit_length(), 5), np.float32)
        for rows, image_labels in zip(targets, labels, strict=True):
            rows[: len(image_labels)] = image_labels
        return MiniBatch(torch.from_numpy(images), torch.from_numpy(targets))

    def get_mix_candidates(self, position: int) -> Sequence[Sample]:
        """Return the samples to mix with the one at `position`. A large dataset uses a small pool, for cache hits."""
        if self.tile_sampler:
            epoch, index = divmod(position, self.tile_sampler.epoch_length)
            _, groups = get_epoch_tiles(self.tile_sampler, self.seed, epoch)
            return [self.samples[sample_index] for sample_index in groups[index]]
        if len(self.samples) <= MAX_UNPOOLED_SAMPLES:
            return self.samples
        indices = default_rng((self.seed, MIX_STREAM, position // MIX_POOL_PERIOD)).integers(
            len(self.samples), size=MIX_POOL_SIZE
        )
        return [self.samples[sample_index] for sample_index in indices]

    def get_samples(self, start: int, count: int) -> Iterator[Sample]:
        """Yield `count` samples from position `start` of the run."""
        sampler = self.tile_sampler
        for position in range(start, start + count):
            epoch, index = divmod(position, sampler.epoch_length if sampler else len(self.samples))
            if sampler:
                order, _ = get_epoch_tiles(sampler, self.seed, epoch)
            else:
                order = get_epoch_permutation(len(self.samples), self.seed, epoch)
            yield self.samples[order[index]]


@lru_cache(maxsize=2)
def get_epoch_permutation(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return default_rng((seed, SHUFFLE_STREAM, epoch)).permutation(count)


@lru_cache(maxsize=2)
def get_epoch_tiles(sampler: TileSampler, seed: int, epoch: int) -> tuple[NDArray[np.int64], list[list[int]]]:
    return sampler.shuffle_tiles(default_rng((seed, SHUFFLE_STREAM, epoch)))


def iter_batches(
    source: TrainingDataset, done: int, workers: int, pin: bool, rank: int = 0, processes: int = 1
) -> Iterator[list[MiniBatch]]:
    """Yield the mini-batches from `source` of each iteration after the first `done`, for `rank` of `processes`.

    `workers` is the number of worker processes, and decreases if one dies. `pin` selects pinned memory.
    """
    net = source.config.net
    local_subdivisions = net.subdivisions // processes
    chunk_size = math.gcd(local_subdivisions, max(CHUNK_IMAGE_COUNT // net.mini_batch, 1))  # mini-batches
    while done < net.max_batches:
        loader = DataLoader(
            source,
            batch_size=chunk_size,
            collate_fn=concatenate_mini_batches,
            sampler=range(done * net.subdivisions + rank, net.max_batches * net.subdivisions, processes),
            num_workers=workers,
            prefetch_factor=math.ceil(local_subdivisions / chunk_size / workers) + 1
            if workers
            else None,  # one full batch
            pin_memory=pin,
            # Without fork, each worker imports torch again and copies the labels.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            worker_init_fn=initialize_worker,
            generator=torch.Generator(),  # Starting the loader must not advance the global RNG.
        )
        try:
            with preserve_sigchld_handler():
                chunks = map(raise_worker_error, iter(loader))
            stream = (
                MiniBatch(*pair) for chunk in chunks for pair in zip(*(x.chunk(chunk_size) for x in chunk), strict=True)
            )
            while batch := list(islice(stream, local_subdivisions)):
                done += 1
                yield batch
        except (RuntimeError, OSError, EOFError):
            if not workers:
                raise
            workers -= 1
            log_message(f"A loader worker died, perhaps for lack of memory or of /dev/shm. Continuing with {workers}.")


def concatenate_mini_batches(loaded: list[MiniBatch | InputError]) -> MiniBatch | InputError:
    """Return the mini-batches of `loaded` as one, or the first error among them."""
    try:
        images, targets = zip(*map(raise_worker_error, loaded), strict=True)
    except InputError as error:
        return error
    return MiniBatch(torch.cat(images), pad_sequence([rows for each in targets for rows in each], batch_first=True))


@contextmanager
def preserve_sigchld_handler() -> Iterator[None]:
    """Undo torch's handler, which raises a worker's death even during an update. The next load raises instead."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.getsignal(signal.SIGCHLD)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)


def raise_worker_error(loaded: MiniBatch | InputError) -> MiniBatch:
    """Return the mini-batch `loaded`, or raise it if it is an error."""
    if isinstance(loaded, InputError):
        raise loaded
    return loaded


def initialize_worker(_: int) -> None:
    cv2.setNumThreads(0)
    # Ctrl-C, and often SIGTERM, go to the whole process group. The trainer saves first, then ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        os.setpgrp()
