"""Boxes stay on their objects when the stated size is not that of the upright image."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from cmbn import InputError
from cmbn.utils.images import read_image

from dataset_files import LABEL, format_coco, format_voc, read_labels, write_file, write_image


def write_oriented_image(name, orientation, bbox=(40, 8, 32, 24)):
    """Write a stored 80x40 image, white inside `bbox`. Return that region's label in the decoded image."""
    pixels = np.zeros((40, 80), np.uint8)
    x, y, width, height = bbox
    pixels[y : y + height, x : x + width] = 255
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Path("set").mkdir(exist_ok=True)
    Image.fromarray(pixels).save(f"set/{name}", exif=exif, quality=100)
    image = read_image(Path("set", name))[..., 0]
    points = np.argwhere(image > 127)[:, ::-1]
    low, high = points.min(0) / image.shape[::-1], (points.max(0) + 1) / image.shape[::-1]
    return [0, *((low + high) / 2).round(4), *(high - low).round(4)]


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_in_stored_pixels_follow_the_exif_orientation(name, orientation):
    boxes = {name: (8, 4, 16, 8), "decisive.jpg": (40, 8, 32, 24)}
    expected = {
        name: [write_oriented_image(name, orientation, boxes[name])],
        "decisive.jpg": [write_oriented_image("decisive.jpg", 6)],
    }
    write_file("set/result.json", format_coco(boxes))
    assert read_labels("set")[0] == {"train": expected}


@pytest.mark.parametrize(("size", "warning_count"), [((80, 40), 1), ((40, 80), 0), ((0, 0), 0)])
def test_boxes_in_upright_pixels_are_not_rotated(size, warning_count):
    expected = write_oriented_image("a.jpg", 6)
    write_file("set/result.json", format_coco({"a.jpg": (8, 40, 24, 32)}, size))
    labels, warnings = read_labels("set")
    assert (labels["train"]["a.jpg"], len(warnings)) == ([expected], warning_count)


@pytest.mark.parametrize(("corners", "size"), [((41, 9, 72, 32), (50, 25)), ((401, 81, 720, 320), (800, 400))])
def test_boxes_use_the_only_size_that_contains_them(corners, size):
    write_image("set/a.png")
    write_file("set/a.xml", format_voc(corners, size))
    labels, (warning,) = read_labels("set")
    assert labels["train"]["a.png"] == [LABEL]
    assert warning.startswith("a.xml: states the size {}x{}, but a.png is 80x40.".format(*size))


@pytest.mark.parametrize(
    ("corners", "size"), [((1, 1, 20, 20), (50, 25)), ((1, 1, 20, 20), (40, 80)), ((1, 50, 20, 70), (40, 80))]
)
def test_ambiguous_size_mismatch_is_rejected(corners, size):
    write_image("set/a.png")
    write_file("set/a.xml", format_voc(corners, size))
    with pytest.raises(InputError, match=r"a\.xml: states the size {}x{}, but \S+ is 80x40".format(*size)):
        read_labels("set")
