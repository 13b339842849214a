"""JSON results replace earlier results of their kind, and no other file."""

import json
from pathlib import Path

import pytest

from cmbn import InputError
from cmbn.__main__ import main
from cmbn.commands.result_files import check_replaceable, is_coco_result, is_darknet_result

from helpers import RECORDED, get_shared_path

ANNOTATION = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5]}
USER_FILES = [
    json.dumps({"annotations": [ANNOTATION], "images": []}),
    json.dumps([ANNOTATION]),
    json.dumps([ANNOTATION | {"score": 1}] * 50 + [ANNOTATION | {"score": 1, "reviewed": True}]),
    json.dumps([{"frame_id": 1, "caption": "mine"}]),
    json.dumps({"map50": 0.5, "notes": "mine"}),
    json.dumps([["image_id", "category_id", "bbox", "score"]]),
    '"frame_id", "image_id", "map50"\n1, 2, 3',
    " " * 200 + "notes",
    "\xff\xfe\xff",
]


@pytest.fixture(params=["detect --json", "detect --coco-json", "val --json"])
def write_result(request, shapes_yaml):
    subcommand, flag = request.param.split()
    image = min(shapes_yaml.parent.rglob("*.jpg"))
    inputs = ("--data", shapes_yaml) if subcommand == "val" else ("--source", image, "--conf", 0.01, "--no-pictures")
    arguments = subcommand, "--weights", RECORDED / "format-1/best.pt", *inputs, flag, "x.json"
    return lambda: main(list(map(str, arguments)))


def test_json_flag_never_replaces_user_file(write_result, capsys):
    for text in USER_FILES:
        Path("x.json").write_text(text, encoding="latin-1")
        assert write_result() == 2
        assert "not an earlier result" in capsys.readouterr().err
        assert Path("x.json").read_text(encoding="latin-1") == text


def test_json_flag_replaces_empty_file_and_reformatted_result(write_result):
    Path("x.json").touch()
    assert write_result() == 0
    result = Path("x.json").read_bytes()
    Path("x.json").write_text(json.dumps(json.loads(result), indent=40, sort_keys=True))
    assert write_result() == 0
    assert Path("x.json").read_bytes() == result


def test_check_replaceable_distinguishes_darknet_from_coco_results():
    path = get_shared_path("darknet/outputs/coco50-result.json")
    check_replaceable(path, is_darknet_result)
    with pytest.raises(InputError, match="not an earlier result"):
        check_replaceable(path, is_coco_result)
