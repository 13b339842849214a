"""Decoded training images. Decoding costs more than all of the augmentation."""

from pathlib import Path
from typing import cast

import cv2
from cachetools import LRUCache

from ..utils.images import Image, read_image

MAX_CACHE_BYTES = 512 << 20  # bytes, for all workers together
MIN_CACHED_SIDE = 640  # pixels on the shorter side


class ImageCache(LRUCache[Path, Image]):
    """One worker's cache, which holds at least `min_pixels`.

    Images much larger than `input_side`, the longer side of the input, are downscaled.
    """

    def __init__(self, input_side: float, worker_count: int, min_pixels: int = 0) -> None:
        super().__init__(max(MAX_CACHE_BYTES // worker_count, 4 * min_pixels), getsizeof=lambda image: image.nbytes)
        self.max_short_side = max(2 * input_side, MIN_CACHED_SIDE)

    def __missing__(self, path: Path) -> Image:
        image = read_image(path)
        if (scale := self.max_short_side / min(image.shape[:2])) < 1:
            # No antialiasing, as in inference: the network must see the same noise level in both.
            image = cast(Image, cv2.resize(image, (round(image.shape[1] * scale), round(image.shape[0] * scale))))
        image = cast(Image, cv2.cvtColor(image, cv2.COLOR_BGR2BGRA))  # Four channels warp three times as fast as three.
        if image.nbytes <= self.maxsize:
            self[path] = image
        return image
