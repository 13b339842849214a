"""The loss of several heads together: values, operator count and memory."""

import math
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cmbn.cfg import load_config
from cmbn.models.heads import YoloHead
from cmbn.models.loss import compute_head_loss, compute_loss
from cmbn.models.loss.layout import get_layout
from cmbn.utils.boxes import compute_iou, to_xyxy

STRIDES = {"yolov4": (8, 16, 32), "yolov4-tiny": (32, 16)}


class OperatorRecorder(TorchDispatchMode):
    """Records the operators other than views, the devices of their tensors, and the peak size of their results."""

    def __init__(self):
        super().__init__()
        self.operators = []
        self.device_types = set()
        self.storages = weakref.WeakSet()
        self.peak_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        self.device_types |= {tensor.device.type for tensor in tensors}
        if not operator.is_view:
            self.operators.append(operator)
            self.storages.add(result.untyped_storage())
            self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self.storages))
        return result


def make_case(name, size, image_count, target_count, **keys):
    """Return the heads of the built-in cfg `name` with `keys` replaced, and random logits and targets."""
    torch.manual_seed(0)
    heads = [YoloHead(replace(head, **keys)) for head in load_config(f"{name}-cmbn.cfg").heads.values()]
    class_count = heads[0].settings.classes
    outputs = [torch.randn(image_count, size // stride, size // stride, 3, 5 + class_count) for stride in STRIDES[name]]
    targets = torch.rand(image_count, target_count, 5) * torch.tensor([class_count, 1, 1, 0.7, 0.7])
    targets[..., 0].floor_()
    return heads, outputs, targets


def record_loss(name, size, image_count, target_count):
    """Record the second call of the loss on the meta device, which raises on any read by the host."""
    with torch.device("meta"):
        case = make_case(name, size, image_count, target_count)
    compute_loss(*case, size, size)
    with OperatorRecorder() as recorder:
        compute_loss(*case, size, size)
    return recorder


@pytest.mark.parametrize("name", STRIDES)
@pytest.mark.parametrize(("size", "budget"), [(416, 185), (608, 200)])
def test_compute_loss_stays_within_operator_budget(name, size, budget):
    assert len(record_loss(name, size, 2, 256).operators) <= budget


def test_compute_loss_uses_no_host_tensors():
    assert record_loss("yolov4", 416, 2, 64).device_types == {"meta"}


@pytest.mark.parametrize("image_count", [1, 2])
def test_compute_loss_adds_at_most_300_megabytes_for_3000_boxes(image_count):
    sparse, dense = (record_loss("yolov4", 608, image_count, count).peak_bytes for count in (1, 4096))
    assert 0 < dense - sparse <= 300e6


@pytest.mark.parametrize(
    "last_head_keys", [{}, {"obj_normalizer": 0.4}, {"iou_loss": "giou"}, {"ignore_thresh": 0.1}, {"mask": (1, 2, 8)}]
)
def test_compute_loss_equals_sum_over_single_heads(last_head_keys):
    heads, outputs, targets = make_case("yolov4", 256, 2, 40, classes=3)
    heads[-1] = YoloHead(replace(heads[-1].settings, **last_head_keys))
    deltas, totals = compute_loss(heads, outputs, targets, 256, 256)
    expected = [compute_head_loss(*pair, targets, 256, 256) for pair in zip(heads, outputs, strict=True)]
    assert all(output.positive_count > 0 for output in expected)
    assert_close(deltas, [output.delta for output in expected])
    assert_close(totals, sum(torch.stack(output[1:]) for output in expected))


def test_compute_loss_is_deterministic():
    case = make_case("yolov4", 64, 2, 512)
    assert_close(compute_loss(*case, 64, 64), compute_loss(*case, 64, 64), rtol=0, atol=0)


def test_layout_built_in_inference_mode_is_reused_outside_it():
    heads, outputs, _ = make_case("yolov4-tiny", 64, 1, 1)
    with torch.inference_mode():
        layout = get_layout(heads, outputs, 64, 64)
    assert get_layout(heads, outputs, 64, 64) is layout
    assert not any(tensor.is_inference() for tensor in layout)


@pytest.mark.parametrize("new_coords", [False, True])
def test_layout_decodes_same_boxes_as_heads(new_coords):
    heads, outputs, _ = make_case("yolov4", 96, 2, 1, classes=1, new_coords=new_coords)
    outputs = [logits[:, : logits.shape[1] * 2 // 3] for logits in outputs]
    box_logits = torch.cat([logits.flatten(1, 3) for logits in outputs], 1).movedim(-1, 0)[:4]
    boxes = get_layout(heads, outputs, 64, 96).decode_boxes(heads[0], box_logits)
    expected = [head.decode_boxes(logits, 64, 96).flatten(1, 3) for head, logits in zip(heads, outputs, strict=True)]
    assert_close(torch.cat((boxes.center, boxes.size)).movedim(0, -1), torch.cat(expected, 1))


def compute_reference_delta(head, logits, targets, size):
    """Return Darknet's delta for one image and `iou_loss=mse`, with a loop over the `targets`, in NumPy."""
    settings = head.settings
    boxes = head.decode_boxes(logits[None], size, size)[0].numpy()
    p = logits.sigmoid().numpy()
    grid_size = len(p)
    delta = np.zeros_like(p)
    ignored = p[..., 5:].max(-1) > 0.25
    best_iou = compute_iou(to_xyxy(boxes[ignored])[:, None], to_xyxy(targets[:, 1:])).max(1)
    ignored[ignored.nonzero()] = best_iou > settings.ignore_thresh
    assert ignored.any()
    delta[..., 4] = -p[..., 4] * ~ignored
    class_ids = {}
    for class_id, x, y, w, h in targets.tolist():
        intersections = [min(w * size, width) * min(h * size, height) for width, height in settings.sizes]
        shape_ious = [
            intersection / (w * h * size**2 + width * height - intersection)
            for intersection, (width, height) in zip(intersections, settings.sizes, strict=True)
        ]
        for position, anchor in enumerate(settings.mask):
            if shape_ious[anchor] == max(shape_ious) or shape_ious[anchor] > settings.iou_thresh:
                index = int(y * grid_size), int(x * grid_size), position
                box = boxes[index].tolist()
                errors = (x - box[0]) * grid_size, (y - box[1]) * grid_size, math.log(w / box[2]), math.log(h / box[3])
                delta[index][:4] += settings.iou_normalizer * (2 - w * h) * np.array(errors)
                class_ids.setdefault(index, set()).add(int(class_id))
    for index, ids in class_ids.items():
        delta[index][:4] /= len(ids)
        delta[index][4:] = -p[index][4:]
        delta[index][[4, *(5 + class_id for class_id in ids)]] += 1
    return torch.from_numpy(delta)


def test_compute_loss_matches_reference_for_3000_boxes():
    heads, outputs, targets = make_case("yolov4", 608, 1, 3000, classes=3, iou_loss="mse")
    targets[..., 3:] = targets[..., 3:].square() + 0.01
    for logits in outputs:
        logits[..., 5:] -= 3  # Few predictions are confident, which keeps the reference's IoU matrix small.
    deltas, _ = compute_loss(heads, outputs, F.pad(targets, (0, 0, 0, 1096)), 608, 608)
    for head, logits, delta in zip(heads, outputs, deltas, strict=True):
        assert_close(delta[0], compute_reference_delta(head, logits[0], targets[0].numpy(), 608), rtol=0, atol=1e-4)
