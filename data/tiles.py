"""The order of training samples with `tile_size`. An epoch draws from each image as many tiles as its area holds."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..utils.images import read_image_geometry
from .dataset import Sample

MAX_GROUP_PIXELS = 64 << 20  # 256 MB in a worker's cache


class TileSampler:
    """Shuffles the tiles of a few images at a time, so that a worker decodes each image once per epoch."""

    def __init__(self, samples: Sequence[Sample], tile_size: tuple[int, int]) -> None:
        sizes = np.array([read_image_geometry(sample.image)[:2] for sample in samples])
        self.pixel_counts = sizes.prod(1)
        self.tile_counts = np.maximum(sizes / tile_size, 1).prod(1).round().astype(int)
        self.epoch_length = int(self.tile_counts.sum())
        self.max_group_pixels = max(MAX_GROUP_PIXELS, int(self.pixel_counts.max()))

    def shuffle_tiles(self, rng: Generator) -> tuple[NDArray[np.int64], list[list[int]]]:
        """Return, for each tile of an epoch, the index of its sample and the sample indices of its group."""
        groups: list[list[int]] = [[]]
        pixel_count = 0
        for index in rng.permutation(len(self.tile_counts)).tolist():
            pixel_count += self.pixel_counts[index]
            if pixel_count > self.max_group_pixels:
                groups.append([])
                pixel_count = self.pixel_counts[index]
            groups[-1].append(index)
        orders = [rng.permutation(np.repeat(group, self.tile_counts[group])) for group in groups]
        return np.concatenate(orders), [group for group, order in zip(groups, orders, strict=True) for _ in order]


def get_epoch_length(samples: Sequence[Sample], tile_size: tuple[int, int] | None) -> int:
    """Return the number of network inputs in one pass over `samples`: images, or tiles of `tile_size`."""
    return TileSampler(samples, tile_size).epoch_length if tile_size else len(samples)
