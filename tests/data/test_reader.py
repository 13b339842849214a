"""Darknet and YOLO YAML datasets, as users save them."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from cmbn import InputError
from cmbn.data import synthetic
from cmbn.data.reader import read_dataset

from dataset_files import write_file, write_image
from helpers import get_shared_path

LABEL = "1 0.5 0.5 0.2 0.4\n"
BOX = [1, 0.5, 0.5, 0.2, 0.4]


@pytest.fixture
def darknet():
    """A set in Darknet's usual layout, under the working directory."""
    for name in ("a.b.JPG", "ü b.webp", "c.png"):
        write_image(f"data/obj/{name}")
        write_file(Path("data/obj", name).with_suffix(".txt"), LABEL)
    write_file("data/train.txt", "data/obj/a.b.JPG\ndata/obj/ü b.webp\n")
    write_file("data/valid.txt", "data/obj/c.png\n")
    write_file("data/obj.names", "cat\nbig dog\n")
    write_file(
        "data/obj.data", "classes=2\ntrain=data/train.txt\nvalid=data/valid.txt\nnames=data/obj.names\nbackup=b/\n"
    )
    return Path("data/obj.data").absolute()


def summarize_dataset(data):
    dataset = read_dataset(data, "train", "val")
    return dataset.names, {
        split: [(sample.image.name, sample.labels.astype(float).round(5).tolist()) for sample in samples]
        for split, samples in dataset.splits.items()
    }


CLEAN = ("cat", "big dog"), {"train": [("a.b.JPG", [BOX]), ("ü b.webp", [BOX])], "val": [("c.png", [BOX])]}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("obj.data", '\ufeffTrain = data\\train.txt # all\r\n\r\nvalid\t= valid.txt\r\nnames = "data/obj.names"'),
        ("obj.names", "\ufeffcat \r\nbig dog\r\n\r\n\r\n"),
        ("train.txt", '\ufeffobj/a.b.JPG\r\n\r\n".\\obj\\ü b.webp"\r\nobj/._x.jpg\r\nobj/Thumbs.db'),
        ("train.txt", "D:\\x\\obj\\a.b.JPG\n/content/drive/My Drive/obj/ü b.webp\n"),
        ("obj/c.txt", "\ufeff1.0,0.5, 0.5,2e-1,.4\r\n\r\n"),
        ("obj/c.txt", "1\t0.5\t0.5\t0.2\t0.4\n" * 2),
        ("obj/c.txt", "1 0.4 0.3 0.6 0.5 0.5 0.7\n0 0.5 0.5 0 0.1"),
    ],
)
def test_darknet_syntax_variants_give_the_same_samples(darknet, file, content):
    assert summarize_dataset(darknet) == CLEAN
    write_file(f"data/{file}", content)
    assert summarize_dataset(darknet) == CLEAN


def test_darknet_paths_resolve_from_any_working_directory(darknet, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert summarize_dataset(darknet) == summarize_dataset(darknet.parent) == CLEAN


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("obj.data", "vaild=x", r"obj.data:1: .* Did you mean valid\?"),
        ("obj.data", "names=obj.names\ntrain=train.txt\ntrain=valid.txt", r"obj.data:3: train is already set"),
        ("obj.names", "cat\n", "obj.data:1: says 2 classes, but there are 1 names, and the labels need 2"),
        ("obj.names", "cat\n\ndog", "obj.names:2: this line is blank"),
        ("train.txt", "obj/a.b.JPG\nobj/gone.jpg", "train.txt:2: obj/gone.jpg is neither"),
        ("train.txt", "", "has no images for the train split"),
        ("obj/c.txt", "1 208 104 50 60", "c.txt:1: this looks like pixels"),
        ("obj/c.txt", LABEL + "2 0.5 0.5 0.2 0.4", "c.txt:2: class 2 is out of range"),
        ("obj/c.txt", "1 nan 0.5 0.2 0.4", "NaN"),
        ("obj/c.txt", "1 0.5 0.5 0.2 0.4 0.9", "6 columns"),
        ("obj/c.txt", "1 0,5 0,5 0,2 0,4", "decimal commas"),
        ("obj/c.txt", "1;0,5;0,5;0,2;0,4", "decimal commas"),
        ("obj/c.txt", "cat 0.5 0.5 0.2 0.4", "expected numbers"),
        ("obj/c.txt", "", "no image has a box"),
        ("obj/c.png", "", "c.png: this is not an image"),
    ],
)
def test_darknet_error_names_location_and_cause(darknet, file, content, message):
    write_file(f"data/{file}", content)
    with pytest.raises(InputError, match=message):
        summarize_dataset(darknet)


def test_read_dataset_lists_the_errors_of_all_files(darknet):
    for file in ("a.b.txt", "c.txt", "c.png"):
        write_file(f"data/obj/{file}", "x")
    with pytest.raises(InputError) as error:
        summarize_dataset(darknet)
    assert len(str(error.value).splitlines()) == 3


def test_path_resolver_rejects_an_ambiguous_path(darknet):
    shutil.copytree("data/obj", "obj")
    write_file("data/valid.txt", "obj/c.png")
    with pytest.raises(InputError, match="could be"):
        summarize_dataset(darknet)


def test_read_dataset_counts_repairs_and_background_images(darknet, capsys):
    write_file("data/obj/a.b.txt", "0 0.9 0.5 0.3 1.0021\n0 0.5 0.5 0 0")
    Path("data/obj/ü b.txt").unlink()
    assert summarize_dataset(darknet)[1]["train"] == [("a.b.JPG", [[0, 0.875, 0.5, 0.25, 1]]), ("ü b.webp", [])]
    stderr = capsys.readouterr().err
    assert all(
        f"{what}: 1" in stderr for what in ("clipped to their image", "dropped for having no area", "background")
    )


@pytest.fixture
def yolo():
    for split in ("train", "valid"):
        write_image(f"set/{split}/images/a.jpg")
        write_file(f"set/{split}/labels/a.txt", LABEL)
        for stray in ("images/._a.jpg", "images/.DS_Store", "labels/classes.txt"):
            write_file(f"set/{split}/{stray}", "junk")
    write_image("train/images/another_data_set.jpg")


@pytest.mark.parametrize(
    "text",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\nnames: [no, 007]\nroboflow: {a: 1}",
        "Training: train\nValidation: valid\nnames: [no, 007]\nsettings: x\ninput_shape: 640",
        "train: train/images\nval: [valid/images]\ntest:\nnames:\n  1: 007\n  0: no",
        "path: set\ntrain: train\\images\nvalid: valid\nnames: [no, '007']",
        "path: /content/datasets/x\ntrain: train/images\nval: valid/images\nnames: [no, 007]",
    ],
)
def test_yaml_syntax_variants_give_the_same_samples(yolo, text):
    write_file("set/data.yaml", text)
    assert summarize_dataset("set") == (("no", "007"), {"train": [("a.jpg", [BOX])], "val": [("a.jpg", [BOX])]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: train\nvaild: valid\nnc: 2", "unknown key vaild. Did you mean val"),
        ("train: train\nnames: {0: a, 2: b}", "class 1 is missing"),
        ("train: train\nnames: [a, [b]]", "one line of text"),
        ("train: train\nnames: [a, b", r"data.yaml:2: invalid YAML"),
        ("train: train\nval: gone\nnc: 2", "gone is neither"),
        ("train: train", "needs the classes"),
        ("[" * 5000, "invalid YAML"),
    ],
)
def test_yaml_error_names_the_cause(yolo, text, message):
    write_file("set/data.yaml", text)
    with pytest.raises(InputError, match=message):
        summarize_dataset("set")


@pytest.mark.parametrize("directory", ["train", "train/images"])
def test_find_labels_does_not_resolve_symbolic_links(yolo, directory):
    Path("set/train/images").rename("photos")
    Path("set/train/images").symlink_to(Path("photos").absolute())
    write_file("set/data.yaml", f"train: {directory}\nval: valid\nnc: 2")
    assert summarize_dataset("set")[1]["train"] == [("a.jpg", [BOX])]


def test_read_dataset_reads_aquarium():
    dataset = read_dataset(get_shared_path("datasets/aquarium"), "train", "val")
    assert (len(dataset.names), len(dataset.splits["train"]), len(dataset.splits["val"])) == (7, 448, 127)


def test_generate_sample_labels_match_the_shapes(monkeypatch):
    # The blur moves no edge, but it would distort this pixel count.
    monkeypatch.setattr(cv2, "GaussianBlur", lambda image, *_: image)
    rng = np.random.default_rng(0)
    counts = set()
    for _ in range(60):
        image, labels = synthetic.generate_sample(128, rng)
        counts.add(len(labels))
        for class_id, x, y, w, h in labels * [1, 128, 128, 128, 128]:
            crop = image[round(y - h / 2) : round(y + h / 2), round(x - w / 2) : round(x + w / 2)]
            filled = (np.abs(crop.astype(int) - image[int(y), int(x)]).max(-1) < 25).mean()
            assert filled == pytest.approx((np.pi / 4, 1, 0.5)[int(class_id)], abs=0.12)
    assert counts == {1, 2, 3, 4, 5}
