"""The outputs of `detect.py` for images."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

import cmbn
from cmbn.__main__ import main
from cmbn.data.reader import read_dataset
from cmbn.utils.boxes import to_xyxy
from cmbn.utils.images import read_image

from helpers import RECORDED


def write_images(*names):
    """Write a different 64x64 image to each of `names`."""
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(name, np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8))


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


def test_detect_json_and_labels_agree(run_detect):
    write_images("000042.jpg")
    assert run_detect("--source", "000042.jpg", "--save-labels", "--json", "d.json", "--coco-json", "c.json") == 0
    (darknet,), coco = (json.loads(Path(name).read_text()) for name in ("d.json", "c.json"))
    class_id, x, y, width, height = np.loadtxt("runs/detect/labels/000042.txt", ndmin=2)[0]
    assert coco[0]["category_id"] - 1 == darknet["objects"][0]["class_id"] == class_id
    assert np.array([x - width / 2, y - height / 2, width, height]) * 64 == pytest.approx(coco[0]["bbox"], abs=1e-3)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("val/000042.jpg test/COCO_val2014_000007.jpg b.jpg", {42, 7, "b"}),
        ("day1/a.jpg day2/a.jpg day2/b.jpg", {"day1/a.jpg", "day2/a.jpg", "day2/b.jpg"}),
        ("a.jpg a.png", {"a.jpg", "a.png"}),
        ("001.jpg 1.jpg", {"001.jpg", "1.jpg"}),
    ],
)
def test_detect_coco_ids_are_distinct(run_detect, names, expected):
    write_images(*(f"in/{name}" for name in names.split()))
    assert run_detect("--source", "in", "--coco-json", "c.json") == 0
    assert {item["image_id"] for item in json.loads(Path("c.json").read_text())} == expected


def test_detect_annotated_images_mirror_source_tree(run_detect):
    write_images("in/day1/a.jpg", "in/day2/a.jpg", "in/day2/a.bmp", "in/b.bmp")
    assert run_detect("--source", "in", "--out", "out") == 0
    assert list_files("out") == ["b.jpg", "day1/a.jpg", "day2/a.bmp.jpg", "day2/a.jpg"]


def test_save_labels_dataset_pairs_each_original_with_its_detections(run_detect):
    names = "day1/a.jpg", "day2/a.jpg", "day2/a.png", "images/a.jpg", "train/images/a.jpg", "labels/b.v2.bmp"
    write_images(*(f"in/{name}" for name in names))
    Path("x.names").write_text("no\n007\n鱼: #1", encoding="utf-8")
    assert run_detect("--source", "in", "--out", "out", "--save-labels", "--names", "x.names") == 0
    dataset = read_dataset("out")
    samples = {sample.image.read_bytes(): sample for split in dataset.splits.values() for sample in split}
    assert dataset.names == ("no", "007", "鱼: #1")
    assert sum(map(len, dataset.splits.values())) == len(names)
    detector = cmbn.load(RECORDED / "format-1/best.pt", precision="fp32")
    for name in names:
        expected = np.unique((detector(f"in/{name}", conf=0.1).xyxy / 64).clamp(0, 1), axis=0)
        actual = to_xyxy(samples[Path("in", name).read_bytes()].labels[:, 1:])
        assert len(actual) == len(expected) > 0
        assert np.abs(actual[:, None] - expected).max(2).min(0).max() < 1e-5


def test_save_labels_dataset_passes_check_and_trains(run_detect, small_cfg, capsys):
    write_images(*(f"in/day{day}/{name}.jpg" for day in (1, 2) for name in "abc"))
    assert run_detect("--source", "in", "--out", "out", "--save-labels") == 0
    assert main(["check", "--data", "out"]) == 0
    assert "Nothing is wrong" in capsys.readouterr().out
    assert cmbn.fit(small_cfg, "out", iterations=2, workers=0).best.is_file()


def test_save_labels_numbers_image_and_label_together(run_detect):
    write_images("a.jpg")
    Path("out/labels").mkdir(parents=True)
    Path("out/labels/a.txt").write_text("mine")
    assert run_detect("--source", "a.jpg", "--out", "out", "--save-labels", "--no-pictures") == 0
    assert list_files("out") == ["data.yaml", "images/a-2.jpg", "labels/a-2.txt", "labels/a.txt"]
    assert Path("out/labels/a.txt").read_text() == "mine"


def test_save_labels_in_place_adds_only_missing_labels(run_detect):
    write_images("set/images/a.jpg", "set/images/b.jpg")
    Path("set/labels").mkdir()
    Path("set/labels/a.txt").write_text("mine")
    assert run_detect("--source", "set/images", "--out", "set", "--save-labels", "--no-pictures") == 0
    assert list_files("set") == ["data.yaml", "images/a.jpg", "images/b.jpg", "labels/a.txt", "labels/b.txt"]
    assert Path("set/labels/a.txt").read_text() == "mine"


def test_save_labels_rejects_dataset_with_other_classes(run_detect, capsys):
    write_images("out/a.jpg")
    Path("out/data.yaml").write_text("train: images\nnames: [square, circle, triangle]")
    assert run_detect("--source", "out/a.jpg", "--out", "out", "--save-labels") == 2
    assert "its classes differ" in capsys.readouterr().err
    assert list_files("out") == ["a.jpg", "data.yaml"]


def test_detect_classes_keeps_only_those_classes(run_detect):
    write_images("a.jpg")
    names = cmbn.load(RECORDED / "format-1/best.pt").names
    results = []
    for flags in ([], ["--classes", names[0], 2]):
        assert run_detect("--source", "a.jpg", "--conf", 0.001, "--coco-json", "c.json", *flags) == 0
        results.append(json.loads(Path("c.json").read_text()))
    assert results[0] != results[1] == [item for item in results[0] if item["category_id"] in (1, 3)] != []


@pytest.mark.parametrize("name", ["circel", 3])
def test_detect_rejects_unknown_class_before_writing(run_detect, capsys, name):
    write_images("a.jpg")
    assert run_detect("--source", "a.jpg", "--classes", name) == 2
    assert f"no class '{name}'" in capsys.readouterr().err
    assert list_files(".") == ["a.jpg"]


def test_detect_hide_labels_draws_fewer_pixels(run_detect):
    write_images("a.png")
    assert run_detect("--source", "a.png", "--out", "all") == 0
    assert run_detect("--source", "a.png", "--out", "boxes", "--hide-labels") == 0
    boxes, both = ((cv2.imread(f"{name}/a.png") != cv2.imread("a.png")).sum() for name in ("boxes", "all"))
    assert 0 < boxes < both


def test_save_crops_writes_each_box_under_its_escaped_class_name(run_detect):
    Path("in/day1").mkdir(parents=True)
    cv2.imwrite("in/day1/a.png", image := cv2.resize(np.uint8([[[0, 0, 0], [255, 0, 0]], [[0, 255, 0]] * 2]), (64, 64)))
    Path("x.names").write_text("..\nup/down\n鱼", encoding="utf-8")
    flags = "--out", "out", "--names", "x.names", "--conf", 0.01, "--coco-json", "c.json"
    assert run_detect("--source", "in", "--save-crops", "--no-pictures", *flags) == 0
    items = json.loads(Path("c.json").read_text())
    assert len(list_files("out")) == len(items) > 0
    for number, item in enumerate(items, 1):
        x, y, width, height = item["bbox"]
        path = Path("out/crops", ("%2E%2E", "up%2Fdown", "鱼")[item["category_id"] - 1], f"day1/a-{number}.jpg")
        expected = image[round(y) : round(y + height), round(x) : round(x + width)]
        assert cv2.absdiff(read_image(path), expected).mean() < 4
