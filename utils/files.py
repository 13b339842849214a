"""Size-limited reading, and writing that never leaves a partial file or replaces a result."""

import io
import itertools
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import InputError

StrPath = str | os.PathLike[str]

MAX_CONFIG_MB = 1  # cfg, .data and YAML
MAX_LABEL_FILE_MB = 8  # class names, YOLO labels and VOC XML
MAX_IMAGE_LIST_MB = 256
MAX_ANNOTATION_MB = 256  # CVAT XML, and LabelMe JSON, which may embed its image
MAX_COCO_JSON_MB = 2048


def read_bytes(path: Path, megabytes: int = MAX_LABEL_FILE_MB) -> bytes:
    """Return the contents of `path`, a regular file of at most `megabytes`."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path}: expected a file, and this is a directory or a device.")
        if status.st_size > megabytes << 20:
            raise InputError(f"{path}: has {status.st_size:,} bytes. The limit for its kind of file is {megabytes} MB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def read_text(path: Path, megabytes: int = MAX_LABEL_FILE_MB) -> str:
    """Return the contents of `path`, UTF-8 text of at most `megabytes`, with universal newlines."""
    try:
        text = io.TextIOWrapper(io.BytesIO(read_bytes(path, megabytes)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: this is not UTF-8 text. If it is text, save it as UTF-8.") from error
    check_not_html_or_lfs_pointer(path, text[:100].encode())
    return text


def check_not_html_or_lfs_pointer(path: Path, start: bytes) -> None:
    """Raise if `start`, the first bytes of `path`, shows a failed download."""
    start = start.lstrip().lower()
    if start.startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path}: this is a web page. Download the raw file instead.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: this is a Git LFS pointer. Fetch the real file with `git lfs pull`.")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and flushed to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with open_atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # File names need not be valid Unicode.


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path` and its numbered variants: `x.jpg`, `x-2.jpg`, `x-3.jpg` and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{index}") for index in itertools.count(2))


def increment_path(path: Path) -> Path:
    """Return the first numbered variant of `path` that does not exist."""
    return next(candidate for candidate in iter_numbered_paths(path) if not candidate.exists())


def move_to_backup(path: Path) -> Path:
    """Move an existing file at `path`, which Darknet would overwrite, to the subdirectory `earlier`. Return `path`."""
    if path.is_file():
        (directory := path.with_name("earlier")).mkdir(exist_ok=True)
        path.rename(increment_path(directory / path.name))
    return path
