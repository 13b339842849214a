"""Matching a data set's classes to a model's by name, for scoring and for fine-tuning."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ...cfg.class_names import make_placeholder_names
from ...utils.boxes import Floats

# Darknet's coco.names uses the VOC spellings of these COCO classes.
SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def match_classes(model_names: Sequence[str], data_names: Sequence[str], pair_leftover: bool = True) -> dict[int, int]:
    """Map each index of `data_names` to that of the same class in `model_names`. Ambiguous classes are omitted.

    With `pair_leftover`, a sole remaining class on each side is paired. Placeholder names are paired by index.
    """
    if len(model_names) == len(data_names) and (is_placeholder(model_names) or is_placeholder(data_names)):
        return {index: index for index in range(len(data_names))}
    class_map = {
        index: index for index, name in enumerate(data_names[: len(model_names)]) if name == model_names[index]
    }
    # From strict to lenient, so that `a` and `A` stay distinct. The last key is equal for all names.
    key_functions: list[Callable[[str], str]] = [str, str.casefold, normalize_name, lambda _: ""]
    for get_key in key_functions if pair_leftover else key_functions[:-1]:
        matched = set(class_map.values())
        model_keys = {index: get_key(name) for index, name in enumerate(model_names) if index not in matched}
        data_keys = {index: get_key(name) for index, name in enumerate(data_names) if index not in class_map}
        model_indices, data_indices = index_unique_keys(model_keys), index_unique_keys(data_keys)
        class_map |= {data_indices[key]: model_indices[key] for key in data_indices.keys() & model_indices.keys()}
    return dict(sorted(class_map.items()))


def reindex_classes(rows: Floats, column: int, new_indices: NDArray[np.intp]) -> Floats:
    """Replace the class in `column` of `rows` by its entry in `new_indices`, and drop the rows where that is -1."""
    rows = rows.copy()
    rows[:, column] = new_indices[rows[:, column].astype(int)]
    kept: Floats = rows[rows[:, column] >= 0]
    return kept


def is_placeholder(names: Sequence[str]) -> bool:
    """Return whether `names` were generated because the model or data set has none."""
    return tuple(names) == make_placeholder_names(len(names))


def normalize_name(name: str) -> str:
    """Return `name` without case and word separators, and in COCO's spelling."""
    key = re.sub(r"[\s_-]+", "", name.casefold())
    return SYNONYMS.get(key, key)


def index_unique_keys(keys: dict[int, str]) -> dict[str, int]:
    """Invert `keys`, omitting the values that occur more than once."""
    counts = Counter(keys.values())
    return {key: index for index, key in keys.items() if counts[key] == 1}
