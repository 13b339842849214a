"""Choosing the reader for a dataset. In a directory, the format that labels the most images is chosen."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import InputError
from ...utils.files import MAX_CONFIG_MB, StrPath, read_bytes
from ..dataset import DatasetIndex
from ..paths import parse_path
from ..splits import SPLIT_BY_SPELLING
from .coco import read_coco, read_coco_file, select_coco_files
from .cvat import read_cvat, read_cvat_file
from .darknet import read_darknet
from .directory import DirectoryScan, read_annotated_directory, read_yolo_directory
from .labelme import is_labelme_file, read_labelme_annotation
from .syntax import read_root_tag
from .voc import read_voc_annotation
from .yolo_labels import get_label_paths, has_yolo_rows
from .yolo_yaml import read_yolo_yaml

DESCRIPTOR_READERS = {".data": read_darknet, ".yaml": read_yolo_yaml, ".yml": read_yolo_yaml}
# Matches a top-level key without parsing, so that a descriptor with a syntax error is reported and not skipped.
KEY_PATTERN = r"""(?im)(^|[{{,])[ \t]{{0,8}}["']?({})["']?[ \t]*[:=]"""


class Candidate(NamedTuple):
    """A label format that has files in a directory."""

    name: str
    find_labeled_images: Callable[[], Collection[Path]]
    read_index: Callable[[], DatasetIndex]


def read_dataset_index(data: StrPath, *splits: str) -> DatasetIndex:
    """Index `data`, a dataset's file or directory. A COCO dataset takes its classes from the first of `splits`."""
    path = Path(data)
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"{path}: no such file or directory.")
    if path.is_dir():
        return read_directory(path, splits)
    if suffix == ".json":
        return read_coco([path.absolute()], splits)
    if suffix == ".xml" and read_root_tag(path) == "annotations":
        return read_cvat(DirectoryScan(path.parent), [path.absolute()])
    if suffix not in DESCRIPTOR_READERS:
        raise InputError(f"{path}: expected a directory, or a Darknet .data, YOLO .yaml, COCO .json or CVAT .xml file.")
    return DESCRIPTOR_READERS[suffix](path)


def read_directory(directory: Path, splits: Sequence[str]) -> DatasetIndex:
    configs = sorted(file for file in directory.glob("[!.]*") if file.suffix.lower() in DESCRIPTOR_READERS)
    descriptors = [file for file in configs if file.name in ("data.yaml", "obj.data") or is_descriptor(file)]
    if not (descriptors and any(map(has_yolo_rows, directory.glob("**/*.txt")))):
        scan = DirectoryScan(directory)
        candidates = list(find_candidates(scan, splits))
        if descriptors:  # Its labels are outside the directory, or it is left over from another export.
            candidates = [each for each in candidates if each.name != "YOLO" and count_labeled_images(each)]
        if candidates:
            return replace(read_best_candidate(candidates), all_images=scan.all_images)
    if len(descriptors) > 1:
        names = " and ".join(file.name for file in descriptors)
        raise InputError(f"{directory}: contains {names}. Pass the file that describes the dataset as --data.")
    if descriptors:
        return read_dataset_index(descriptors[0])
    raise InputError(
        f"{directory}: has no labels in a supported format: YOLO .txt files with a .data file, a YAML file or a "
        "classes.txt; VOC, LabelMe or CVAT XML; COCO or LabelMe JSON."
    )


def is_descriptor(file: Path) -> bool:
    """Return whether the `.data` or YAML `file` names splits and classes, unlike an environment or a model file."""
    with suppress(InputError):
        text = read_bytes(file, MAX_CONFIG_MB).decode("utf-8-sig", "replace").replace("\r", "\n")
        return all(
            re.search(KEY_PATTERN.format("|".join(keys)), text)
            for keys in (("names", "nc", "classes"), SPLIT_BY_SPELLING)
        )
    return False


def find_candidates(scan: DirectoryScan, splits: Sequence[str]) -> Iterator[Candidate]:
    """Yield the formats that have files in `scan`, in the order that breaks ties."""
    tags = {file: read_root_tag(file) for file in scan.files[".xml"]}
    voc_files = [file for file, tag in tags.items() if tag == "annotation"]
    labelme_files = list(filter(is_labelme_file, scan.files[".json"]))
    for name, files, suffix, read_file in (
        ("VOC", voc_files, ".xml", read_voc_annotation),
        ("LabelMe", labelme_files, ".json", read_labelme_annotation),
    ):
        if files:
            # Any file with the name of an image is read, so that a damaged one is an error and not a background image.
            matches = scan.match_label_files([file for file in scan.files[suffix] if tags.get(file) != "annotations"])
            all_files = {*files, *(file for group in matches.values() for file in group)}
            read_index = partial(read_annotated_directory, scan, all_files, matches, read_file)
            yield Candidate(name, partial(scan.match_label_files, files), read_index)

    def find_named_images(
        files: Sequence[Path], list_entries: Callable[[Path], Sequence[Sequence[object]]]
    ) -> set[Path]:
        names = {parse_path(str(entry[0])).name for file in files for entry in list_entries(file)}
        return {image for image in scan.images if image.name in names or image.stem in names}

    if coco_files := select_coco_files(scan.files[".json"]):
        find_images = partial(find_named_images, coco_files, lambda file: read_coco_file(file).images)
        yield Candidate("COCO", find_images, partial(read_coco, coco_files, splits, scan.directory))
    if cvat_files := [file for file, tag in tags.items() if tag == "annotations"]:
        find_images = partial(find_named_images, cvat_files, lambda file: read_cvat_file(file)[1])
        yield Candidate("CVAT", find_images, partial(read_cvat, scan, cvat_files))

    text_files = set(scan.files[".txt"])
    labels = {image: path for image in scan.images for path in get_label_paths(image) if path in text_files}
    # The `labels` directory of a dataset given by its `images` directory is outside the scan.
    labels = labels or {image: path for image in scan.images for path in get_label_paths(image)[1:] if path.is_file()}
    if labels:
        yield Candidate(
            "YOLO",
            lambda: {image for image, file in labels.items() if has_yolo_rows(file)},
            partial(read_yolo_directory, scan, labels),
        )


def count_labeled_images(candidate: Candidate) -> int:
    with suppress(InputError):
        return len(candidate.find_labeled_images())
    return 0


def read_best_candidate(candidates: Sequence[Candidate]) -> DatasetIndex:
    """Read the candidate that labels the most images. Images that only another one labels are excluded."""
    if len(candidates) == 1:
        return candidates[0].read_index()
    labeled = {}
    warnings = []
    for candidate in candidates:
        try:
            labeled[candidate] = candidate.find_labeled_images()
        except InputError as error:
            warnings.append(f"The {candidate.name} labels are not used: {str(error).splitlines()[0]}")
    best = max(labeled, key=lambda candidate: len(labeled[candidate]), default=candidates[0])
    excluded = {
        image: f"has only {candidate.name} labels, but the dataset is read as {best.name}, so it is not used."
        for candidate, images in labeled.items()
        for image in images
        if image not in labeled[best]
    }
    warnings += [f"{image}: {reason}" for image, reason in excluded.items()]
    return replace(best.read_index(), excluded=excluded.keys(), warnings=warnings)
