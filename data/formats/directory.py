"""The layout of a dataset that is given as a directory: its splits, and the label file of each image."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from ...cfg.class_names import read_names
from ...utils.errors import InputError, raise_if_errors
from ...utils.images import SUFFIXES, UNSUPPORTED_SUFFIXES, find_files
from ...utils.logging import show_progress
from ..dataset import DatasetIndex, Diagnostics
from ..paths import IMAGE_DIRECTORIES, ImageFinder, is_in_image_directory, iter_list_entries, resolve_entries
from ..splits import find_split
from .annotations import Annotation, SampleBuilder, add_annotation, collect_class_names
from .yolo_labels import build_yolo_index, has_yolo_rows

NAMES_FILES = ("classes.txt", "*.names", "*darknet.labels")
TEXT_SUFFIXES = frozenset({".txt", ".xml", ".json", ".names", ".labels"})
PARALLEL_DIRECTORIES = IMAGE_DIRECTORIES | {"annotations", "labels", "xmls"}
VOC_MASK_DIRECTORIES = frozenset({"SegmentationClass", "SegmentationObject"})
RUNS_DIRECTORY = "runs"  # With `--data .`, the outputs of training are inside the dataset.
LABEL_COLUMN = re.compile(r"\s+\S+\.(xml|json|txt)$")  # PaddleDetection's lists have the label file after the image.


class DirectoryScan:
    """The files in and below `directory`, found in one pass."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self.files: defaultdict[str, list[Path]] = defaultdict(list)  # by suffix
        self.all_images: list[Path] = []
        for file in find_files(self.directory, SUFFIXES | UNSUPPORTED_SUFFIXES | TEXT_SUFFIXES):
            directories = self.get_directories(file)
            if directories[:1] != (RUNS_DIRECTORY,) and VOC_MASK_DIRECTORIES.isdisjoint(directories):
                suffix = file.suffix.lower()
                (self.files[suffix] if suffix in TEXT_SUFFIXES else self.all_images).append(file)
        self.images = [image for image in self.all_images if image.suffix.lower() in SUFFIXES]

    def get_directories(self, file: Path) -> tuple[str, ...]:
        """Return the path components between the dataset's directory and the name of `file`."""
        return file.parts[len(self.directory.parts) : -1]

    def match_label_files(self, files: Collection[Path]) -> dict[Path, list[Path]]:
        """Map each image to its label files among `files`: by relative path, or else by a unique stem."""

        def get_relative_stem(file: Path) -> tuple[str, ...]:
            return *(name for name in self.get_directories(file) if name.lower() not in PARALLEL_DIRECTORIES), file.stem

        by_path = group_paths(files, get_relative_stem)
        matches = {image: by_path[key] for image in self.images if (key := get_relative_stem(image)) in by_path}
        # The directories may have other names, as in train/img and train/ann, or only one side may have splits.
        for get_key in (lambda path: (find_split(*self.get_directories(path)), path.stem), lambda path: path.stem):
            matched = {file for group in matches.values() for file in group}
            if len(matched) == len(files):
                break
            images = group_paths(self.images, get_key)
            for name, group in group_paths(files, get_key).items():
                if len(group) == len(images.get(name, ())) == 1 and group[0] not in matched:
                    matches.setdefault(images[name][0], group)
        return matches

    def find_splits(self, labeled: Collection[Path]) -> Mapping[str, Callable[[], list[Path]]]:
        """Return the splits: by VOC's lists, by directory names, by lists in the top directory, or all for training."""
        by_split = group_paths(self.images, lambda image: find_split(*self.get_directories(image)))
        lists = [file for file in self.files[".txt"] if find_split(file.stem)]
        voc_lists = [
            file
            for file in lists
            if file.match("ImageSets/Main/*", case_sensitive=False) or file.parent.name.lower() == "imagesets"
        ]
        top_lists = [file for file in lists if file.parent == self.directory and not has_yolo_rows(file)]
        has_train_list = any(find_split(file.stem) == "train" for file in top_lists)
        if lists := voc_lists or (top_lists if has_train_list and "train" not in by_split else []):
            by_name = group_paths(lists, lambda file: find_split(file.stem))
            return {split: partial(self.read_lists, split, files) for split, files in by_name.items() if split}
        remainder = by_split.pop(None, [])
        if any(is_in_image_directory(self.get_directories(image)) for image in remainder):
            remainder = [i for i in remainder if i in labeled or is_in_image_directory(self.get_directories(i))]
        if not by_split or any(image in labeled for image in remainder):
            by_split.setdefault("train", remainder)
        return {split: images.copy for split, images in by_split.items() if split}

    def read_lists(self, split: str, files: Sequence[Path]) -> list[Path]:
        """Return the images that the lists `files` of `split` name, by stem or by path."""
        images = []
        for file in files:
            if "trainval" in file.stem.lower() and sum(other.parent == file.parent for other in files) > 1:
                continue
            # Each year of VOCdevkit has its own ImageSets and images.
            root = next((path.parent for path in file.parents[:2] if path.name.lower() == "imagesets"), file.parent)
            finder = ImageFinder(root, (image for image in self.images if image.parts[: len(root.parts)] == root.parts))
            entries = ((LABEL_COLUMN.sub("", entry), origin) for entry, origin in iter_list_entries(file))
            images += resolve_entries(entries, partial(finder, split))
        return list(dict.fromkeys(images))


def group_paths[Key](paths: Iterable[Path], get_key: Callable[[Path], Key]) -> dict[Key, list[Path]]:
    """Group `paths` by `get_key`, keeping their order."""
    groups: dict[Key, list[Path]] = {}
    for path in paths:
        groups.setdefault(get_key(path), []).append(path)
    return groups


def read_yolo_directory(scan: DirectoryScan, labeled: Collection[Path]) -> DatasetIndex:
    """Index the directory `scan`, which has a class list and YOLO label files for the images `labeled`."""
    candidates = (file for suffix in (".txt", ".names", ".labels") for file in scan.files[suffix])
    files = [file for file in candidates if len(scan.get_directories(file)) < 3 and any(map(file.match, NAMES_FILES))]
    if not files:
        raise InputError(
            f"{scan.directory}: has YOLO label files but no class list. Add a classes.txt with one name per line."
        )
    names = read_names(files[0])
    if other := next((file for file in files if read_names(file) != names), None):
        raise InputError(f"{files[0]} and {other} list different classes. Remove one, or make them agree.")
    return build_yolo_index(names, scan.find_splits(labeled))


def read_annotated_directory(
    scan: DirectoryScan,
    files: Collection[Path],
    matches: Mapping[Path, list[Path]],
    read_file: Callable[[Path], Annotation],
) -> DatasetIndex:
    """Index the directory `scan`, whose `files` each annotate one image, as `matches` says, and `read_file` parses."""
    diagnostics = Diagnostics()
    by_file = {}
    for file in show_progress(sorted(files), "Reading annotations", unit="file"):
        with diagnostics.collect_errors():
            by_file[file] = read_file(file)
    annotations: dict[Path, Annotation] = {}
    for image, matching in matches.items():
        with diagnostics.collect_errors():
            for file in filter(by_file.__contains__, matching):
                add_annotation(annotations, image, by_file[file])
    raise_if_errors(diagnostics.errors)
    if not (names := collect_class_names(by_file.values())):
        raise InputError(f"{scan.directory}: no annotation file has a box.")
    copies = {file for image, matching in matches.items() for file in matching if file != annotations[image].file}
    return DatasetIndex(
        names,
        scan.find_splits(annotations),
        SampleBuilder(names, annotations),
        find_label_file={image: annotation.file for image, annotation in annotations.items()}.get,
        list_label_files=lambda _: by_file.keys() - copies,
    )
