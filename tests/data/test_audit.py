"""Every box, image and label file that is not used is named."""

from pathlib import Path

import pytest

from cmbn.__main__ import main

from dataset_files import ROW, format_voc, read_labels, write_file, write_image, write_yolo_images

ORPHAN = "this label file belongs to no image that was read."
UNLISTED = "this image is in no split, so it is not used."


@pytest.fixture
def yolo_directory():
    write_yolo_images("set/train/a.png", "set/val/b.png")
    write_file("set/classes.txt", "tile")
    write_file("set/train/README.txt", "Exported in 2024.")


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("train/gone.txt", ROW, f"train/gone.txt: {ORPHAN}"),
        ("train/a.png.txt", ROW, f"train/a.png.txt: {ORPHAN}"),
        ("train/a.txt", ROW + "0 .5 .5 0 .1", "train/a.txt:2: the box has no area inside the image, so it is dropped."),
        ("train/a.txt", ROW + "0 1.5 .5 .1 .1", "train/a.txt:2: the box has no area inside the image"),
        ("train/c.HEIC", "", "train/c.HEIC: this image type is not supported"),
        ("extra/c.png", None, f"extra/c.png: {UNLISTED}"),
        ("train/a.jpg", None, "train/a.txt: labels both train/a."),
    ],
)
def test_reader_names_the_unused_item(yolo_directory, file, content, expected):
    assert read_labels("set")[1] == []
    write_image(f"set/{file}") if content is None else write_file(f"set/{file}", content)
    (warning,) = read_labels("set")[1]
    assert warning.startswith(expected)


def test_reader_names_unlisted_images_and_orphans_of_a_list():
    for name in "ab":
        write_image(f"set/images/{name}.png")
    for name in ("a", "b", "night/c"):
        write_file(f"set/labels/{name}.txt", ROW)
    write_file("set/train.txt", "images/a.png")
    write_file("set/obj.data", "classes=1\ntrain=train.txt")
    assert read_labels("set")[1] == [f"images/b.png: {UNLISTED}", f"labels/night/c.txt: {ORPHAN}"]


def test_reader_names_voc_orphans():
    write_image("set/JPEGImages/a.png")
    write_image("set/SegmentationClass/a.png")
    for name in "ab":
        write_file(f"set/Annotations/{name}.xml", format_voc())
    assert read_labels("set")[1] == [f"Annotations/b.xml: {ORPHAN}"]


def test_check_verdict_lists_every_unused_file(yolo_directory, capsys):
    arguments = ["check", "--data", "set", "--img-size", "128", "--out", "out"]
    assert main(arguments) == 0
    assert "Nothing is wrong." in capsys.readouterr().out
    for index in range(25):
        write_file(f"set/val/{index}.txt", ROW)
    assert main(arguments) == 0
    assert "Nothing is wrong." not in capsys.readouterr().out
    assert Path("out/warnings.txt").read_text().count(ORPHAN) == 25
