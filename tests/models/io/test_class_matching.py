"""Matching classes by name."""

import pytest

from cmbn.models.io.class_matching import match_classes


@pytest.mark.parametrize(
    ("model_names", "data_names", "expected"),
    [
        ("cat,dog", "Dog,CAT", {0: 1, 1: 0}),
        ("a,A,b", "b,A,a", {0: 2, 1: 1, 2: 0}),
        ("pottedplant,sofa,motorbike,tvmonitor", "couch,motorcycle,potted plant,tv", {0: 1, 1: 2, 2: 0, 3: 3}),
        ("cat,dog,bird", "dog", {0: 1}),
        ("cat,dog,bird", "avian,cat,dog", {0: 2, 1: 0, 2: 1}),
        ("cat,dog,bird", "cat,hound,avian", {0: 0}),
        ("cat,dog,bird", "cat,hound", {0: 0}),
        ("crane,crane,cat", "crane,crane,cat", {0: 0, 1: 1, 2: 2}),
        ("crane,crane,cat,dog", "cat,dog,crane,crane", {0: 2, 1: 3}),
        ("class_0,class_1", "dog,cat", {0: 0, 1: 1}),
        ("class_0,class_1,class_2", "dog,cat", {}),
    ],
)
def test_match_classes_pairs_only_unambiguous_names(model_names, data_names, expected):
    assert match_classes(model_names.split(","), data_names.split(",")) == expected
