"""Expansion of `--source`, and the output name of each source."""

from pathlib import Path

import pytest

import cmbn
from cmbn.engine.inference.sources import find_sources, map_output_names
from cmbn.engine.inference.video import format_source


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_find_sources_expands_every_kind_of_argument():
    create_files("in/a.jpg", "in/deep/b.JPG", "in/c.mp4", "in/notes.txt", "odd[1].jpg")
    Path("list.txt").write_text("\ufeffin\\deep\\b.JPG\r\n", encoding="utf-8")
    arguments = "in", "in/**/b.*", "list.txt", "odd[1].jpg", "0", "rtsp://me:secret@camera.invalid/1?key=2"
    assert list(map(format_source, find_sources(arguments))) == [
        *("in/a.jpg", "in/c.mp4", "in/deep/b.JPG", "in/deep/b.JPG", str(Path("in/deep/b.JPG").absolute())),
        *("odd[1].jpg", "camera 0", "rtsp://camera.invalid/1"),
    ]


@pytest.mark.parametrize("argument", ["in", "in/*"])
def test_find_sources_reports_unsupported_images(argument, capsys):
    create_files("in/a.jpg", "in/b.HEIC", "in/notes.txt")
    assert find_sources([argument]) == [Path("in/a.jpg")]
    assert "skipped 1, such as in/b.HEIC" in capsys.readouterr().err


def test_find_sources_rejects_pattern_without_matches():
    with pytest.raises(cmbn.InputError, match="contains no images or videos"):
        find_sources(["in/*.png"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("in", "day1/a.jpg day2/a.jpg day2/deep/b.jpg"),
        ("in/day1 clip.mp4 in/day2/deep/b.jpg", "a.jpg clip.mp4 b.jpg"),
        ("in/day1 in/day2", "day1/a.jpg day2/a.jpg day2/deep/b.jpg"),
        ("in/day1/a.jpg in/day1/../day2/a.jpg", "day1/a.jpg day2/a.jpg"),
        ("in/**/b.jpg", "day2/deep/b.jpg"),
        ("list.txt", "a.jpg deep/b.jpg"),
        ("in/day2 list.txt", "a.jpg deep/b.jpg"),
        ("0 rtsp://a.invalid rtsp://b.invalid", "camera-0.mp4 stream.mp4 stream-2.mp4"),
    ],
)
def test_map_output_names_mirrors_source_tree(arguments, expected):
    create_files("in/day1/a.jpg", "in/day2/a.jpg", "in/day2/deep/b.jpg", "clip.mp4")
    Path("list.txt").write_text("in/day2/a.jpg\nin/day2/deep/b.jpg")
    assert [name.as_posix() for name in map_output_names(arguments.split()).values()] == expected.split()
