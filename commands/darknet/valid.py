"""`detector valid`: detections in the files that the COCO and VOC servers take. It needs no labels."""

import re
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...data.formats.darknet import read_options
from ...data.reader import list_split_images
from ...engine.evaluation.evaluator import COCO_THRESHOLDS, ImagePredictions, predict_files
from ...engine.inference.sources import strip_common_directory
from ...engine.inference.writers import assign_image_ids, open_coco_json, to_pixel_boxes
from ...utils.errors import InputError
from ...utils.files import write_text
from ...utils.logging import log_message
from ..result_files import check_replaceable, is_coco_result
from .common import open_detector


def run_subcommand(args: Namespace) -> int:
    """Write the detections of `args.weights` on the validation split of `args.data`."""
    options = read_options(args.data)
    if options.eval not in ("coco", "voc"):
        raise InputError(f"{args.data}: eval={options.eval} is not supported. Use coco or voc.")
    coco_file = options.results / f"{args.out or 'coco_results'}.json"
    if options.eval == "coco":
        check_replaceable(coco_file, is_coco_result)
    images = list_split_images(args.data, "val")
    detector = open_detector(args)
    predictions = predict_files(detector, images, COCO_THRESHOLDS)
    if options.eval == "coco":
        with open_coco_json(coco_file, len(detector.names)) as add_json:
            for name, result in zip(assign_image_ids(strip_common_directory(images)), predictions, strict=True):
                add_json(name, result.detections[0], result.size)
    else:
        results = zip(get_voc_image_ids(images), predictions, strict=True)
        write_voc_results(options.results, args.out or "comp4_det_test_", results, detector.names)
    log_message(f"Saved the detections of {len(images):,} images in {options.results}.")
    return 0


def get_voc_image_ids(images: Sequence[Path]) -> list[str]:
    """Return the stems of `images` if they are unique, and otherwise the paths below their common directory."""
    stems = [image.stem for image in images]
    return (
        stems if len(set(stems)) == len(set(images)) else [path.as_posix() for path in strip_common_directory(images)]
    )


def write_voc_results(
    directory: Path, prefix: str, predictions: Iterable[tuple[str, ImagePredictions]], names: Sequence[str]
) -> None:
    """Write `predictions` to `<prefix><name>.txt` in `directory` for each of `names`, with pixels counted from 1."""
    files = [directory / (prefix + re.sub(r'[\\/:*?"<>|]', "_", name) + ".txt") for name in names]
    lines: dict[Path, list[str]] = {file: [] for file in files}
    if len(lines) < len(files):
        raise InputError("Two classes have the same name, so their results would share a file. Rename one.")
    for image_id, result in predictions:
        for left, top, right, bottom, score, class_id in to_pixel_boxes(result.detections[0], result.size):
            corners = f"{left + 1:f} {top + 1:f} {right:f} {bottom:f}"  # 1-based and inclusive
            lines[files[int(class_id)]].append(f"{image_id} {score:f} {corners}\n")
    for file, class_lines in lines.items():
        write_text(file, "".join(class_lines))
