"""Class names."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..utils.errors import InputError
from ..utils.files import read_text, write_text
from .values import parse_class_count


def read_names(path: Path) -> tuple[str, ...]:
    """Read one class name per line from `path`. The zero-based line index is the class index."""
    names = tuple(line.strip() for line in read_text(path).rstrip().split("\n"))
    if names == ("",):
        raise InputError(f"{path}: is empty. It needs one class name per line.")
    if "" in names:
        # Darknet counts it as a class, which would shift all the names after it.
        raise InputError(f"{path}:{names.index('') + 1}: this line is blank. Remove it, or name that class.")
    return names


def write_names(path: Path, names: Sequence[str]) -> None:
    """Write `names` to `path`, one per line."""
    write_text(path, "".join(f"{name}\n" for name in names))


def make_placeholder_names(classes: int) -> tuple[str, ...]:
    """Return `class_0`, `class_1` and so on, for `classes` classes."""
    return tuple(f"class_{index}" for index in range(classes))


def check_name_count(
    names: tuple[str, ...] | None, count: str, origin: str, describe_labels: Callable[[], str] = str
) -> tuple[str, ...]:
    """Return `names` after checking it against the class `count` stated at `origin`; placeholders if it is None.

    On a mismatch, `describe_labels` returns a clause about the class count that the label files imply.
    """
    try:
        classes = parse_class_count(count)
    except ValueError as error:
        raise InputError(f"{origin}: the class count is {count!r}: {error}") from error
    if names is not None and len(names) != classes:
        raise InputError(
            f"{origin}: says {classes} classes, but there are {len(names)} names{describe_labels()}. Make them agree."
        )
    return names or make_placeholder_names(classes)
