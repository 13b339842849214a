"""Anchors for a dataset's boxes: k-means with the distance 1 - IoU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator, default_rng

from ..utils.boxes import Floats
from ..utils.errors import InputError
from ..utils.images import read_image_geometry
from .dataset import Sample

MAX_SAMPLED_BOXES = 20_000  # A sample of this size gives the same anchors to within 2 pixels.
RESTART_COUNT, MAX_ITERATIONS = 4, 300


class Anchors(NamedTuple):
    sizes: Floats  # (K, 2) width and height, by ascending area
    iou: float  # the mean IoU of a box with its best anchor

    def format_sizes(self, decimals: int = 0) -> str:
        """Return the value of the cfg key `anchors`, with `decimals` decimal places."""
        sizes = np.maximum(self.sizes, 10.0**-decimals)
        return ", ".join(f"{width:.{decimals}f},{height:.{decimals}f}" for width, height in sizes)


def get_box_sizes(
    samples: Sequence[Sample],
    width: float,
    height: float,
    letter_box: bool = False,
    tile_size: tuple[int, int] | None = None,
) -> Floats:
    """Return the (N, 2) box sizes of `samples` in an input of `width` x `height`.

    The input shows a region of `tile_size` pixels if that is given, or else the image, letterboxed if `letter_box`.
    """

    def get_resized_size(sample: Sample) -> Floats:
        input_size = np.array((width, height), np.float32)
        if not ((letter_box or tile_size) and len(sample.labels)):
            return input_size
        image_size = np.array(read_image_geometry(sample.image)[:2], np.float32)
        if tile_size:
            return np.asarray(image_size * input_size / tile_size, np.float32)
        return image_size * np.float32((input_size / image_size).min())

    return np.concatenate([sample.labels[:, 3:] * get_resized_size(sample) for sample in samples])


def compute_wh_iou(sizes: Floats, anchors: Floats) -> Floats:
    """Return the (K, N) IoU of (K, 2) `anchors` and (N, 2) box `sizes` with a common center."""
    width, height = np.ascontiguousarray(sizes.T)
    intersection = np.minimum(anchors[:, :1], width) * np.minimum(anchors[:, 1:], height)
    result: Floats = intersection / (width * height + anchors.prod(1, keepdims=True) - intersection)
    return result


def compute_mean_best_iou(sizes: Floats, anchors: Floats) -> float:
    """Return the mean over the box `sizes` of the highest IoU with any of `anchors`."""
    return float(compute_wh_iou(sizes, anchors).max(0).mean())


def compute_kmeans_anchors(sizes: Floats, count: int) -> Anchors:
    """Cluster the (N, 2) box `sizes` into `count` anchors. The result is deterministic."""
    rng = default_rng(0)
    sample = sizes if len(sizes) <= MAX_SAMPLED_BOXES else rng.choice(sizes, MAX_SAMPLED_BOXES, replace=False)
    if (distinct := len(np.unique(sample.round(3), axis=0))) < count:
        raise InputError(f"The training boxes have {distinct} different sizes, too few for {count} anchors.")
    best = max(
        (run_kmeans(sample, count, rng) for _ in range(RESTART_COUNT)),
        key=lambda anchors: compute_mean_best_iou(sample, anchors),
    )
    return Anchors(best[best.prod(1).argsort()], compute_mean_best_iou(sizes, best))


def run_kmeans(sizes: Floats, count: int, rng: Generator) -> Floats:
    centers = rng.choice(sizes, 1)
    while len(centers) < count:  # k-means++: a box with a low IoU is more likely to seed a cluster.
        weights = (1 - compute_wh_iou(sizes, centers).max(0).astype(float)) ** 2 + 1e-18
        centers = np.concatenate((centers, rng.choice(sizes, 1, p=weights / weights.sum())))
    for _ in range(MAX_ITERATIONS):
        nearest = compute_wh_iou(sizes, centers).argmax(0)
        member_counts = np.bincount(nearest, minlength=count)[:, None]
        sums = np.column_stack([np.bincount(nearest, side, count) for side in sizes.T])
        previous, centers = (
            centers,
            np.where(member_counts, sums / np.maximum(member_counts, 1), centers).astype(np.float32),
        )
        if np.allclose(previous, centers, rtol=1e-3):
            break
    return centers
