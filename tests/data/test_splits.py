"""Split names, and the separation of training and validation images."""

import shutil
from pathlib import Path

import pytest

from cmbn import InputError
from cmbn.data.reader import list_split_images, read_dataset, split_train_val
from cmbn.data.splits import find_split

from dataset_files import make_expected_labels, read_labels, write_file, write_yolo_images

NAMES = [f"{index}.png" for index in range(30)]


def get_names(dataset, split):
    return {sample.image.name for sample in dataset.splits[split]}


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("train", ["train", "Training", "train2017", "TRAIN_SET", "obj_train_data", "2007_train", "trainval"]),
        ("val", ["val", "Valid", "validation", "images_val", "val2014", "eval"]),
        ("test", ["Test", "testing", "test-images"]),
        (None, ["cat_train", "train_station", "valley", "contest", "test1", "images"]),
    ],
)
def test_find_split_knows_the_usual_spellings(expected, names):
    assert {name: find_split(name) for name in names} == dict.fromkeys(names, expected)


@pytest.mark.parametrize("keys", ["train: a", "val: a", "train: a\nval: a", "train: copy\nval: a"])
def test_read_dataset_partitions_a_single_image_set(keys):
    write_yolo_images(*(f"a/{name}" for name in NAMES))
    shutil.copytree("a", "copy")
    write_file("data.yaml", f"{keys}\nnc: 1")
    dataset = read_dataset("data.yaml", "train", "val")
    train, val = get_names(dataset, "train"), get_names(dataset, "val")
    assert (dataset.is_held_out, len(train), len(val), train & val) == (True, 27, 3, set())
    assert get_names(read_dataset("data.yaml", "train"), "train") == train
    assert {image.name for image in split_train_val([Path("moved", name) for name in NAMES[::-1]])[1]} == val


def test_read_dataset_returns_the_held_out_images_for_val_alone():
    write_yolo_images(*(f"a/{name}" for name in NAMES))
    write_file("data.yaml", "train: a\nnc: 1")
    expected = set(NAMES) - get_names(read_dataset("data.yaml", "train"), "train")
    assert get_names(read_dataset("data.yaml", "val"), "val") == expected
    assert {image.name for image in list_split_images("data.yaml", "val")} == expected


def test_read_dataset_returns_all_of_a_validation_only_dataset():
    write_yolo_images(*(f"a/{name}" for name in NAMES))
    write_file("data.yaml", "val: a\nnc: 1")
    dataset = read_dataset("data.yaml", "val")
    assert (get_names(dataset, "val"), dataset.is_held_out) == (set(NAMES), False)
    held_out = {sample.image.name for sample in split_train_val(dataset.splits["val"])[1]}
    assert held_out == get_names(read_dataset("data.yaml", "train", "val"), "val")


@pytest.mark.parametrize("splits", [("train",), ("train", "val")])
def test_read_dataset_excludes_validation_images_from_training(splits):
    write_yolo_images("set/train/a.png", "set/train/b.png", "set/val/c.png")
    shutil.copy("set/val/c.png", "set/train/b.png")
    write_file("set/classes.txt", "tile")
    labels, warnings = read_labels("set", *splits)
    assert labels["train"] == make_expected_labels(train=["train/a.png"])["train"]
    assert warnings == [
        "train/b.png: is excluded from training, because it is identical to the validation image val/c.png."
    ]


def test_split_train_val_keeps_roboflow_copies_together():
    images = [Path(f"photo{photo}_jpg.rf.{photo:016x}{copy:016x}.jpg") for photo in range(50) for copy in range(3)]
    train, val = ({image.name.partition(".")[0] for image in part} for part in split_train_val(images))
    assert (len(train), len(val), train & val) == (45, 5, set())


def test_split_train_val_holds_out_a_labeled_image():
    images = [Path(name) for name in NAMES]
    assert all(image in split_train_val(images, {image}.__contains__)[1] for image in images)


def test_read_dataset_rejects_a_single_image():
    write_yolo_images("a/a.png")
    write_file("data.yaml", "train: a\nnc: 1")
    with pytest.raises(InputError, match="one image and no validation set"):
        read_dataset("data.yaml", "train", "val")
