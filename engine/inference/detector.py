"""The detector: preprocessing, a backend and postprocessing, with Darknet's results."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import batched, groupby
from typing import Any, NamedTuple, cast, overload

import numpy as np
import torch
from PIL.Image import Image as PillowImage
from torch import Tensor

from ...cfg import Config
from ...cfg.layers import Convolutional
from ...cfg.overrides import Size, override_size
from ...models.io.checkpoint import Model
from ...utils.boxes import Floats
from ...utils.devices import select_precision
from ...utils.errors import InputError
from ...utils.files import StrPath
from ...utils.images import Image
from ...utils.logging import log_message
from ...utils.threads import map_in_threads
from .backends import CPU, Backend, TorchBackend
from .detections import Classes, Detections, filter_classes, find_class_ids
from .graph_runner import GraphRunner
from .postprocess import Thresholds, apply_nms, decode_predictions, select_candidates
from .preprocess import Preprocessor, to_array
from .sources import Frame, find_sources, iter_frames
from .tiling import TileGrid
from .video import Source

MAX_DEFAULT_BATCH = 16
# The input pixels of a default batch. On a CPU, a larger one only overflows the caches.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 512 * 512, 16 * 416 * 416
MAX_PENDING_BYTES = 128 << 20  # of the decoded images that wait for their batch to fill


class NetworkInput(NamedTuple):
    pixels: Tensor  # (1, channels, height, width), on the device
    transform: Floats  # from `Preprocessor.get_transform`
    results: list[list[Floats]]  # This input's detections are appended to it, one array per pair of thresholds.


@dataclass
class PendingImage[T]:
    item: T
    byte_count: int
    grid: TileGrid | None
    results: list[list[Floats]] = field(default_factory=list)  # by tile and pair of thresholds

    @property
    def input_count(self) -> int:
        return len(self.grid.tiles) if self.grid else 1

    def merge_results(self) -> list[Floats]:
        """Return the image's detections for each pair of thresholds."""
        return list(map(self.grid.merge_detections, zip(*self.results, strict=True))) if self.grid else self.results[0]


class Detector:
    """Detects objects with a trained model. Create one with `cmbn.load`."""

    def __init__(
        self,
        model: Model | Backend,
        device: torch.device = CPU,
        precision: torch.dtype = torch.float32,
        size: Size | None = None,
        *,
        batch: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        """`model` is a backend, or a `Model` to run in torch on `device`, in `precision` and at the input `size`.

        `batch` and `cuda_graphs` are those of `load`.
        """
        if batch is not None and batch < 1:
            raise InputError(f"batch {batch}: expected 1 or more.")
        if isinstance(model, Backend):
            self.backend = model
        else:
            self.backend = TorchBackend(model, device, precision, override_size(model.network.config, size))
        net = self.backend.config.net
        self.names = self.backend.names
        self.training_image_hashes = self.backend.training_image_hashes
        self.best_conf = self.backend.best_conf
        self.width, self.height = net.width, net.height
        self.tile_size, self.tile_overlap = net.tile_size, net.tile_overlap
        self.preprocessor = Preprocessor(net.width, net.height, net.channels, net.letter_box, self.backend.device)
        self.nms_power = self.backend.config.last_head.nms_power
        self.batch_size = batch or select_batch_size(self.backend)
        self.graph_runner = None
        if cuda_graphs and isinstance(self.backend, TorchBackend) and self.backend.device.type == "cuda":
            self.graph_runner = GraphRunner(self.backend)

    def resolve_conf(self, conf: float | str) -> float:
        """Return the score threshold `conf`. "best" is `best_conf`, which had the best F1 in training's validation."""
        if conf != "best":
            return float(conf)
        if self.best_conf is None:
            raise InputError("--conf best: these weights store no threshold. Pass the one that `cmbn val` prints.")
        return self.best_conf

    @overload
    def __call__(
        self, images: StrPath | Image | PillowImage, conf: float | str = ..., iou: float = ..., classes: Classes = ...
    ) -> Detections: ...

    @overload
    def __call__(
        self, images: list[Any] | tuple[Any, ...], conf: float | str = ..., iou: float = ..., classes: Classes = ...
    ) -> list[Detections]: ...

    @overload
    def __call__(self, images: Tensor, conf: float | str = ..., iou: float = ..., classes: Classes = ...) -> Any: ...

    def __call__(
        self, images: Any, conf: float | str = 0.25, iou: float = 0.45, classes: Classes = None
    ) -> Detections | list[Detections]:
        """Detect objects in `images`: one image, or a list or a 4-dimensional tensor of them.

        An image is a path, a BGR or gray array as OpenCV returns it, a PIL image, or an RGB tensor with channels first.
        `conf` is the score threshold or "best", `iou` that of NMS, and `classes` the names or indices to keep.
        """
        class_ids = find_class_ids(classes, self.names)
        is_sequence = isinstance(images, list | tuple) or (isinstance(images, Tensor) and images.ndim == 4)
        arrays = map_in_threads(to_array, images, lambda array: array.nbytes) if is_sequence else [to_array(images)]
        detections = [
            Detections.from_rows(filter_classes(rows, class_ids), image, self.names)
            for image, (rows,) in self.predict_items(
                ((array, array) for array in arrays), [(self.resolve_conf(conf), iou)]
            )
        ]
        return detections if is_sequence else detections[0]

    def stream(
        self, *sources: StrPath | int, conf: float | str = 0.25, iou: float = 0.45, classes: Classes = None
    ) -> Iterator[tuple[Frame, Detections]]:
        """Yield each frame of `sources` with its detections, in constant memory.

        A source is a file, a directory, a glob pattern, a list file, a stream URL or a camera index.
        `conf`, `iou` and `classes` are those of a call.
        """
        class_ids = find_class_ids(classes, self.names)
        for result in self.predict_sources(find_sources(sources), self.resolve_conf(conf), iou):
            if isinstance(result, InputError):
                raise result
            frame, rows = result
            yield frame, Detections.from_rows(filter_classes(rows, class_ids), frame.image, self.names)

    def predict_sources(
        self, sources: Iterable[Source], conf: float, iou: float
    ) -> Generator[tuple[Frame, Floats] | InputError]:
        """Yield each frame of `sources` with its rows, as in `predict_batch`. A source that fails yields its error."""
        with closing(iter_frames(sources)) as frames:
            for is_live, group in groupby(frames, lambda item: item.is_live if isinstance(item, Frame) else None):
                if is_live is None:
                    yield from cast(Iterator[InputError], group)
                    continue
                items = ((frame, frame.image) for frame in cast(Iterator[Frame], group))
                for frame, (rows,) in self.predict_items(items, [(conf, iou)], is_live):
                    yield frame, rows

    def predict_batch(self, images: Sequence[Image], conf: float, iou: float) -> list[Floats]:
        """For each of `images`, return rows of xyxy in fractions of it, score and class, by descending score."""
        return [rows for _, (rows,) in self.predict_items(enumerate(images), [(conf, iou)])]

    def predict_items[T](
        self, items: Iterable[tuple[T, Image]], thresholds: Sequence[Thresholds], is_live: bool = False
    ) -> Iterator[tuple[T, list[Floats]]]:
        """For each pair in `items`, yield its first element and the rows of its image for each of `thresholds`.

        Images, or their tiles, run in batches. If `is_live`, an image does not wait for the next one.
        """
        for conf, iou in thresholds:
            if not (0 <= conf <= 1 and 0 <= iou <= 1):
                raise InputError(f"conf {conf} and iou {iou}: both must be from 0 to 1.")
        pending: deque[PendingImage[T]] = deque()
        batch: list[NetworkInput] = []

        def run_batch() -> Iterator[tuple[T, list[Floats]]]:
            if batch:
                self.run_inputs(batch, thresholds)
                batch.clear()
            while pending and len(pending[0].results) == pending[0].input_count:
                yield pending[0].item, pending.popleft().merge_results()

        for item, image in items:
            grid = self.tile_size and TileGrid((image.shape[1], image.shape[0]), self.tile_size, self.tile_overlap)
            pending.append(entry := PendingImage(item, image.nbytes, grid))
            for index in range(entry.input_count):
                tile = grid.crop_tile(image, index) if grid else image
                batch.append(
                    NetworkInput(self.preprocessor(tile), self.preprocessor.get_transform(tile), entry.results)
                )
                if len(batch) >= self.batch_size:
                    yield from run_batch()
            if is_live or sum(each.byte_count for each in pending) > MAX_PENDING_BYTES:
                yield from run_batch()
        yield from run_batch()

    def run_inputs(self, inputs: Sequence[NetworkInput], thresholds: Sequence[Thresholds]) -> None:
        """Append to the `results` of each of `inputs`. If the GPU runs out of memory, halve the batch size."""
        try:
            batch_rows = self.predict_rows(inputs, thresholds)
        except torch.OutOfMemoryError:
            if len(inputs) == 1:
                raise
        else:
            for each, rows in zip(inputs, batch_rows, strict=True):
                each.results.append(rows)
            return
        self.batch_size = len(inputs) // 2
        log_message(f"The GPU is out of memory at a batch of {len(inputs)}. Continuing with {self.batch_size}.")
        for part in batched(inputs, self.batch_size):
            self.run_inputs(part, thresholds)

    @torch.inference_mode()
    def predict_rows(self, inputs: Sequence[NetworkInput], thresholds: Sequence[Thresholds]) -> list[list[Floats]]:
        """Return the rows of each of `inputs` for each of `thresholds`, from a CUDA graph or else eagerly."""
        images = torch.cat([each.pixels for each in inputs])
        transforms = np.stack([each.transform for each in inputs])
        if self.graph_runner:
            try:
                if batch_rows := self.graph_runner.predict_rows(images, transforms, thresholds):
                    return batch_rows
            except Exception as error:  # This path will meet GPUs that it was never tested on.
                if isinstance(error, torch.OutOfMemoryError) and len(inputs) > 1:
                    raise
                cause = str(error).partition("\n")[0]
                log_message(f"Detection with CUDA graphs failed ({cause}). Continuing without them.")
                self.graph_runner = None
        return self.decode_rows(self.backend.compute_logits(images), transforms, thresholds)

    @torch.inference_mode()
    def run_network(self, image: Image) -> list[Tensor]:
        """Return the logits of each head for the whole `image`."""
        return self.backend.compute_logits(self.preprocessor(image))

    @torch.inference_mode()
    def decode_rows(
        self, outputs: Sequence[Tensor], transforms: Iterable[Floats], thresholds: Sequence[Thresholds]
    ) -> list[list[Floats]]:
        """Return the rows in the logits `outputs` for each image of `transforms` and each of `thresholds`."""
        predictions = decode_predictions(self.backend.heads, outputs, self.height, self.width)
        batch = select_candidates(*predictions, min(thresholds)[0])
        return [
            [
                apply_nms(each._replace(xyxy=(each.xyxy - offsets) * scales), *pair, self.nms_power)
                for pair in thresholds
            ]
            for each, (offsets, scales) in zip(batch, transforms, strict=True)
        ]


def select_batch_size(backend: Backend) -> int:
    """Return the default number of inputs in a batch of `backend`."""
    net = backend.config.net
    pixel_count = GPU_BATCH_PIXELS if backend.device.type == "cuda" else CPU_BATCH_PIXELS
    count = min(max(pixel_count // (net.width * net.height), 1), MAX_DEFAULT_BATCH)
    return math.ceil(count / backend.batch_size) * backend.batch_size


def select_detection_precision(name: str, device: torch.device, config: Config) -> torch.dtype:
    """Resolve the precision `name` on `device`.

    `auto` selects bfloat16, with its 8-bit significand, only on a CPU and if `config` has no grouped convolution.
    """
    precision = select_precision(name, device)
    if name != "auto" or precision != torch.bfloat16:
        return precision
    if device.type == "cuda":
        return torch.float16
    # A grouped convolution sums too few terms for rounding to average out: Yolo-Fastest's scores change by up to 0.1.
    grouped = any(isinstance(node.layer, Convolutional) and node.layer.groups > 1 for node in config.nodes)
    return torch.float32 if grouped else precision
