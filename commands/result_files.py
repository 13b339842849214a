"""The check that a JSON result replaces only an earlier result of the same kind."""

import json
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from ..utils.errors import InputError
from ..utils.files import MAX_COCO_JSON_MB, read_bytes

Keys = frozenset[str]


def is_darknet_result(content: object) -> bool:
    """Return whether `content` is a list of frames. Those of Darknet's own `demo` have no `filename`."""
    keys = {"frame_id", "objects"}
    return isinstance(content, list) and all(item in (keys, keys | {"filename"}) for item in content)


def is_coco_result(content: object) -> bool:
    """Return whether `content` is a list of COCO detections. Ground truth has no `score`."""
    keys = {"image_id", "category_id", "bbox", "score"}
    return isinstance(content, list) and all(item == keys for item in content)


def is_validation_result(content: object) -> bool:
    """Return whether `content` has the keys of `Scores`, as this or an earlier version wrote them, and no others."""
    from ..engine.evaluation.evaluator import Scores  # deferred, because it imports torch

    keys = {field.name for field in fields(Scores)}
    return isinstance(content, frozenset) and {"map50", "coco_ap", "counts", "images", "classes"} <= content <= keys


def check_replaceable(path: Path | None, is_result: Callable[[object], bool]) -> None:
    """Raise if `path` exists, unless it is empty or `is_result` accepts its JSON, with each object as its key set."""
    if not (path and path.exists() and (text := read_bytes(path, MAX_COCO_JSON_MB))):
        return
    key_sets: dict[Keys, Keys] = {}  # interned, because a result can have millions of objects
    try:
        content = json.loads(text, object_hook=lambda item: key_sets.setdefault(keys := frozenset(item), keys))
    except (ValueError, RecursionError):
        content = None
    if not is_result(content):
        raise InputError(f"{path}: exists, and is not an earlier result of this command. Pass another file name.")
