"""Resolving the paths that a dataset's files contain."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath

from ..utils.errors import InputError, raise_if_errors
from ..utils.files import MAX_IMAGE_LIST_MB, read_text
from ..utils.images import SUFFIXES, find_images
from ..utils.logging import log_message
from .splits import find_split

IMAGE_DIRECTORIES = frozenset({"images", "jpegimages"})
MAX_LIST_ERRORS = 1000


class PathResolver:
    """Resolves the paths written in `file`.

    A relative path may start at any of `bases`. Otherwise, and for a path from another machine, its trailing
    components are looked up beside `file`, and then in `root`. A path with two matches is rejected.
    """

    def __init__(self, file: Path, *bases: Path, root: Path | None = None) -> None:
        self.file = file
        self.bases = bases
        self.root = root
        self.get_directories = cache(self.find_directories)  # A list repeats the same few directories.
        self.has_logged = False

    def __call__(self, written: str, origin: str) -> Path:
        """Return the existing path for `written`. Messages start with `origin`, its source location."""
        path = parse_path(written)
        for priority, directories in enumerate(self.get_directories(path.parent)):
            matches = [match for directory in directories if path_exists(match := directory / path.name)]
            if len(matches) > 1:
                raise InputError(f"{origin}: {written} could be {matches[0]} or {matches[1]}. Write the full path.")
            if matches:
                if priority and not self.has_logged:
                    self.has_logged = True
                    log_message(
                        f"{origin}: {written} does not exist. Using {matches[0]}, and likewise for other paths."
                    )
                return matches[0]
        raise InputError(f"{origin}: {written} is neither in the working directory nor beside {self.file.name}.")

    def find_directories(self, directory: PurePosixPath) -> list[list[Path]]:
        """Return the existing directories that `directory` may mean, in groups of descending priority."""
        parent = self.file.absolute().parent
        tails = [PurePosixPath(*directory.parts[start:]) for start in range(1, len(directory.parts) + 1)]
        groups = [
            [base / directory for base in self.bases],
            # A file in Darknet's cfg/ or data/ has paths that start at the directory above.
            [parent / tail for tail in tails] + ([parent.parent / directory] if directory.parts else []),
            [self.root / tail for tail in (directory, *tails)] if self.root else [],
        ]
        # Symbolic links stay unresolved in the result: the labels are beside the link, not beside its target.
        return [
            list({path.resolve(): path.absolute() for path in reversed(group) if path_exists(path)}.values())
            for group in groups
        ]


class ImageFinder:
    """Finds one of `images`, which are below `root`, by its file name or stem."""

    def __init__(self, root: Path, images: Iterable[Path]) -> None:
        self.root = root
        self.by_name: defaultdict[str, list[Path]] = defaultdict(list)
        self.directory_names = set[str]()
        for image in images:
            self.by_name[image.name].append(image)
            self.by_name[image.stem].append(image)
            self.directory_names.add(image.parent.name)

    def __call__(self, split: str | None, written: str, origin: str) -> Path:
        """Return the image that `written` names in a file of `split`. Messages start with `origin`."""
        path = parse_path(written)
        candidates = self.by_name.get(path.name, [])
        if path.parent.name in self.directory_names:  # A missing day1/a.jpg must not resolve to day2/a.jpg.
            candidates = [image for image in candidates if image.parent.name == path.parent.name]
        if not candidates:
            raise InputError(f"{origin}: the image {written[:200]} is not in {self.root}.")

        def rank_image(image: Path) -> tuple[int, bool, bool, int]:
            directories = image.parts[len(self.root.parts) : -1]
            common_tail = list(takewhile(bool, map(str.__eq__, directories[::-1], path.parent.parts[::-1])))
            return (
                len(common_tail),
                find_split(*directories) == split,
                is_in_image_directory(directories),
                -len(directories),
            )

        best, *others = sorted(candidates, key=rank_image, reverse=True) if len(candidates) > 1 else candidates
        if others and rank_image(others[0]) == rank_image(best):
            raise InputError(f"{origin}: {written} could be {best} or {others[0]}. Add its directory and suffix.")
        return best


def is_in_image_directory(directories: Iterable[str]) -> bool:
    """Return whether the path components `directories` include `images` or `JPEGImages`."""
    return not IMAGE_DIRECTORIES.isdisjoint(map(str.lower, directories))


def parse_path(written: str) -> PurePosixPath:
    """Parse `written`, a POSIX or Windows path that may be quoted or start with `~`."""
    text = written.strip().strip('"')  # Windows' "Copy as path" adds the quotes.
    return PurePosixPath((f"{Path.home()}{text[1:]}" if text.startswith("~/") else text).replace("\\", "/"))


def path_exists(path: Path) -> bool:
    """Like `path.exists()`, but false for a name that is too long, contains NUL or is not accessible."""
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def iter_list_entries(file: Path) -> Iterator[tuple[str, str]]:
    """Yield each entry of the image list `file` with its source location, skipping comments and system files."""
    for line_number, line in enumerate(read_text(file, MAX_IMAGE_LIST_MB).split("\n"), 1):
        name = parse_path(line).name
        if not (line.startswith("#") or name.startswith(".") or name in ("", "Thumbs.db", "classes.txt")):
            yield line.strip(), f"{file}:{line_number}"


def resolve_entries(entries: Iterable[tuple[str, str]], resolve: Callable[[str, str], Path]) -> list[Path]:
    """Call `resolve` on the path and source location of each of `entries`, and raise all errors together."""
    images = []
    errors = []
    for written, origin in entries:
        try:
            images.append(resolve(written, origin))
        except InputError as error:
            errors.append(str(error))
            if len(errors) == MAX_LIST_ERRORS:
                break
    raise_if_errors(errors)
    return images


def list_images(source: Path, root: Path | None = None) -> list[Path]:
    """Return the images of `source`, a directory or a list file. `root` is the dataset's directory."""
    if source.is_dir():
        return find_images(source)
    resolve_path = PathResolver(source, Path(), source.parent, root=root)

    def resolve_image(written: str, origin: str) -> Path:
        if parse_path(written).suffix.lower() not in SUFFIXES:
            raise InputError(f"{origin}: expected the path of one image, not {written[:80]!r}.")
        return resolve_path(written, origin)

    return resolve_entries(iter_list_entries(source), resolve_image)
