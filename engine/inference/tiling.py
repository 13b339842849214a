"""Covering a large image with overlapping tiles, and merging their detections."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from ...data.augment import GRAY
from ...utils.boxes import Floats, compute_area, compute_iou
from ...utils.images import Image

Indices = NDArray[np.intp]

OUTWARD = np.array([-1, -1, 1, 1], np.float32)  # the direction of each side of an xyxy box
# A side counts as cut within these fractions of the tile's side, plus of the box's side, from a border of its tile.
TILE_MARGIN, BOX_MARGIN = 0.01, 0.1
MIN_MATCH_IOU = 0.4


class TileGrid:
    """The fewest evenly spaced tiles of `tile_size` that cover `image_size` with at least the fraction `overlap`."""

    def __init__(self, image_size: tuple[int, int], tile_size: tuple[int, int], overlap: float) -> None:
        self.image_size = image_size
        self.tile_size = tile_size
        lefts, tops = (compute_tile_starts(*sides, overlap) for sides in zip(image_size, tile_size, strict=True))
        self.tiles = np.array([(x, y, x + tile_size[0], y + tile_size[1]) for y in tops for x in lefts], np.float32)
        self.overlap_size = np.subtract(tile_size, [np.diff(starts).max(initial=0) for starts in (lefts, tops)])

    def crop_tile(self, image: Image, index: int) -> Image:
        """Return the tile `index` of `image`. An image that is smaller than a tile is padded, as in training."""
        left, top, right, bottom = self.tiles[index].astype(int).tolist()
        tile = image[top:bottom, left:right]
        missing_height, missing_width = bottom - top - tile.shape[0], right - left - tile.shape[1]
        if not (missing_height or missing_width):
            return tile
        padding = 0, missing_height, 0, missing_width
        return cast(Image, cv2.copyMakeBorder(tile, *padding, cv2.BORDER_CONSTANT, value=(GRAY,) * 3))

    def merge_detections(self, tile_rows: Sequence[Floats]) -> Floats:
        """Merge `tile_rows`, each tile's detections after NMS, into rows in fractions of the image.

        An object gets its highest score, and its best box that no tile border cuts or else the union of its parts.
        """
        rows = np.concatenate(tile_rows)
        tile_indices = np.repeat(np.arange(len(self.tiles)), list(map(len, tile_rows)))
        image_box = np.array((0, 0, *self.image_size), np.float32)
        bounds = self.tiles[tile_indices]
        rows[:, :4] = rows[:, :4] * (self.tile_size * 2) + bounds[:, [0, 1, 0, 1]]
        xyxy = rows[:, :4]
        margins = np.tile(TILE_MARGIN * np.array(self.tile_size) + BOX_MARGIN * (xyxy[:, 2:] - xyxy[:, :2]), 2)
        cut_sides = ((image_box - bounds) * OUTWARD > 0) & ((bounds - xyxy) * OUTWARD < margins)
        # Of a cut box that ends well inside the overlap, the next tile sees all that this one does, and more.
        depths = (bounds - xyxy[:, [2, 3, 0, 1]]) * OUTWARD
        is_fragment = (cut_sides & (depths < np.tile(self.overlap_size, 2) - 2 * margins)).any(1)
        selected = np.flatnonzero(~is_fragment & (xyxy[:, :2] < self.image_size).all(1))
        selected = selected[np.argsort(-rows[selected, 4], kind="stable")]
        rows, tile_indices = rows[selected], tile_indices[selected]

        leaders = group_matches(self.match_boxes(rows, tile_indices), tile_indices.tolist())
        merged = rows.copy()
        np.minimum.at(merged[:, :2], leaders, rows[:, :2])
        np.maximum.at(merged[:, 2:4], leaders, rows[:, 2:4])
        uncut = np.flatnonzero(~cut_sides[selected].any(1))
        groups, first_indices = np.unique(leaders[uncut], return_index=True)
        merged[groups, :4] = rows[uncut[first_indices], :4]
        merged[:, :4] /= image_box[[2, 3, 2, 3]]
        return cast(Floats, merged[np.unique(leaders)])

    def match_boxes(self, rows: Floats, tile_indices: Indices) -> dict[int, list[int]]:
        """Map indices of `rows`, in pixels, to those that may be the same object in other tiles, best match first.

        Two boxes are compared only in the region that both tiles see, so that a part matches the whole.
        """
        counts = np.bincount(tile_indices, minlength=len(self.tiles))
        members = np.split(np.argsort(tile_indices, kind="stable"), counts.cumsum()[:-1])
        matches: list[tuple[float, int, int]] = []

        def clip_boxes(indices: Indices, region: Floats) -> tuple[Indices, Floats]:
            boxes = rows[indices, :4].clip(region[[0, 1, 0, 1]], region[[2, 3, 2, 3]])
            is_visible = compute_area(boxes) > 0
            return indices[is_visible], boxes[is_visible]

        for index in np.flatnonzero(counts):
            regions = np.minimum(self.tiles[index] * OUTWARD, self.tiles[:index] * OUTWARD) * OUTWARD
            for other in np.flatnonzero((regions[:, 2:] > regions[:, :2]).all(1) & (counts[:index] > 0)):
                (a, boxes_a), (b, boxes_b) = (clip_boxes(members[tile], regions[other]) for tile in (index, other))
                ious = compute_iou(boxes_a[:, None], boxes_b)
                i, j = ((ious > MIN_MATCH_IOU) & (rows[a, 5, None] == rows[b, 5])).nonzero()
                affinities = ious[i, j] * np.sqrt(rows[a[i], 4] * rows[b[j], 4])
                matches += zip(affinities.tolist(), a[i].tolist(), b[j].tolist(), strict=True)
        neighbors = defaultdict(list)
        for _, first, second in sorted(matches, reverse=True):
            neighbors[first].append(second)
            neighbors[second].append(first)
        return neighbors


def compute_tile_starts(image_side: int, tile_side: int, overlap: float) -> Indices:
    """Return the first pixel of each tile along one axis."""
    last_start = max(image_side - tile_side, 0)
    count = math.ceil(last_start / math.floor(tile_side * (1 - overlap))) + 1
    return np.linspace(0, last_start, count).round().astype(np.intp)


def group_matches(neighbors: dict[int, list[int]], tile_indices: Sequence[int]) -> Indices:
    """Return, for each box, the lowest index in its group. A group follows `neighbors`, with one box from each tile."""
    leaders = list(range(len(tile_indices)))
    for leader in sorted(neighbors):
        if leaders[leader] != leader:
            continue
        group, tiles = [leader], {tile_indices[leader]}
        for member in group:  # It grows, for an object that spans several tiles.
            for other in neighbors[member]:
                if leaders[other] == other > leader and tile_indices[other] not in tiles:
                    leaders[other] = leader
                    group.append(other)
                    tiles.add(tile_indices[other])
    return np.array(leaders, np.intp)
