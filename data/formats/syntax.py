"""Parsing XML and JSON annotation files, with errors that name the file."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ...utils.errors import InputError
from ...utils.files import read_bytes, read_text

SEARCH_BYTES = 128 << 20  # at each end of a JSON file. Only one long table can lie between.
XML_ERRORS = (ElementTree.ParseError, ValueError, LookupError)
FIELD_ERRORS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)  # from a missing or mistyped field


def read_xml(file: Path, root_tag: str, megabytes: int) -> ElementTree.Element:
    """Return the root of `file`, which must be `root_tag`. The file may have at most `megabytes`."""
    try:
        root = ElementTree.fromstring(read_bytes(file, megabytes))
    except XML_ERRORS as error:
        raise InputError(f"{file}: invalid XML: {error}. Save it again, as UTF-8.") from error
    if root.tag != root_tag:
        raise InputError(f"{file}: expected the root element <{root_tag}>, not <{root.tag}>.")
    return root


def read_root_tag(file: Path) -> str | None:
    """Return the root tag of the XML `file` without parsing all of it, or None if it has none."""
    with suppress(OSError, *XML_ERRORS), file.open("rb") as stream:
        return str(next(ElementTree.iterparse(stream, ["start"]))[1].tag)
    return None


def read_json(file: Path, megabytes: int, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse the JSON `file` of at most `megabytes`, passing each object through `object_hook`."""
    try:
        return json.loads(read_text(file, megabytes), object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}:{error.lineno}: invalid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{file}: the JSON is nested too deeply, or has a number with too many digits.") from error


def count_json_keys(file: Path, *keys: str) -> int:
    """Return how many of `keys` occur in the JSON `file`, which may be too large or too damaged to parse."""
    with suppress(OSError, ValueError), file.open("rb") as stream, mmap(stream.fileno(), 0, access=ACCESS_READ) as data:
        windows = ((0, SEARCH_BYTES), (max(len(data) - SEARCH_BYTES, SEARCH_BYTES), len(data)))
        return sum(any(data.find(f'"{key}"'.encode(), *window) >= 0 for window in windows) for key in keys)
    return 0


@contextmanager
def locate_errors(origin: object) -> Iterator[None]:
    """Turn any of `FIELD_ERRORS` into an InputError at `origin`."""
    try:
        yield
    except FIELD_ERRORS as error:
        raise InputError(f"{origin}: {describe_field_error(error)}.") from error


def describe_field_error(error: Exception) -> str:
    """Return the cause of `error`, one of `FIELD_ERRORS`, as a clause."""
    return f"the field {error} is missing" if isinstance(error, KeyError) else str(error)
