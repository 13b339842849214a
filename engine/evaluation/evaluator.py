"""Scoring a detector on labeled images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...data.dataset import DatasetSplits, Sample
from ...data.reader import read_dataset
from ...models.io.class_matching import is_placeholder, match_classes, normalize_name, reindex_classes
from ...utils.boxes import Floats
from ...utils.drawing import make_grid
from ...utils.errors import InputError
from ...utils.files import StrPath, increment_path
from ...utils.images import Image, read_image, write_image
from ...utils.logging import log_message, show_progress
from ...utils.threads import map_in_threads
from ..distributed import DistributedContext
from ..inference.detector import Detector
from .coco import compute_coco_ap, get_max_detections
from .error_analysis import find_image_errors, rank_suspects, write_errors_csv
from .leakage import exclude_training_images
from .metrics import (
    ClassMatches,
    Counts,
    compute_mean_ap,
    find_best_conf,
    match_detections,
    match_for_confusion_matrix,
    sum_counts,
)
from .plots import plot_confusion, plot_precision
from .report import write_report

# (conf, iou) of `darknet detector map`, and of `detector valid`, whose output COCO's AP is computed from.
MAP_THRESHOLDS = (0.005, 0.45)
COCO_THRESHOLDS = (0.001, 0.6)
COUNTS_CONF = 0.25
PLOT_FILE_NAMES = ("precision-recall.png", "confusion.png", "predictions.jpg")
OUTPUT_FILE_NAMES = (*PLOT_FILE_NAMES, "errors.csv", "report.html")
GRID_IMAGE_COUNT = 16
MAX_THUMBNAIL_SIDE = 1024


@dataclass(frozen=True)
class ClassScore:
    name: str
    boxes: int
    ap50: float | None  # Both APs are None if the class has no boxes.
    coco_ap: float | None
    counts: Counts  # of the detections that score above `Scores.conf`


@dataclass(frozen=True)
class Scores:
    """Means are from 0 to 1, over the classes that have boxes."""

    map50: float
    coco_ap: float
    coco_ap50: float
    coco_ap75: float
    counts: Counts
    images: int
    classes: tuple[ClassScore, ...]
    coco_max_detections: int  # per image and class: 100, unless the data has more boxes
    conf: float  # the score threshold of `counts`
    iou: float  # the IoU threshold of NMS, except for the COCO APs
    best_conf: float | None  # the score threshold with the best F1. None if there is no true positive.
    best_counts: Counts | None


class ImagePredictions(NamedTuple):
    size: tuple[int, int]  # the image's width and height
    detections: list[Floats]  # one array per pair of thresholds


def evaluate(
    detector: Detector,
    data: StrPath,
    split: str = "val",
    *,
    conf: float | str = COUNTS_CONF,
    iou: float = MAP_THRESHOLDS[1],
    out: StrPath | None = None,
) -> Scores:
    """Return Darknet's mAP50 and COCO's AP of `detector` on one `split` of `data`: `train`, `val` or `test`.

    Classes are matched by name, and the model's training images are excluded from `val` and `test`.
    The counts are at the score threshold `conf`, which may be "best", and `iou` is the IoU threshold of NMS.
    If `out` is given, also write plots, `errors.csv` and `report.html` in that directory.
    """
    conf = detector.resolve_conf(conf)
    map_thresholds = min(conf, MAP_THRESHOLDS[0]), iou
    dataset, data_indices = read_evaluation_data(detector, data, split)
    samples = dataset.splits[split]
    names = dataset.names
    predictions = predict_files(detector, [sample.image for sample in samples], map_thresholds, COCO_THRESHOLDS)
    detections, coco_detections = zip(
        *([reindex_classes(rows, 5, data_indices) for rows in result.detections] for result in predictions), strict=True
    )
    class_matches = match_detections(zip(detections, samples, strict=True), len(names))
    coco_aps = compute_coco_ap(coco_detections, samples, len(names))
    best_conf = find_best_conf(class_matches)
    class_scores = []
    for name, matches, class_ap in zip(names, class_matches, coco_aps.mean(0).tolist(), strict=True):
        ap50, coco_ap = (matches.compute_ap(), class_ap) if matches.target_count else (None, None)
        class_scores.append(ClassScore(name, matches.target_count, ap50, coco_ap, matches.count_matches(conf)))
    scores = Scores(
        map50=compute_mean_ap(class_matches),
        coco_ap=float(np.nanmean(coco_aps)),
        coco_ap50=float(np.nanmean(coco_aps[0])),
        coco_ap75=float(np.nanmean(coco_aps[5])),
        counts=sum_counts(class_matches, conf),
        images=len(samples),
        classes=tuple(class_scores),
        coco_max_detections=get_max_detections(samples),
        conf=conf,
        iou=iou,
        best_conf=best_conf,
        best_counts=sum_counts(class_matches, best_conf) if best_conf else None,
    )
    if out is not None:
        *plot_paths, csv_path, report_path = (increment_path(Path(out, name)) for name in OUTPUT_FILE_NAMES)
        save_evaluation_plots(plot_paths, detections, samples, names, conf)
        errors = [find_image_errors(rows, sample, conf) for rows, sample in zip(detections, samples, strict=True)]
        errors.sort(key=lambda image: -image.error_count)
        write_errors_csv(csv_path, errors, names)
        suspects = rank_suspects(errors)
        write_report(report_path, f"{data}, {split} split", scores, plot_paths[:2], errors, suspects)
        log_message(f"Wrote {report_path} and {csv_path}.")
    return scores


def read_evaluation_data(detector: Detector, data: StrPath, split: str) -> tuple[DatasetSplits, NDArray[np.intp]]:
    """Read the `split` of `data`. Also return, for each class of `detector`, its index in the data or -1."""
    dataset = read_dataset(data, split, decode=False)
    data_indices = map_model_classes(detector.names, dataset, data)
    if split != "train":
        dataset = exclude_training_images(dataset, split, detector.training_image_hashes, data)
    return dataset, data_indices


def map_model_classes(model_names: Sequence[str], dataset: DatasetSplits, data: StrPath) -> NDArray[np.intp]:
    """Return the index in `dataset` of each of `model_names`, or -1. Every class with boxes must have a match."""
    names = dataset.names
    class_map = match_classes(model_names, names)
    labeled = {int(index) for samples in dataset.splits.values() for sample in samples for index in sample.labels[:, 0]}
    data_indices = np.full(len(model_names), -1)
    data_indices[list(class_map.values())] = list(class_map)
    if unmatched := [names[index] for index in sorted(labeled - class_map.keys())]:
        unused = [name for name, index in zip(model_names, data_indices, strict=True) if index < 0]
        raise InputError(
            f"{data}: no class of the model matches {format_names(unmatched)}. The model's unmatched classes are: "
            f"{format_names(unused) or 'none'}. Rename the classes in the data, or the model's with `cmbn val --names`."
        )
    if is_placeholder(model_names) != is_placeholder(names):
        owner = "model" if is_placeholder(model_names) else "data set"
        log_message(f"{data}: the {owner} has no class names, so classes are matched by index.")
    else:
        for data_index, model_index in class_map.items():
            if normalize_name(name := names[data_index]) != normalize_name(model_names[model_index]):
                log_message(
                    f"{data}: matched {name!r} to the model's one remaining class, {model_names[model_index]!r}."
                )
    return data_indices


def format_names(names: Sequence[str], limit: int = 8) -> str:
    return ", ".join(map(repr, names[:limit])) + f" and {len(names) - limit} more" * (len(names) > limit)


def save_evaluation_plots(
    paths: Sequence[Path],
    detections: Sequence[Floats],
    samples: Sequence[Sample],
    names: Sequence[str],
    conf: float = COUNTS_CONF,
) -> None:
    """Plot `detections` on `samples`, at the threshold `conf`, to `paths`, which correspond to `PLOT_FILE_NAMES`."""
    images = list(zip(detections, samples, strict=True))
    plot_precision(paths[0], match_detections(images, len(names)), names)
    confident = [(rows[rows[:, 4] > conf], sample) for rows, sample in images]
    pairs = [pair for rows, sample in confident for pair in match_for_confusion_matrix(rows, sample)]
    plot_confusion(paths[1], np.array(pairs), names, conf)
    shown = confident[:: max(len(confident) // GRID_IMAGE_COUNT, 1)][:GRID_IMAGE_COUNT]
    tiles = [(read_thumbnail(sample.image), rows) for rows, sample in shown]
    write_image(paths[2], make_grid(tiles, names, scores=True))


def read_thumbnail(path: Path) -> Image:
    """Read the image at `path`, subsampled so that a grid of large photos fits in memory."""
    image = read_image(path)
    step = math.ceil(max(image.shape) / MAX_THUMBNAIL_SIDE)
    return image[::step, ::step].copy()


def predict_samples(
    detector: Detector, samples: Sequence[Sample], group: DistributedContext | None = None
) -> list[Floats]:
    """Run `detector` on `samples` at `MAP_THRESHOLDS`. The processes of `group` each take one shard."""
    group = group or DistributedContext()
    local_paths = [sample.image for sample in samples[group.rank :: group.world_size]]
    shards = group.all_gather([result.detections[0] for result in predict_files(detector, local_paths, MAP_THRESHOLDS)])
    return [shards[index % group.world_size][index // group.world_size] for index in range(len(samples))]


def match_samples(
    detector: Detector, samples: Sequence[Sample], iou_threshold: float = 0.5, group: DistributedContext | None = None
) -> list[ClassMatches]:
    """Run `detector` on `samples`, and match its detections to their targets above `iou_threshold`."""
    detections = predict_samples(detector, samples, group)
    return match_detections(zip(detections, samples, strict=True), len(detector.names), iou_threshold)


def predict_files(
    detector: Detector, paths: Sequence[Path], *thresholds: tuple[float, float]
) -> Iterator[ImagePredictions]:
    """Run `detector` once on each image in `paths`, and apply NMS for each (conf, iou) pair in `thresholds`."""
    images = map_in_threads(read_image, paths, lambda image: image.nbytes)
    results = detector.predict_items((((image.shape[1], image.shape[0]), image) for image in images), thresholds)
    return starmap(ImagePredictions, show_progress(results, "Validating", total=len(paths), unit="image"))
