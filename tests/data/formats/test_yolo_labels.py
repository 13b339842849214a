"""Locating and parsing YOLO label files."""

import pytest

from cmbn import InputError

from dataset_files import ROW, make_expected_labels, read_labels, write_file, write_image, write_yolo_images


def write_pose_dataset(keypoints, key):
    write_image("set/a.png")
    write_file("set/a.txt", f"{ROW.strip()} {keypoints}")
    write_file("set/data.yaml", f"train: .\nnc: 1\n{key}")


@pytest.mark.parametrize(
    ("shape", "keypoints"), [("[2, 2]", ".6 .3 .8 .7"), ("[2, 3]", ".6 .3 2 0 0 0"), ("[1, 3]", "")]
)
def test_pose_row_gives_its_box(shape, keypoints):
    write_pose_dataset(keypoints, f"kpt_shape: {shape}")
    assert read_labels("set") == (make_expected_labels(train=["a.png"]), [])


@pytest.mark.parametrize(
    ("key", "message"),
    [("kpt_shape: [3, 3]", "kpt_shape requires 14"), ("kpt_shape: 2", "kpt_shape: expected"), ("", "Add kpt_shape")],
)
def test_pose_row_error_names_kpt_shape(key, message):
    write_pose_dataset(".6 .3 2 .8 .7 2", key)
    with pytest.raises(InputError, match=message):
        read_labels("set")


def test_labels_are_found_below_nested_images_directories():
    stems = ["day/a", "night/images/b"]
    for stem in stems:
        write_image(f"set/images/{stem}.png")
        write_file(f"set/labels/{stem}.txt", ROW)
    write_file("set/data.yaml", "train: images\nnc: 1")
    assert read_labels("set") == (make_expected_labels(train=[f"images/{stem}.png" for stem in stems]), [])


def test_foreign_list_in_a_subdirectory_finds_images_beside_the_descriptor():
    write_image("set/Images/a.png")
    write_file("set/labels/a.txt", ROW)
    write_file("set/ImageSets/train.txt", "D:/survey/set/Images/a.png")
    write_file("set/data.yaml", "train: D:/survey/set/ImageSets/train.txt\nnc: 1")
    assert read_labels("set") == (make_expected_labels(train=["Images/a.png"]), [])


def test_every_decodable_image_type_is_read():
    suffixes = ("avif", "jp2", "gif", "ppm", "pam", "pfm", "ras", "hdr", "dib", "jpe")
    names = [f"{suffix}.{suffix}" for suffix in suffixes]
    write_yolo_images(*(f"set/{name}" for name in names))
    write_file("set/classes.txt", "tile")
    assert read_labels("set") == (make_expected_labels(train=names), [])
