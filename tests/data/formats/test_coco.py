"""COCO JSON."""

import copy
import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from cmbn import InputError
from cmbn.data.reader import read_dataset

from dataset_files import format_coco, write_file, write_image
from helpers import get_shared_path

CLEAN = {
    "categories": [{"id": 7, "name": "big dog"}, {"id": 2, "name": "cat"}],
    "images": [{"id": 5, "file_name": "a.jpg", "width": 40, "height": 20}],
    "annotations": [
        {"image_id": 5, "category_id": 7, "bbox": [10, 5, 20, 10]},
        {"image_id": 5, "category_id": 2, "bbox": [10, 5, 20, 10], "iscrowd": 1},
    ],
}


def write_coco(file, images, change=None):
    content = copy.deepcopy(CLEAN)
    if change:
        change(content)
    for directory in (Path(file).parent, Path(images)):
        directory.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(json.dumps(content), encoding="utf-8-sig")
    cv2.imwrite(f"{images}/a.jpg", np.zeros((20, 40, 3), np.uint8))


def assert_clean(dataset):
    assert dataset.names == ("cat", "big dog")
    for (sample,) in dataset.splits.values():
        assert (sample.labels.tolist(), sample.ignored.tolist()) == ([[1, *[0.5] * 4]], [[0, *[0.5] * 4]])


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("set/annotations/instances_{}2017.json", "set/{}2017"),
        ("set/annotations/instances_{}2017.json", "set/images/{}2017"),
        ("set/{}/_annotations.coco.json", "set/{}"),
        ("set/{}.json", "set/{}"),
    ],
)
def test_coco_layouts_are_read_by_directory_or_file(file, images):
    for split in ("train", "valid"):
        write_coco(file.format(split), images.format(split))
    for data in ("set", file.format("train")):
        assert_clean(dataset := read_dataset(data, "train", "val"))
        assert dataset.splits["val"][0].image == Path(images.format("valid"), "a.jpg").absolute()


def add_roboflow_supercategory(content):
    for category in content["categories"]:
        category["supercategory"] = "pets"
    content["categories"].append({"id": 0, "name": "pets", "supercategory": "none"})


@pytest.mark.parametrize(
    "change",
    [
        add_roboflow_supercategory,
        lambda content: content["images"][0].update(width=0, height=None),
        lambda content: content["images"][0].update(file_name="C:\\labelled\\a.jpg", id="5"),
        lambda content: content["annotations"][0].update(bbox=["10", 5.0, 20, 10], category_id="7", iscrowd=False),
    ],
)
def test_coco_syntax_variants_give_the_same_sample(change):
    write_coco("set/val.json", "set/images", change)
    assert_clean(read_dataset("set", "val"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.pop("images"), "needs the lists"),
        (lambda content: content["annotations"][1].pop("bbox"), r"annotations\[1\]: the field 'bbox' is missing"),
        (lambda content: content["annotations"][0].update(category_id=1), "category_id is not listed"),
        (lambda content: content["annotations"][0].update(bbox=[0, 0, float("nan"), 1]), "not 'nan'"),
        (lambda content: content["images"][0].update(file_name="b.jpg"), r"b\.jpg is not in"),
    ],
)
def test_coco_error_names_file_and_cause(change, message):
    write_coco("set/val.json", "set/images", change)
    with pytest.raises(InputError, match=rf"val\.json.*{message}"):
        read_dataset("set", "val")


def test_coco_reads_coco50():
    dataset = read_dataset(get_shared_path("datasets/coco50"), "val")
    samples = dataset.splits["val"]
    assert (len(dataset.names), dataset.names[11], len(samples)) == (80, "stop sign", 50)
    assert (sum(len(sample.labels) for sample in samples), sum(len(sample.ignored) for sample in samples)) == (377, 5)


@pytest.mark.parametrize("data", ["set", "set/annotations/train.json"])
@pytest.mark.parametrize(("train", "val"), [("photos/Training", "photos/Validation"), ("x/train/raw", "x/valid/raw")])
def test_coco_images_are_found_by_name(data, train, val):
    for split, directory in (("train", train), ("val", val)):
        write_image(f"set/{directory}/a.png")
        write_file(f"set/annotations/{split}.json", format_coco(["a.png"]))
    splits = read_dataset(data, "train", "val").splits
    assert [sample.image for (sample,) in splits.values()] == [Path("set", d, "a.png").absolute() for d in (train, val)]


def test_coco_missing_image_is_not_taken_from_another_split():
    for name in ("Training/a.png", "Training/b.png", "Validation/a.png"):
        write_image(f"set/{name}")
    write_file("set/val.json", format_coco(["a.png", "b.png"]))
    with pytest.raises(InputError, match=r"val\.json: the image b\.png is not in"):
        read_dataset("set", "val")


def test_coco_image_with_two_matches_is_rejected():
    for name in ("day1/a.png", "day2/a.png"):
        write_image(f"set/{name}")
    write_file("set/val.json", format_coco(["a.png"]))
    with pytest.raises(InputError, match=r"a\.png could be \S+day1/a\.png or \S+day2/a\.png"):
        read_dataset("set", "val")


def test_coco_directory_does_not_include_sibling_directories():
    for split in ("train", "valid"):
        write_coco(f"set/{split}/_annotations.coco.json", f"set/{split}")
    assert list(read_dataset("set/train").splits) == ["train"]
