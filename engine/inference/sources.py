"""Input sources: images, videos, streams and cameras."""

import glob
import os
import re
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from pathlib import Path

from ...data.paths import list_images
from ...utils.errors import InputError
from ...utils.files import StrPath, iter_numbered_paths
from ...utils.images import SUFFIXES, UNSUPPORTED_SUFFIXES, Image, find_files, read_image
from ...utils.logging import log_message
from ...utils.threads import map_in_threads
from .video import VIDEO_SUFFIXES, Source, Video, get_frame_count, open_capture


@dataclass(frozen=True, eq=False)
class Frame:
    source: Source
    image: Image  # BGR
    number: int | None = None  # in a video, from 1. A live source skips the numbers of dropped frames.
    fps: float | None = None  # of a video
    is_live: bool = False


def find_sources(arguments: Iterable[StrPath | int]) -> list[Source]:
    """Expand `arguments`: files, directories, glob patterns, `.txt` lists of images, URLs and camera indices."""
    sources: list[Source] = []
    for argument in arguments:
        text = str(argument)
        path = Path(text)
        if isinstance(argument, int) or (text.isdecimal() and not path.exists()):
            matches: list[Source] = [int(text)]
        elif "://" in text:
            matches = [text]
        elif path.is_dir():
            matches = filter_supported_files(find_files(path, SUFFIXES | VIDEO_SUFFIXES | UNSUPPORTED_SUFFIXES))
        elif path.exists():
            matches = [*list_images(path)] if path.suffix.lower() in (".txt", ".list") else [path]
        elif is_pattern(text):
            matches = filter_supported_files(list(map(Path, sorted(glob.glob(text, recursive=True)))))  # noqa: PTH207
        else:
            raise InputError(f"{argument}: no such file or directory.")
        if not matches:
            raise InputError(f"{argument}: contains no images or videos.")
        sources += matches
    return sources


def filter_supported_files(paths: Sequence[Path]) -> list[Source]:
    """Return the images and videos among `paths`, and report the images of a type that cannot be decoded."""
    if skipped := [path for path in paths if path.suffix.lower() in UNSUPPORTED_SUFFIXES]:
        log_message(
            f"warning: unsupported image type: skipped {len(skipped):,}, such as {skipped[0]}. Convert to JPEG."
        )
    supported = SUFFIXES | VIDEO_SUFFIXES
    return [path for path in paths if path.suffix.lower() in supported]


def is_pattern(text: str) -> bool:
    return glob.escape(text) != text


def map_output_names(arguments: Iterable[StrPath | int]) -> dict[Source, Path]:
    """Map each distinct source of `arguments` to a unique relative path for its outputs.

    A file keeps its path below its argument or, if two such paths are equal, below the common directory of all files.
    """
    names: dict[Source, Path] = {}
    files: dict[Path, Path] = {}  # the sources by absolute path
    for argument in arguments:
        sources = find_sources([argument])
        if not isinstance(source := sources[0], Path):
            numbered = iter_numbered_paths(Path(f"camera-{source}.mp4" if isinstance(source, int) else "stream.mp4"))
            names.setdefault(source, next(name for name in numbered if name not in names.values()))
            continue
        paths = [source for source in sources if isinstance(source, Path)]
        root = Path(str(argument))
        if not root.exists():
            root = Path(*takewhile(lambda part: not is_pattern(part), root.parts))
        for path, name in zip(paths, strip_common_directory(paths, root if root.is_dir() else None), strict=True):
            if files.setdefault(get_absolute_path(path), path) == path:
                names.setdefault(path, name)
    if len(set(names.values())) < len(names):
        names.update(zip(files.values(), strip_common_directory(list(files)), strict=True))
    return names


def strip_common_directory(paths: Sequence[Path], root: Path | None = None) -> list[Path]:
    """Make `paths` relative to the deepest directory that contains all of them, and `root` if it is given."""
    # On Windows, paths on two drives have no common directory, so the drive letter becomes one.
    all_parts = [(re.sub(r"\W", "", path.anchor), *path.parts[1:]) for path in map(get_absolute_path, paths)]
    directories = [parts[:-1] for parts in all_parts]
    depth = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False)))
    if root:
        depth = min(depth, len(get_absolute_path(root).parts))
    return [Path(*parts[depth:]) for parts in all_parts]


def get_absolute_path(path: Path) -> Path:
    """Return `path` without `..`. Symbolic links are not resolved, so that they keep their names."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def is_video(source: Source) -> bool:
    return not isinstance(source, Path) or source.suffix.lower() in VIDEO_SUFFIXES


def iter_frames(sources: Iterable[Source]) -> Generator[Frame | InputError]:
    """Yield the frames of `sources`, decoded in other threads. A source that fails yields its error instead."""
    for are_videos, group in groupby(sources, is_video):
        if not are_videos:
            yield from map_in_threads(
                read_image_frame, group, lambda frame: frame.image.nbytes if isinstance(frame, Frame) else 0
            )
            continue
        for source in group:
            try:
                with Video(source) as video:
                    yield from (Frame(source, image, number, video.fps, video.is_live) for number, image in video)
            except InputError as error:
                yield error


def read_image_frame(source: Source) -> Frame | InputError:
    assert isinstance(source, Path)
    try:
        return Frame(source, read_image(source))
    except InputError as error:
        return error


def count_frames(sources: Iterable[Source]) -> int | None:
    """Return the total frame count of `sources`, or None if that of one source is unknown."""
    counts = [
        (get_frame_count(open_capture(source)) if is_video(source) else 1) if isinstance(source, Path) else 0
        for source in sources
    ]
    return sum(counts) if all(counts) else None
