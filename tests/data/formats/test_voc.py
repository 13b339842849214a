"""Pascal VOC XML."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from cmbn import InputError
from cmbn.data.reader import read_dataset
from cmbn.engine.evaluation.metrics import compute_mean_ap, match_detections
from cmbn.utils.boxes import to_xyxy

from dataset_files import LABEL, format_voc, make_expected_labels, read_labels, write_file, write_image
from helpers import get_shared_path

OBJECT = "<object><name>{}</name><difficult>{}</difficult><bndbox>{}</bndbox></object>"
CORNERS = "<xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>15</ymax>"
SIZE = "<size><width>40</width><height>20</height></size>"
XML = f"<annotation>{SIZE}{OBJECT.format('big dog', 0, CORNERS)}{OBJECT.format('cat', 1, CORNERS)}</annotation>"


def read_single_image(xml):
    for directory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        Path("voc", directory).mkdir(parents=True)
    cv2.imwrite("voc/JPEGImages/a.1.jpg", np.zeros((20, 40, 3), np.uint8))
    Path("voc/Annotations/a.1.xml").write_bytes(xml if isinstance(xml, bytes) else xml.encode())
    Path("voc/ImageSets/Main/val.txt").write_bytes(b"\xef\xbb\xbfa.1 \r\n\r\n")
    return read_dataset("voc", "val")


@pytest.mark.parametrize(
    "xml",
    [
        XML,
        XML.encode("utf-8-sig"),
        XML.encode("utf-16"),
        XML.replace(SIZE, ""),
        XML.replace(">40<", ">0<"),
        XML.replace(">11<", "> 11.0\n<").replace("big dog", " big  dog\n"),
        XML.replace("<bndbox>", "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>"),
    ],
)
def test_voc_syntax_variants_give_the_same_sample(xml):
    dataset = read_single_image(xml)
    (sample,) = dataset.splits["val"]
    assert dataset.names == ("big dog", "cat")
    assert (sample.labels.tolist(), sample.ignored.tolist()) == ([[0, 0.5, 0.5, 0.5, 0.5]], [[1, 0.5, 0.5, 0.5, 0.5]])


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (XML[:-5], "invalid XML"),
        (XML.replace(">11<", ">ten<"), "<xmin> must be a number"),
        (XML.replace("big dog", ""), "<name> of an <object> is missing"),
        ("<annotation><object/></annotation>", "<name>"),
    ],
)
def test_voc_error_names_file_and_cause(xml, message):
    with pytest.raises(InputError, match=rf"a\.1\.xml.*{message}"):
        read_single_image(xml)


def test_voc_difficult_object_is_ignored_in_evaluation():
    (sample,) = read_single_image(XML.replace("cat", "big dog").replace(">30<", ">12<", 1)).splits["val"]
    detections = np.float32([[0.25, 0.25, 0.75, 0.75, 0.9, 0], [0.25, 0.25, 0.3, 0.75, 0.8, 0]])
    assert compute_mean_ap(match_detections([(detections, sample)], 1)) == 1


def test_voc_reads_bccd():
    dataset = read_dataset(get_shared_path("datasets/bccd"), "train", "val", "test")
    assert dataset.names == ("Platelets", "RBC", "WBC")
    assert [len(samples) for samples in dataset.splits.values()] == [205, 87, 72]


@pytest.mark.parametrize(
    ("corners", "expected"),
    [
        ((11, 11, 20, 20), [10, 10, 20, 20]),
        ((20, 20, 11, 11), [10, 10, 20, 20]),
        ((1, 1, 80, 40), [0, 0, 80, 40]),
        ((0, 0, 80, 40), [0, 0, 80, 40]),
    ],
)
def test_voc_corners_are_one_based_and_inclusive(corners, expected):
    write_image("set/a.png")
    write_file("set/a.xml", format_voc(corners))
    (sample,) = read_dataset("set").splits["train"]
    np.testing.assert_allclose(to_xyxy(sample.labels[0, 1:]) * [80, 40, 80, 40], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("image_path", "xml_path"),
    [
        ("JPEGImages/{split}/day/{stem}.png", "Annotations/{split}/day/{stem}.xml"),
        ("site/a/b/{split}/{stem}.png", "site/a/b/{split}/{stem}.xml"),
        ("{split}/img/{stem}.png", "{split}/ann/{stem}.xml"),
        ("images/{split}/{split}-{stem}.png", "annotations/{split}-{stem}.xml"),
    ],
)
def test_voc_subdirectories_pair_each_image_with_its_file(image_path, xml_path):
    expected = {}
    for split, corners, label in (("train", (41, 9, 72, 32), LABEL), ("val", (1, 1, 80, 40), [0, 0.5, 0.5, 1, 1])):
        write_image(f"set/{(name := image_path.format(split=split, stem='a'))}")
        write_file(f"set/{xml_path.format(split=split, stem='a')}", format_voc(corners))
        expected[split] = {name: [label]}
    assert read_labels("set") == (expected, [])


def test_voc_lists_name_images_in_subdirectories():
    for year in ("VOC2007", "VOC2012"):
        for split, day in (("train", "day1"), ("val", "day2")):
            write_image(f"set/{year}/JPEGImages/{day}/a.png")
            write_file(f"set/{year}/Annotations/{day}/a.xml", format_voc())
            write_file(f"set/{year}/ImageSets/Main/{split}.txt", f"{day}/a")
    train, val = ([f"{year}/JPEGImages/{day}/a.png" for year in ("VOC2007", "VOC2012")] for day in ("day1", "day2"))
    assert read_labels("set") == (make_expected_labels(train=train, val=val), [])
