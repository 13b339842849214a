"""CVAT's XML for images."""

import pytest

from cmbn import InputError
from cmbn.data.reader import read_dataset

from dataset_files import LABEL, make_expected_labels, read_labels, write_file, write_image

BOX = '<box label="tile" xtl="40.00" ytl="8.00" xbr="72.00" ybr="32.00"/>'
META = "<meta><task><labels><label><name>tile</name></label><label><name>crack</name></label></labels></task></meta>"


def write_cvat(shapes, extra=""):
    write_image("set/images/a.png")
    image = f'<image id="0" name="a.png" width="80" height="40">{shapes}</image>'
    write_file("set/annotations.xml", f"<annotations>{META}{image}{extra}</annotations>")


@pytest.mark.parametrize("data", ["set", "set/annotations.xml"])
@pytest.mark.parametrize(
    "shapes",
    [
        BOX + '<tag label="day"/>',
        '<box label="tile" xtl="44" ytl="4" xbr="68" ybr="36" rotation="90.00"/>',
        '<polygon label="tile" points="40,20;50,8;72,32"/>',
        '<ellipse label="tile" cx="56" cy="20" rx="12" ry="16" rotation="270"/>',
        '<mask label="tile" rle="0, 768" left="40" top="8" width="32" height="24"/>',
    ],
)
def test_cvat_shape_gives_its_bounding_box(data, shapes):
    write_cvat(shapes)
    assert read_labels(data) == ({"train": {"images/a.png": [LABEL]}}, [])


def test_cvat_classes_are_in_the_task_order():
    write_cvat(BOX)
    assert read_dataset("set").names == ("tile", "crack")


def test_cvat_subsets_are_splits():
    subsets = ("Train", "Validation")
    for subset in subsets:
        write_image(f"set/images/{subset}/a.png")
    images = "".join(f'<image name="a.png" subset="{subset}">{BOX}</image>' for subset in subsets)
    write_file("set/annotations.xml", f"<annotations>{images}</annotations>")
    expected = make_expected_labels(train=["images/Train/a.png"], val=["images/Validation/a.png"])
    assert read_labels("set") == (expected, [])


@pytest.mark.parametrize(
    ("shapes", "extra", "message"),
    [
        (BOX, '<track label="tile"/>', "CVAT for images"),
        (BOX, '<image name="b.png"/>', r"b\.png is not in"),
        (BOX.replace("xtl", "x"), "", r"a\.png: the field 'xtl' is missing"),
    ],
)
def test_cvat_error_names_the_cause(shapes, extra, message):
    write_cvat(shapes, extra)
    with pytest.raises(InputError, match=rf"annotations\.xml.*{message}"):
        read_labels("set")
