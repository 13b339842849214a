"""Detection on a GPU: the network, box decoding and NMS replay as one CUDA graph, whose result is one transfer."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from threading import Lock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.nms import KEPT, SUPPRESSED, UNDECIDED, compute_nms_states, compute_overlaps
from ...utils.boxes import Floats
from ...utils.nms import batched_nms
from ..cuda_graphs import GraphCache
from .backends import TorchBackend
from .postprocess import MAX_BOX_SIZE, Thresholds, decode_predictions
from .preprocess import upload_array

MIN_CAPACITY, MAX_CAPACITY = 256, 65_536  # candidates per image in a table
MAX_DEVICE_NMS_COUNT = 1024  # candidates per image. Memory and time are quadratic in it.
SCORE, CLASS, FIRST_STATE = 4, 5, 6  # the columns of a table, after xyxy
SELF_TEST_TOLERANCE = 0.02


class GraphRunner:
    """Computes a table of the highest-scoring candidates of each image, with their NMS state for each IoU threshold.

    Shapes are static, so the table has a capacity. A batch that exceeds it runs again, and the capacity stays larger.
    """

    def __init__(self, backend: TorchBackend) -> None:
        self.backend = backend
        self.nms_power = backend.config.last_head.nms_power
        self.device_index = backend.device.index if backend.device.type == "cuda" else -1
        with torch.cuda.device(self.device_index):
            self.graphs = GraphCache(backend.device)
        self.tables: dict[Hashable, Tensor] = {}
        self.capacities: dict[float, int] = defaultdict(lambda: MIN_CAPACITY)  # by score threshold
        self.is_verified = False
        self.lock = Lock()  # Calls from several threads would share the static buffers.

    def predict_rows(
        self, images: Tensor, transforms: Floats, thresholds: Sequence[Thresholds]
    ) -> list[list[Floats]] | None:
        """Return the rows of `apply_nms` for each of `images` and `thresholds`. `transforms` is as in `Preprocessor`.

        Returns None if an output is not finite, or if an image has more than `MAX_CAPACITY` candidates.
        """
        confs, ious = zip(*thresholds, strict=True)
        inputs = images, upload_array(transforms, self.backend.device)
        # The static buffers outlive this call, so they must not be inference tensors.
        with self.lock, torch.cuda.device(self.device_index), torch.inference_mode(False), torch.no_grad():
            while (capacity := self.capacities[min(confs)]) <= MAX_CAPACITY:
                tables = self.run_graph(inputs, capacity, ious)
                if np.isnan(tables[..., SCORE]).any():
                    break
                if tables.shape[1] < capacity or (tables[:, -1, SCORE] <= min(confs)).all():
                    return [
                        [self.select_rows(table, index, *pair) for index, pair in enumerate(thresholds)]
                        for table in tables
                    ]
                self.capacities[min(confs)] *= 4
        return None

    def run_graph(self, inputs: Sequence[Tensor], capacity: int, ious: tuple[float, ...]) -> Floats:
        """Return the result of `compute_tables` on the host. Up to the first replay, results are verified."""
        key = self.backend.precision, len(inputs[0]), capacity, ious
        compute_tables = partial(self.compute_tables, capacity=capacity, ious=ious)
        is_replay = key in self.tables

        def store_tables(*tensors: Tensor) -> None:
            result = compute_tables(*tensors)
            if key not in self.tables:  # in the warm-up, and so outside the graphs' memory pool
                self.tables[key] = torch.empty_like(result)
            self.tables[key].copy_(result)

        if is_replay and not self.is_verified:
            self.tables[key].zero_()  # or the previous result could pass the test
        self.graphs.run_function(key, store_tables, inputs)
        tables: Floats = self.tables[key].cpu().numpy()  # the one synchronization
        if not (self.is_verified or np.isnan(tables[..., SCORE]).any()):
            self.verify_nms(tables[0], ious[0])
            if is_replay:
                verify_scores(tables[..., SCORE], compute_tables(*inputs)[..., SCORE].cpu().numpy())
                self.is_verified = True
        return tables

    def compute_tables(self, images: Tensor, transforms: Tensor, capacity: int, ious: Sequence[float]) -> Tensor:
        """Return (N, at most `capacity`, 6 + len(`ious`)) tables. The scores are NaN if an output is not finite."""
        outputs = self.backend.run_network(images)
        boxes, scores = decode_predictions(self.backend.heads, outputs, *images.shape[2:])
        class_count = scores.shape[2]
        scores = scores.where(boxes.abs().amax(-1, keepdim=True) < MAX_BOX_SIZE, 0).flatten(1)
        scores, indices = scores.topk(min(capacity, scores.shape[1]))
        scores = scores.where(torch.stack([output.isfinite().all() for output in outputs]).all(), torch.nan)
        classes = indices % class_count
        xyxy = boxes.gather(1, (indices // class_count)[..., None].expand(-1, -1, 4))
        xyxy = (xyxy - transforms[:, :1]) * transforms[:, 1:]
        overlaps = compute_overlaps(xyxy[:, :MAX_DEVICE_NMS_COUNT], classes[:, :MAX_DEVICE_NMS_COUNT], self.nms_power)
        padding = 0, scores.shape[1] - overlaps.shape[1]
        states = [F.pad(compute_nms_states(overlaps, iou), padding, value=UNDECIDED) for iou in ious]
        return torch.cat((xyxy, torch.stack((scores, classes.float(), *states), -1)), -1)

    def select_rows(self, table: Floats, index: int, conf: float, iou: float) -> Floats:
        """Return the detections above `conf` in `table`, whose state column `index` is that of `iou`."""
        table = table[(table[:, SCORE] > conf) & (table[:, FIRST_STATE + index] != SUPPRESSED)]
        if (table[:, FIRST_STATE + index] == UNDECIDED).any():  # Suppressed boxes affect no others.
            table = table[self.run_host_nms(table, iou)]
        return np.array(table[:, :FIRST_STATE])

    def run_host_nms(self, table: Floats, iou: float) -> list[int]:
        """Return the indices of the rows of `table` that NMS keeps at the threshold `iou`."""
        return list(batched_nms(table[:, :4], table[:, SCORE], table[:, CLASS].astype(np.int64), iou, self.nms_power))

    def verify_nms(self, table: Floats, iou: float) -> None:
        """Raise unless the first state column of `table` agrees with the host's NMS at the threshold `iou`."""
        table = table[:MIN_CAPACITY]
        table = table[table[:, SCORE] > 0]
        wrong_states = np.full(len(table), KEPT)
        wrong_states[self.run_host_nms(table, iou)] = SUPPRESSED
        if (table[:, FIRST_STATE] == wrong_states).sum() > SELF_TEST_TOLERANCE * MIN_CAPACITY:
            raise RuntimeError("NMS on the device differs from the reference")


def verify_scores(actual: Floats, expected: Floats) -> None:
    """Raise unless the scores `actual` of a replay agree with the eager ones, `expected`."""
    if not np.linalg.norm(actual - expected) <= SELF_TEST_TOLERANCE * np.linalg.norm(expected):
        raise RuntimeError("the replayed scores differ from the eager ones")
