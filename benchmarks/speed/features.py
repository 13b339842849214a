"""Benchmarks of augmentation, the loss, training options and the COCO metric."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cmbn.cfg import parse_config
from cmbn.cfg.heads import GaussianYolo, Region, Yolo
from cmbn.cfg.overrides import override_net
from cmbn.data.augment import Augmentation
from cmbn.data.dataset import Sample
from cmbn.data.reader import read_dataset
from cmbn.engine.evaluation.coco import compute_coco_ap
from cmbn.models.heads import GaussianHead, Head, RegionHead, YoloHead
from cmbn.models.loss import compute_loss
from cmbn.utils.boxes import to_xyxy

from .harness import BenchmarkContext, Cases
from .inputs import TINY, make_config
from .runner import Job
from .training import make_cmbn_step, make_synthetic_job

SCORED_IMAGE_COUNT = 5000


def make_augmentation_job(data: Path, size: int, **options: object) -> Job:
    """Return a job that augments 40 images of `data` to `size` pixels, with `options` as for `Augmentation`."""
    samples = read_dataset(data, "val", decode=False).splits["val"][:40]
    rng = np.random.default_rng(0)
    canvas = np.empty((size, size, 3), np.uint8)
    augmentation = Augmentation(jitter=0.3, hue=0.1, saturation=1.5, **options)
    return lambda: [augmentation.augment_sample(canvas, sample, samples, rng) for sample in samples]


def build_augmentation_cases(context: BenchmarkContext) -> Cases:
    """40 aquarium images."""
    kinds = {"jitter and HSV": {}} | {name: {"mixing": name} for name in ("mosaic", "mixup")}
    kinds |= {key: {key: 9} for key in ("letter_box", "blur", "gaussian_noise")}
    make_job = partial(make_augmentation_job, context.shared / "datasets/aquarium")
    return {
        f"to {size} pixels": {name: partial(make_job, size, **options) for name, options in kinds.items()}
        for size in (160, 608)
    }


def make_loss_job(head: Head, grid_size: int) -> Job:
    """Return a job that computes the loss of `head` for two images with `grid_size` by `grid_size` cells."""
    targets = torch.rand(2, 32, 5) * torch.tensor([0, 1, 1, 0.2, 0.2])
    x = torch.rand(2, grid_size, grid_size, head.settings.get_filter_count(head.settings.classes)).movedim(3, 1)
    return lambda: compute_loss([head], [head(x)], targets, 8 * grid_size, 8 * grid_size)


def build_loss_cases(context: BenchmarkContext) -> Cases:
    """The loss of one head, for two images."""
    cases = {}
    for grid_size, class_count in ((13, 3), (76, 80)):
        common = {"classes": class_count, "num": 3, "anchors": (10, 14, 23, 27, 37, 58)}
        make_yolo = partial(Yolo, **common, iou_loss="ciou", iou_thresh=0.2)
        heads = {
            "yolo": YoloHead(make_yolo()),
            "new_coords, smoothed": YoloHead(make_yolo(new_coords=True, objectness_smooth=True)),
            "focal, counters": YoloHead(make_yolo(focal_loss=True, counters_per_class=tuple(range(class_count)))),
            "Gaussian_yolo": GaussianHead(GaussianYolo(**common, iou_loss="giou")),
            "region": RegionHead(Region(**common, softmax=True)),
        }
        cases[f"{class_count} classes on {grid_size}x{grid_size} cells"] = {
            name: partial(make_loss_job, head, grid_size) for name, head in heads.items()
        }
    return cases


def build_training_option_cases(context: BenchmarkContext) -> Cases:
    """One training step of yolov4-tiny on 16 images."""
    base_config = make_config(TINY, 96, 2)
    text = base_config.text()
    # The inserted layer shifts the absolute index in a later [route].
    dropblock_text = text.replace("[maxpool]", "[dropout]\ndropblock=1\n[maxpool]", 1).replace("=23", "=24")
    configs = {
        "plain": base_config,
        "ema_alpha": override_net(base_config, ema_alpha=0.99),
        "adversarial_lr": override_net(base_config, adversarial_lr=0.05),
        "stopbackward": parse_config(text.replace("[maxpool]", "stopbackward=1\n[maxpool]", 1), "stopbackward"),
        "dropblock": parse_config(dropblock_text, "dropblock"),
    }
    return {
        "at 96": {
            name: partial(make_synthetic_job, make_cmbn_step, config, context.device)
            for name, config in configs.items()
        }
    }


def generate_scoring_inputs() -> tuple[np.ndarray, np.ndarray]:
    """Return random labels (images, 8, 5), and detections (images, 96, 6) near them."""
    rng = np.random.default_rng(0)
    count = SCORED_IMAGE_COUNT
    labels = np.dstack((rng.integers(80, size=(count, 8)), rng.uniform(0.1, 0.6, (count, 8, 4)))).astype(np.float32)
    repeated = labels.repeat(12, 1)
    boxes = to_xyxy(repeated[..., 1:] * rng.uniform(0.8, 1.2, (count, 96, 4))).clip(0, 1)
    return labels, np.dstack((boxes, -np.sort(-rng.random((count, 96))), repeated[..., 0])).astype(np.float32)


def make_coco_ap_job() -> Job:
    """Return a job that scores the generated detections with cmbn."""
    labels, detections = generate_scoring_inputs()
    return partial(compute_coco_ap, list(detections), [Sample(Path(), rows) for rows in labels], 80)


def format_coco_annotations(detections: np.ndarray) -> list[dict[str, object]]:
    """Convert `detections` (images, boxes, 6) to COCO's annotation records."""
    rows = ((image_id, row) for image_id, image_rows in enumerate(detections.tolist()) for row in image_rows)
    return [
        {"id": index, "image_id": image_id, "category_id": class_id, "score": score, "iscrowd": 0, "area": 1}
        | {"bbox": [left, top, right - left, bottom - top]}
        for index, (image_id, (left, top, right, bottom, score, class_id)) in enumerate(rows, 1)
    ]


def make_pycocotools_job() -> Job:
    """Return a job that scores the generated detections with pycocotools."""
    labels, detections = generate_scoring_inputs()
    results = format_coco_annotations(detections)
    dataset = {
        "images": [{"id": index} for index in range(SCORED_IMAGE_COUNT)],
        "categories": [{"id": index} for index in range(80)],
        "annotations": format_coco_annotations(np.dstack((to_xyxy(labels[..., 1:]), labels[..., [0, 0]]))),
    }

    def evaluate_results() -> None:
        ground_truth = COCO()
        ground_truth.dataset = dataset
        ground_truth.createIndex()
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        # One area range and one detection limit, as in `compute_coco_ap`.
        evaluation.params.areaRng = [[0, 1e10]]
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()

    return evaluate_results


def build_coco_ap_cases(context: BenchmarkContext) -> Cases:
    """COCO AP. Each image has 8 boxes and 96 detections in 80 classes."""
    return {f"{SCORED_IMAGE_COUNT:,} images": {"COCO AP": make_coco_ap_job, "pycocotools": make_pycocotools_job}}
