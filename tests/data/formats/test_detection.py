"""Choosing the format and the splits of a directory."""

import pytest

from cmbn import InputError

from dataset_files import (
    ROW,
    format_coco,
    format_voc,
    make_expected_labels,
    read_labels,
    write_file,
    write_image,
    write_yolo_images,
)

EXPECTED = make_expected_labels(train=["a.png", "b.png"])


def write_labels(label_format):
    for stem in "ab":
        write_image(f"set/{stem}.png")
    files = {
        "yolo": {"a.txt": ROW, "b.txt": ROW, "tiles.names": "tile"},
        "voc": {"a.xml": format_voc(), "b.xml": format_voc()},
        "coco": {"result.json": format_coco(["a.png", "b.png"])},
    }
    for name, content in files[label_format].items():
        write_file(f"set/{name}", content)


@pytest.mark.parametrize("label_format", ["yolo", "voc", "coco"])
@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("environment.yml", "name: tiles\ndependencies:\n  - python"),
        ("yolov5s.yaml", "nc: 80\nbackbone: []"),
        ("model.onnx.data", b"\x80\x00\xff"),
        ("pom.xml", "<project/>"),
        ("broken.xml", "<"),
        ("a.json", '{"editor": "example"}'),
        ("predictions.json", '[{"image_id": 1, "category_id": 1, "bbox": [1, 1, 1, 1]}]'),
        ("README.txt", "Exported in 2024."),
    ],
)
def test_read_directory_ignores_unrelated_files(label_format, file, content):
    write_labels(label_format)
    write_file(f"set/{file}", content)
    assert read_labels("set") == (EXPECTED, [])


@pytest.mark.parametrize(
    ("label_format", "file", "content"),
    [
        ("yolo", "a.xml", format_voc((1, 1, 9, 9))),
        ("yolo", "other.json", format_coco(["c.png"])),
        ("coco", "a.xml", format_voc((1, 1, 9, 9))),
        ("voc", "a.txt", "0 .1 .1 .1 .1"),
        ("voc", "data.yaml", "train: images\nnames: [cat]"),
    ],
)
def test_read_directory_chooses_the_format_that_labels_most_images(label_format, file, content):
    write_labels(label_format)
    write_file(f"set/{file}", content)
    assert read_labels("set") == (EXPECTED, [])


def test_read_directory_excludes_an_image_labeled_in_another_format():
    write_labels("yolo")
    write_image("set/c.png")
    write_file("set/c.xml", format_voc())
    warning = "c.png: has only VOC labels, but the dataset is read as YOLO, so it is not used."
    assert read_labels("set") == (EXPECTED, [warning])


def test_read_directory_lists_the_supported_formats():
    write_image("set/a.png")
    write_file("set/a.json", '{"objects": []}')
    with pytest.raises(InputError, match=r"no labels in a supported format.*COCO or LabelMe JSON"):
        read_labels("set")


def test_read_directory_reports_a_descriptor_with_a_syntax_error():
    write_labels("yolo")
    write_file("set/tiles.yaml", "train: .\nnames: [tile")
    with pytest.raises(InputError, match=r"tiles\.yaml:2: invalid YAML"):
        read_labels("set")


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [("Training", "Validation", "Testing"), ("x/train2017", "x/val2017", "x/test2017"), (".", "valid", "test")],
)
def test_read_directory_finds_split_directories(train, val, test):
    paths = {"train": f"{train}/a.png".removeprefix("./"), "val": f"{val}/a.png", "test": f"{test}/a.png"}
    write_yolo_images(*(f"set/{path}" for path in paths.values()))
    write_file("set/classes.txt", "tile")
    assert read_labels("set") == (make_expected_labels(**{split: [path] for split, path in paths.items()}), [])


@pytest.mark.parametrize("label_format", ["yolo", "voc"])
@pytest.mark.parametrize(
    "lists",
    [
        {"ImageSets/Main/train.txt": "a", "ImageSets/Main/valid.txt": "b", "ImageSets/Main/tile_val.txt": "a -1"},
        {"imagesets/main/Train.txt": "a.png", "imagesets/main/Validation.txt": "b.png"},
        {"ImageSets/train.txt": "a", "ImageSets/val.txt": "b", "ImageSets/trainval.txt": "a\nb"},
        {"train.txt": "D:\\set\\a.png", "val.txt": "./b.png ./b.xml"},
    ],
)
def test_read_directory_finds_split_lists(label_format, lists):
    write_labels(label_format)
    for name, content in lists.items():
        write_file(f"set/{name}", content)
    assert read_labels("set") == (make_expected_labels(train=["a.png"], val=["b.png"]), [])
