"""A 3x3 convolution in a quarter of the multiplications, by Winograd's minimal filtering (Lavin and Gray, 2016).

A row of inputs and a row of weights are polynomials, which multiply pointwise once they are evaluated at a few points.
So the feature map is cut into tiles, and each point of a tile takes one matrix product over the channels.
In float32 the error is about 1e-5 of the result's standard deviation. In half precision it is too large.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POINTS = {2: (0, 1, -1), 4: (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))}  # by tile size; infinity is one more
MIN_TILE_COUNT = 24  # With fewer, reading the transformed weight takes longer than the arithmetic.
MIN_CHANNEL_COUNT = 64  # With fewer, the transforms cost more than they save.
TILES_PER_CHUNK = 400  # so that all the work on them stays in the cache


@dataclass(frozen=True)
class WinogradTransform:
    """The matrices for one axis.

    A feature map is (N, channels, height, width). Transformed, it is chunks of rows, each (points², tiles, channels).
    """

    input_matrix: Tensor  # (points, tile_size + 2)
    weight_matrix: Tensor  # (points, 3)
    output_matrix: Tensor  # (points, tile_size)

    @property
    def tile_size(self) -> int:
        return self.output_matrix.shape[1]

    @cached_property
    def flipped(self) -> "WinogradTransform":
        """It convolves with the weight rotated by 180°, as the backward pass does."""
        return WinogradTransform(self.input_matrix.flip(1), self.weight_matrix, self.output_matrix.flip(1))

    def transform_weight(self, weight: Tensor) -> Tensor:
        """Return (points², filters, channels)."""
        return transform_2d(self.weight_matrix, weight.permute(2, 3, 0, 1)).view(-1, *weight.shape[:2])

    def inverse_transform_weight_gradient(self, transformed: Tensor) -> Tensor:
        return transform_2d(self.weight_matrix.T, transformed).view(3, 3, *transformed.shape[1:]).permute(2, 3, 0, 1)

    def transform_input(self, x: Tensor) -> Iterator[Tensor]:
        return self.transform_tile_chunks(x, self.input_matrix)

    def transform_tile_chunks(self, x: Tensor, matrix: Tensor) -> Iterator[Tensor]:
        channel_count, height, width = x.shape[1:]
        span, cells = matrix.shape[1], x.permute(0, 2, 3, 1)
        margin = (span - self.tile_size) // 2
        padding = 0, 0, margin, margin + -width % self.tile_size, margin, margin + -height % self.tile_size
        for tiles in self.split_tiles(F.pad(cells, padding) if any(padding) else cells, span):
            yield transform_2d(matrix, tiles).unflatten(1, (-1, channel_count))

    def split_tiles(self, cells: Tensor, span: int) -> tuple[Tensor, ...]:
        """Return views (span, span, N, rows, columns, channels) of `cells` (N, height, width, channels), by chunk."""
        tiles = cells.unfold(1, span, self.tile_size).unfold(2, span, self.tile_size).permute(4, 5, 0, 1, 2, 3)
        return tiles.chunk(math.ceil(math.prod(tiles.shape[2:5]) / TILES_PER_CHUNK), 3)

    def inverse_transform_tiles(self, chunks: Iterable[Tensor], like: Tensor, channel_count: int) -> Tensor:
        """Return the feature map of `chunks`, in channels-last order and with the height and width of `like`."""
        image_count, _, height, width = like.shape
        size = self.tile_size
        cells = like.new_empty(image_count, height + -height % size, width + -width % size, channel_count)
        for tiles, chunk in zip(self.split_tiles(cells, size), chunks, strict=True):
            tiles.copy_(transform_2d(self.output_matrix.T, chunk).view_as(tiles))
        return cells[:, :height, :width].contiguous().permute(0, 3, 1, 2).detach()  # A view cannot change in place.

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Convolve `x` with `weight`, which is transformed."""
        return self.inverse_transform_tiles((chunk @ weight.mT for chunk in self.transform_input(x)), x, len(weight[0]))

    def correlate_tiles(self, chunks: Iterable[Tensor], x: Tensor, total: Tensor | None = None) -> Tensor:
        """Add the sum over the tiles of `chunks` times `x` to `total`, (points², their channels, those of `x`)."""
        for chunk, other in zip(chunks, self.transform_tile_chunks(x, self.output_matrix), strict=True):
            total = chunk.mT @ other if total is None else total.baddbmm_(chunk.mT, other)
        assert total is not None
        return total


def transform_2d(matrix: Tensor, squares: Tensor) -> Tensor:
    """Return matrix · square · matrixᵀ, transposed. The squares' axes come first, in the result too."""
    row_count, column_count = matrix.shape
    half = matrix.expand(column_count, -1, -1) @ squares.reshape(column_count, column_count, -1)
    return (matrix.expand(row_count, -1, -1) @ half.transpose(0, 1)).flatten(0, 1)


@cache
@torch.inference_mode(False)  # Validation and training share the cache.
def build_transform(tile_size: int) -> WinogradTransform:
    points = torch.tensor(POINTS[tile_size], dtype=torch.float64)
    powers = [torch.cat((torch.linalg.vander(points, N=n), torch.eye(n)[-1:])) for n in (tile_size + 2, 3, tile_size)]
    return WinogradTransform(*(matrix.float().contiguous() for matrix in (powers[0].inverse().T, *powers[1:])))


def select_winograd_transform(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d, x: Tensor) -> WinogradTransform | None:
    """Return the transform for `conv` on `x`, or None where another algorithm is faster."""
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    if not x.is_cpu or x.dtype != torch.float32 or geometry != ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"):
        return None
    if min(conv.in_channels, conv.out_channels) < MIN_CHANNEL_COUNT:
        return None
    sizes = [size for size in POINTS if len(x) * math.prod(math.ceil(n / size) for n in x.shape[2:]) >= MIN_TILE_COUNT]
    return build_transform(max(sizes)) if sizes else None
