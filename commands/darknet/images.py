"""`detector test`."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from ...data.formats.yolo_labels import find_labels, get_new_label_path
from ...data.reader import read_dataset_index
from ...engine.inference.writers import format_label_lines, open_darknet_json
from ...models.io.class_matching import reindex_classes
from ...utils.boxes import Floats, group_by_box
from ...utils.drawing import draw_detections
from ...utils.errors import InputError
from ...utils.files import write_text
from ...utils.images import Image, read_image, write_image
from ...utils.logging import log_message
from ..result_files import check_replaceable, is_darknet_result
from .common import open_detector
from .window import Window

PREDICTIONS_PATH = Path("predictions.jpg")
NMS_IOU = 0.45


def run_subcommand(args: Namespace) -> int:
    """Detect in `args.source`, or in each image named on standard input. Return 1 if any is unreadable."""
    check_replaceable(args.out, is_darknet_result)
    detector = open_detector(args)
    window = Window("predictions", not args.dont_show)
    # Label files index the data's names, whose order may differ from the model's.
    data_names = read_dataset_index(args.data).names
    data_indices = np.array(
        [index if data_names[index] == name else data_names.index(name) for index, name in enumerate(detector.names)]
    )
    error_count = 0
    with open_darknet_json(args.out, detector.names) if args.out else nullcontext() as add_json:
        for name in [args.source] if args.source else read_stdin_paths():
            try:
                image = read_image(Path(name))
            except InputError as error:
                if args.source:
                    raise
                log_message(f"error: {error}")
                error_count += 1
                continue
            start = time.perf_counter()
            detections = filter_hidden_classes(detector.predict_batch([image], args.thresh, NMS_IOU)[0], detector.names)
            print(f"{name}: Predicted in {1000 * (time.perf_counter() - start):f} milli-seconds.")
            lines = format_detection_lines(detections, image, detector.names, args.ext_output)
            print("".join(lines), end="", flush=True)
            if add_json:
                add_json(name, detections)
            if args.save_labels:
                save_labels(Path(name), reindex_classes(detections, 5, data_indices))
            annotated = draw_detections(image, detections, detector.names)
            if not (PREDICTIONS_PATH.exists() and PREDICTIONS_PATH.samefile(name)):
                write_image(PREDICTIONS_PATH, annotated)
            window.show_image(annotated, wait=True)
    return int(error_count > 0)


def read_stdin_paths() -> Iterator[str]:
    """Prompt for each path as Darknet does, and yield the non-empty input lines without a BOM or quotes."""
    paths = filter(None, (line.lstrip("\ufeff").strip().strip('"') for line in sys.stdin))
    while True:
        print("Enter Image Path: ", end="", flush=True)  # Converters split piped output on this prompt.
        if not (path := next(paths, None)):
            return
        yield path


def filter_hidden_classes(detections: Floats, names: Sequence[str]) -> Floats:
    """Return the `detections` whose entry in `names` does not start with Darknet's `dont_show`."""
    return detections[[not names[int(class_id)].startswith("dont_show") for class_id in detections[:, 5]]]


def format_detection_lines(detections: Floats, image: Image, names: Sequence[str], with_boxes: bool) -> Iterator[str]:
    """Yield Darknet's lines for `detections`, by left edge. A box's best class precedes its others."""
    for corners, (best, *others) in sorted(group_by_box(detections).items()):
        left, top, right, bottom = np.multiply(corners, image.shape[1::-1] * 2)
        box = f"\t(left_x: {left:4.0f}   top_y: {top:4.0f}   width: {right - left:4.0f}   height: {bottom - top:4.0f})"
        for class_id, score in (best, *sorted(others)):
            yield f"{names[class_id]}: {100 * score:.0f}%{box if with_boxes else ''}\n"


def save_labels(image: Path, detections: Floats) -> None:
    """Write `detections` as the label file of `image`, unless it has one."""
    if existing := find_labels(image):
        log_message(f"{existing}: exists, and labels are never replaced.")
    else:
        write_text(get_new_label_path(image), format_label_lines(detections))
