"""LabelMe's JSON and XML."""

import json

import pytest

from cmbn import InputError

from dataset_files import LABEL, read_labels, write_file, write_image

RECTANGLE = {"shape_type": "rectangle", "points": [[40, 8], [72, 32]]}


def read_shapes(*shapes):
    write_image("set/a.png")
    shapes = [{"label": "tile", "group_id": None} | shape for shape in shapes]
    write_file("set/a.json", json.dumps({"shapes": shapes, "imagePath": "a.png", "imageWidth": 80, "imageHeight": 40}))
    labels, warnings = read_labels("set")
    return labels["train"]["a.png"], warnings


@pytest.mark.parametrize(
    ("shape_type", "points", "expected"),
    [
        ("rectangle", [[40, 8], [72, 32]], LABEL),
        ("rectangle", [[72, 8], [40, 32]], LABEL),
        ("polygon", [[40, 20], [50, 8], [72, 32]], LABEL),
        ("circle", [[40, 20], [46, 28]], [0, 0.5, 0.5, 0.25, 0.5]),
    ],
)
def test_labelme_shape_gives_its_bounding_box(shape_type, points, expected):
    assert read_shapes({"shape_type": shape_type, "points": points}) == ([expected], [])


def test_labelme_polygons_of_one_group_give_one_box():
    parts = [[[40, 8], [50, 8], [45, 20]], [[60, 20], [72, 32], [60, 32]]]
    assert read_shapes(*({"shape_type": "polygon", "points": part, "group_id": 0} for part in parts)) == ([LABEL], [])


def test_labelme_point_is_dropped_with_a_warning():
    labels, (warning,) = read_shapes(RECTANGLE, {"label": "nose", "shape_type": "point", "points": [[3, 4]]})
    assert labels == [LABEL]
    assert warning.startswith("a.json: the 'nose' shape at (3, 4)")


@pytest.mark.parametrize(
    ("change", "message"), [({"points": [1, 2]}, "pairs"), ({"points": [["x", 1]]}, "number"), ({"label": ""}, "empty")]
)
def test_labelme_error_names_the_shape(change, message):
    with pytest.raises(InputError, match=rf"a\.json: shapes\[1\]: .*{message}"):
        read_shapes(RECTANGLE, RECTANGLE | change)


def test_labelme_xml_polygon_gives_its_bounding_box():
    points = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in [(40, 20), (50, 8), (72, 32)])
    objects = "".join(
        f"<object><name>{name}</name><deleted>{deleted}</deleted><polygon>{points}</polygon></object>"
        for name, deleted in (("tile", 0), ("a deleted tile", 1))
    )
    write_image("set/a.png")
    write_file(
        "set/a.xml", f"<annotation><imagesize><nrows>40</nrows><ncols>80</ncols></imagesize>{objects}</annotation>"
    )
    assert read_labels("set") == ({"train": {"a.png": [LABEL]}}, [])


def test_labelme_composed_and_decomposed_accents_are_one_class():
    assert read_shapes(RECTANGLE | {"label": "caf\u00e9"}, RECTANGLE | {"label": "cafe\u0301"}) == ([LABEL], [])
