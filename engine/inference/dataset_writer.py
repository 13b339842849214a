"""`--save-labels`: detections as a YOLO dataset, with `images`, `labels` and `data.yaml`."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import yaml

from ...data.formats.yolo_yaml import read_yolo_yaml
from ...utils.boxes import Floats
from ...utils.errors import InputError
from ...utils.files import iter_numbered_paths, open_atomic, write_text
from ...utils.images import SUFFIXES, write_image
from ...utils.logging import log_message
from .sources import Frame
from .writers import format_label_lines

RESERVED_DIRECTORY_NAMES = ("images", "jpegimages", "labels")


def escape_reserved_names(path: Path) -> Path:
    """Prefix `_` to the parts of the relative `path` that a dataset reader skips as hidden or parses as its layout."""
    return Path(
        *(f"_{part}" if part.lower() in RESERVED_DIRECTORY_NAMES or part[0] == "." else part for part in path.parts)
    )


class DatasetWriter:
    """Adds images and labels for the classes `names` to the dataset in `directory`. No file is replaced."""

    def __init__(self, directory: Path, names: Sequence[str]) -> None:
        self.directory = directory
        self.names = list(names)
        self.yaml_path = directory / "data.yaml"
        if self.yaml_path.exists() and list(read_yolo_yaml(self.yaml_path).names) != self.names:
            raise InputError(f"{self.yaml_path}: its classes differ from those of the model. Pass another --out.")

    def write_sample(self, frame: Frame, rows: Floats, stem: str) -> None:
        """Write the unannotated image of `frame` and its detections `rows`, under the relative path `stem`."""
        if not self.yaml_path.exists():
            write_text(self.yaml_path, yaml.safe_dump({"train": "images", "names": self.names}, allow_unicode=True))
        is_image_file = frame.number is None and Path(str(frame.source)).suffix.lower() in SUFFIXES
        original = Path(str(frame.source)) if is_image_file else None
        image_path = self.directory / "images" / (stem + (original.suffix if original else ".jpg"))
        if original and image_path.exists() and image_path.samefile(original):  # labeling a dataset in place
            if self.get_label_path(image_path).exists():
                log_message(f"{self.get_label_path(image_path)}: exists, and labels are never replaced.")
                return
        else:
            image_path = next(filter(self.is_unused, iter_numbered_paths(image_path)))
            if original:
                with original.open("rb") as file, open_atomic(image_path) as copy:
                    shutil.copyfileobj(file, copy)
            else:
                write_image(image_path, frame.image)
        write_text(self.get_label_path(image_path), format_label_lines(rows, decimals=6))

    def get_label_path(self, image_path: Path) -> Path:
        return self.directory / "labels" / image_path.relative_to(self.directory / "images").with_suffix(".txt")

    def is_unused(self, image_path: Path) -> bool:
        """Return whether neither a label file nor an image of any type has the stem of `image_path`."""
        paths = (image_path, self.get_label_path(image_path), *map(image_path.with_suffix, SUFFIXES))
        return not any(path.exists() for path in paths)
