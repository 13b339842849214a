"""`detector map`."""

from argparse import Namespace
from collections.abc import Sequence
from statistics import fmean

from ...data.dataset import Sample
from ...engine.evaluation.evaluator import match_samples, predict_samples, read_evaluation_data
from ...engine.evaluation.metrics import ClassMatches, compute_mean_ap, match_detections, sum_counts
from ...engine.inference.detector import Detector
from ...models.io.class_matching import reindex_classes
from ...utils.logging import log_message, print_result
from .common import open_detector


def run_subcommand(args: Namespace) -> int:
    """Print the mAP of `args.weights` on the validation split of `args.data`."""
    detector = open_detector(args, keep_model_names=True)
    dataset, data_indices = read_evaluation_data(detector, args.data, "val")
    samples = dataset.splits["val"]
    detections = [reindex_classes(rows, 5, data_indices) for rows in predict_samples(detector, samples)]
    class_matches = match_detections(zip(detections, samples, strict=True), len(dataset.names), args.iou_thresh)
    print_report(class_matches, dataset.names, args)
    return 0


def print_map(detector: Detector, samples: Sequence[Sample], args: Namespace) -> float:
    """Print Darknet's report for `detector` on `samples`, which have its classes, and return the mAP."""
    return print_report(match_samples(detector, samples, args.iou_thresh), detector.names, args)


def print_report(class_matches: Sequence[ClassMatches], names: Sequence[str], args: Namespace) -> float:
    """Print Darknet's lines for the classes `names`, and return its mAP, where a class without targets counts as 0."""
    print_result("\n calculation mAP (mean average precision)...")
    aps = [matches.compute_ap(args.points) for matches in class_matches]
    detection_count = sum(len(matches.scores) for matches in class_matches)
    target_count = sum(matches.target_count for matches in class_matches)
    lines = [f" detections_count = {detection_count}, unique_truth_count = {target_count}  "]
    for index, (name, matches, ap) in enumerate(zip(names, class_matches, aps, strict=True)):
        counts = matches.count_matches(args.thresh)
        lines.append(
            f"class_id = {index}, name = {name}, ap = {100 * ap:.2f}%   \t (TP = {counts.tp}, FP = {counts.fp}) "
        )
    total = sum_counts(class_matches, args.thresh)
    prefix = f" for conf_thresh = {args.thresh:.2f},"
    mean = fmean(aps)
    method = f"{args.points} Recall-points" if args.points else "Area-Under-Curve for each unique Recall"
    lines += [
        f"\n{prefix} precision = {total.precision:.2f}, recall = {total.recall:.2f}, F1-score = {total.f1:.2f} ",
        f"{prefix} TP = {total.tp}, FP = {total.fp}, FN = {total.fn}, average IoU = {100 * total.iou:.2f} % ",
        f"\n IoU threshold = {100 * args.iou_thresh:.0f} %, used {method} ",
        f" mean average precision (mAP@{args.iou_thresh:.2f}) = {mean:f}, or {100 * mean:.2f} % ",
    ]
    print_result("\n".join(lines))
    if empty_count := sum(not matches.target_count for matches in class_matches):
        percent = 100 * compute_mean_ap(class_matches, args.points)
        log_message(f"{empty_count} classes have no boxes, and count as 0. Without them the mAP is {percent:.2f} %.")
    return mean
