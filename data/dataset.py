"""The types that every dataset reader returns."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..utils.boxes import Floats
from ..utils.errors import InputError

NO_BOXES: Floats = np.empty((0, 5), np.float32)


@dataclass(frozen=True, eq=False)
class Sample:
    image: Path
    labels: Floats  # (N, 5) class, center x, center y, width and height, normalized to the upright image
    # The same for crowd and difficult objects, which count neither in training nor in evaluation.
    ignored: Floats = field(default_factory=lambda: NO_BOXES)


@dataclass
class Diagnostics:
    """What reading a dataset reports, collected so that all of it is shown at once."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Each names a box, an image or a file that was not used as is.
    clipped_count: int = 0
    dropped_count: int = 0

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Append the lines of an InputError raised in the block to `errors`."""
        try:
            yield
        except InputError as error:
            self.errors += str(error).split("\n")


@dataclass(frozen=True)
class DatasetIndex:
    """A dataset before its labels are read."""

    names: tuple[str, ...]
    # By split name, a function that lists the images, so that an error in an unused split stops nothing.
    splits: Mapping[str, Callable[[], list[Path]]]
    read_sample: Callable[[Path, Diagnostics], Sample]
    # In formats with one label file per image: the file of an image, and all files in the same directories as those.
    find_label_file: Callable[[Path], Path | None] = lambda _: None
    list_label_files: Callable[[Collection[Path]], Iterable[Path]] = lambda _: ()
    is_label_file: Callable[[Path], bool] = lambda _: True  # Tells those from other files with their suffix.
    # For a dataset given as a directory: all of its images, those that must not be used, and warnings about its format.
    all_images: Collection[Path] = ()
    excluded: Collection[Path] = ()
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class DatasetSplits:
    names: tuple[str, ...]
    splits: Mapping[str, list[Sample]]
    is_held_out: bool = False  # The validation split was cut from the training images, by `split_train_val`.
