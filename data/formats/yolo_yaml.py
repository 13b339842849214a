"""The YAML file of YOLOv5 and its successors, as Roboflow and most labeling tools export it."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ...cfg.class_names import check_name_count, read_names
from ...cfg.values import parse_positive_int
from ...utils.errors import InputError, format_suggestion, raise_if_errors
from ...utils.files import MAX_CONFIG_MB, read_text
from ..dataset import DatasetIndex
from ..paths import PathResolver, list_images, parse_path, path_exists
from ..splits import SPLIT_BY_SPELLING, SPLIT_SPELLINGS
from .yolo_labels import build_yolo_index

SUGGESTED_KEYS = ("path", "nc", "names", *SPLIT_SPELLINGS, "valid", "validation")
EMPTY_VALUES: tuple[object, ...] = ("", "~", "null", "None", [], {})


def read_yolo_yaml(path: Path) -> DatasetIndex:
    """Index the dataset that the YAML file `path` describes."""
    entries = read_entries(path)
    root = parse_scalar(entries.get("path", "."), path, "path")
    names = parse_class_names(entries["names"], path) if "names" in entries else None
    if "nc" in entries:
        names = check_name_count(names, parse_scalar(entries["nc"], path, "nc"), f"{path}: nc")
    if names is None:
        raise InputError(f"{path}: needs the classes, as in `names: [cat, dog]`.")

    def list_split(key: str) -> list[Path]:
        values = entries[key] if isinstance(entries[key], list) else [entries[key]]
        sources = dict.fromkeys(parse_scalar(value, path, key) for value in values)
        resolved = (resolve_source(path, root, source, f"{path}: {key}") for source in sources)
        return [image for source in resolved for image in list_images(source, path.parent)]

    keys = {split: [key for key in spellings if key in entries] for split, spellings in SPLIT_SPELLINGS.items()}
    splits = {split: partial(list_split, present[0]) for split, present in keys.items() if present}
    return build_yolo_index(names, splits, count_keypoint_columns(entries.get("kpt_shape"), path))


def resolve_source(file: Path, root: str, source: str, origin: str) -> Path:
    """Resolve `source` under `root`, starting at the directory of `file`, or else at the working directory."""
    path = parse_path(root) / parse_path(source)
    # Roboflow writes `../train` for the `train` beside the file. The one above may belong to another dataset.
    if path.parts[:1] == ("..",) and path_exists(file.parent / (inner := path.relative_to(".."))):
        path = inner
    return PathResolver(file, file.parent if path_exists(file.parent / path) else Path())(str(path), origin)


def read_entries(path: Path) -> dict[str, Any]:
    try:
        # This loader leaves every value as text, so that a class called `no` or `007` keeps its name.
        content = yaml.load(read_text(path, MAX_CONFIG_MB), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: invalid YAML: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: invalid YAML.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected the keys train, val and names, each followed by a colon and a space.")
    entries = {key.lower(): value for key, value in content.items() if value not in EMPTY_VALUES}
    # Exporters add their own keys, so only a close match to an absent key counts as a typo.
    present = {SPLIT_BY_SPELLING.get(key, key) for key in entries}
    absent = [key for key in SUGGESTED_KEYS if SPLIT_BY_SPELLING.get(key, key) not in present]
    hints = {
        key: format_suggestion(key, absent)
        for key in list(entries)[:100]
        if key not in (*SUGGESTED_KEYS, *SPLIT_BY_SPELLING)
    }
    raise_if_errors([f"{path}: unknown key {key}.{hint}" for key, hint in hints.items() if hint])
    return entries


def parse_class_names(names: object, path: Path) -> tuple[str, ...]:
    if isinstance(names, str):
        return read_names(PathResolver(path, path.parent)(names, f"{path}: names"))
    if isinstance(names, dict):
        if missing := [index for index in range(len(names)) if str(index) not in names]:
            raise InputError(f"{path}: names: class {missing[0]} is missing. Number them from 0, without gaps.")
        names = [names[str(index)] for index in range(len(names))]
    assert isinstance(names, list)
    return tuple(parse_scalar(name, path, "names") for name in names)


def count_keypoint_columns(shape: Any, path: Path) -> int:
    """Return the number of columns after the box in a pose row, from `shape`, the value of `kpt_shape`."""
    if shape is None:
        return 0
    with suppress(TypeError, ValueError):
        if isinstance(shape, list) and len(shape) == 2:
            return math.prod(map(parse_positive_int, shape))
    raise InputError(f"{path}: kpt_shape: expected the keypoint count and the values per keypoint, as in [17, 3].")


def parse_scalar(value: object, path: Path, key: str) -> str:
    if not isinstance(value, str) or len(value.strip().splitlines()) != 1:
        raise InputError(f"{path}: {key}: expected one line of text for each entry.")
    return value.strip()
