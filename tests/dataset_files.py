"""Writers of small dataset files. Every image is 80x40, with one `tile` from (40, 8) to (72, 32), unless stated."""

import json
import os
import zlib
from pathlib import Path

import cv2
import numpy as np

from cmbn.data.reader import DatasetReader

ROW = "0 0.7 0.5 0.4 0.6\n"
LABEL = [0, 0.7, 0.5, 0.4, 0.6]


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def write_image(path, size=(80, 40)):
    """Write noise that is seeded by `path`, so that no two images are identical."""
    pixels = np.random.default_rng(zlib.crc32(os.fsencode(path))).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    write_file(path, cv2.imencode(Path(path).suffix.lower(), pixels)[1].tobytes())


def write_yolo_images(*paths):
    for path in paths:
        write_image(path)
        write_file(Path(path).with_suffix(".txt"), ROW)


def format_voc(corners=(41, 9, 72, 32), size=(80, 40)):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
    size = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>{size}<object><name>tile</name><bndbox>{box}</bndbox></object></annotation>"


def format_coco(boxes, size=(80, 40)):
    """`boxes` maps each file_name to its bbox, or is a list of names that get the default box."""
    boxes = boxes if isinstance(boxes, dict) else dict.fromkeys(boxes, (40, 8, 32, 24))
    images = [{"id": name, "file_name": name, "width": size[0], "height": size[1]} for name in boxes]
    annotations = [{"image_id": name, "category_id": 1, "bbox": bbox} for name, bbox in boxes.items()]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "tile"}]})


def read_labels(data, *splits):
    """Return the rounded labels by split and relative image path, and the warnings with relative paths."""
    reader = DatasetReader(data, splits)
    root = Path(data if Path(data).is_dir() else Path(data).parent).absolute()
    labels = {
        split: {
            os.path.relpath(sample.image, root): sample.labels.astype(float).round(4).tolist() for sample in samples
        }
        for split, samples in reader.read_splits(decode=True).splits.items()
    }
    return labels, [warning.replace(f"{root}/", "") for warning in reader.diagnostics.warnings]


def make_expected_labels(**splits):
    """Return the first result of `read_labels` for images that each have the default box."""
    return {split: {name: [LABEL] for name in names} for split, names in splits.items()}
