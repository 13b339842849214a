"""Benchmark of reading and checking generated datasets of COCO's size, and of a tenth of it."""

import json
from pathlib import Path

import cv2
import numpy as np

from .harness import BenchmarkContext, Cases
from .runner import bind_subcommand


def generate_dataset(directory: Path, image_count: int) -> None:
    """Write `image_count` images to `directory`, with labels in the Darknet, YOLO, VOC and COCO formats."""
    rng = np.random.default_rng(0)
    jpeg = cv2.imencode(".jpg", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
    for part in ("yolo/images", "yolo/labels", "voc/Annotations", "coco"):
        (directory / part).mkdir(parents=True)
    for link in ("voc/JPEGImages", "coco/images"):
        (directory / link).symlink_to(directory / "yolo/images")
    images, annotations = [], []
    for index in range(image_count):
        boxes = rng.integers((0, 0, 0, 9, 9), (80, 300, 200, 300, 200), (7 + index % 2, 5)).tolist()
        lines = (
            f"{class_id} {(x + w / 2) / 640:f} {(y + h / 2) / 480:f} {w / 640:f} {h / 480:f}\n"
            for class_id, x, y, w, h in boxes
        )
        objects = "".join(
            f"<object><name>{class_id}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for class_id, x, y, w, h in boxes
        )
        size = "<size><width>640</width><height>480</height></size>"
        (directory / f"yolo/images/{index}.jpg").write_bytes(jpeg)
        (directory / f"yolo/labels/{index}.txt").write_text("".join(lines))
        (directory / f"voc/Annotations/{index}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
        images.append({"id": index, "file_name": f"{index}.jpg", "width": 640, "height": 480})
        annotations += [
            {"image_id": index, "category_id": class_id, "bbox": box, "iscrowd": 0} for class_id, *box in boxes
        ]
    categories = [{"id": class_id, "name": str(class_id)} for class_id in range(80)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "coco/train.json").write_text(json.dumps(content))
    (directory / "yolo/data.yaml").write_text("train: images\nnc: 80")
    (directory / "train.txt").write_text("".join(f"yolo/images/{index}.jpg\n" for index in range(image_count)))
    (directory / "darknet.data").write_text("train=train.txt\nclasses=80")


def build_check_cases(context: BenchmarkContext) -> Cases:
    """`cmbn check`. Each image has 7 or 8 boxes in 80 classes. Decoding depends on image size, so it is skipped."""
    cases = {}
    for image_count in (12_000, 120_000):
        generate_dataset(directory := Path(str(image_count)).absolute(), image_count)
        cases[f"{image_count:,} images"] = {
            name: bind_subcommand("check", "--skip-decoding", "--data", directory / name, "--out", "{}")
            for name in ("darknet.data", "yolo", "voc", "coco")
        }
    return cases
