"""The pipeline of `detect.py`. Some threads read, one runs the network, and one draws and writes."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...utils.boxes import Floats
from ...utils.drawing import draw_detections
from ...utils.errors import InputError
from ...utils.files import increment_path
from ...utils.images import Image, write_image
from ...utils.logging import log_message, print_result, show_progress
from ...utils.signals import handle_stop_signals
from ...utils.threads import start_background_worker
from .dataset_writer import DatasetWriter, escape_reserved_names
from .detections import Classes, Detections, filter_classes, find_class_ids
from .detector import Detector
from .sources import Frame, count_frames, is_video
from .video import CODECS, Source, format_source, open_video_writer
from .writers import assign_image_ids, open_coco_json, open_darknet_json

WRITE_QUEUE_SIZE = 3  # frames


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    directory: Path
    save_images: bool = True
    hide_labels: bool = False
    save_labels: bool = False
    save_crops: bool = False
    classes: Classes = None
    json: Path | None = None
    coco_json: Path | None = None


def assign_stems(output_names: Mapping[Source, Path]) -> dict[Source, str]:
    """Remove the suffix of each of `output_names`, unless that makes it equal to another name or to that of a frame."""
    stems = {source: name.with_suffix("").as_posix() for source, name in output_names.items()}
    counts = Counter(stems.values())
    counts.update(match[1] for stem in stems.values() if (match := re.fullmatch(r"(.*)-\d{6,}", stem)))
    return {source: stem if counts[stem] == 1 else output_names[source].as_posix() for source, stem in stems.items()}


def escape_file_name(name: str) -> str:
    """Percent-encode the characters of `name` that a file name cannot have on some system, and an outer dot."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*%]|^\.|[. ]$', lambda match: f"%{ord(match[0]):02X}", name)


class ResultWriter(ExitStack):
    """Writes the outputs of `options` for the sources in `output_names`. It replaces only the two JSON files."""

    def __init__(self, options: OutputOptions, output_names: Mapping[Source, Path], names: Sequence[str]) -> None:
        super().__init__()
        self.options = options
        self.names = names
        self.image_ids = dict(zip(output_names, assign_image_ids(list(output_names.values())), strict=True))
        self.dataset = DatasetWriter(options.directory, names) if options.save_labels else None
        if self.dataset:
            output_names = {source: escape_reserved_names(name) for source, name in output_names.items()}
        self.output_names = output_names
        self.stems = assign_stems(output_names)
        self.add_json = options.json and self.enter_context(open_darknet_json(options.json, names))
        self.add_coco = options.coco_json and self.enter_context(open_coco_json(options.coco_json, len(names)))
        self.video_stack = self.enter_context(ExitStack())
        self.video_source: Source | None = None
        self.write_video_frame: Callable[[Image], None]
        self.last_frame_number = 0

    def write_results(self, frame: Frame, rows: Floats) -> None:
        """Write all outputs for `frame` and its detections `rows`."""
        frame_suffix = "" if frame.number is None else f"-{frame.number:06d}"
        if self.add_json:
            self.add_json(format_source(frame.source), rows)
        if self.add_coco:
            image_size = frame.image.shape[1], frame.image.shape[0]
            self.add_coco(self.image_ids[frame.source] + frame_suffix, rows, image_size)
        if self.dataset:
            self.dataset.write_sample(frame, rows, self.stems[frame.source] + frame_suffix)
        if self.options.save_crops:
            self.write_crops(frame, rows, self.stems[frame.source] + frame_suffix)
        if self.options.save_images:
            self.write_annotated(
                frame, draw_detections(frame.image, rows, self.names, hide_labels=self.options.hide_labels)
            )

    def write_crops(self, frame: Frame, rows: Floats, stem: str) -> None:
        """Write each box of `rows` in `frame` to `crops/CLASS/`, under the relative path `stem` and its row number."""
        detections = Detections.from_rows(rows, frame.image, tuple(self.names))
        for number, (name, crop) in enumerate(zip(detections.names, detections.crop(frame.image), strict=True), 1):
            if crop.size:
                path = self.options.directory / "crops" / escape_file_name(name) / f"{stem}-{number}.jpg"
                write_image(increment_path(path), crop)

    def write_annotated(self, frame: Frame, image: Image) -> None:
        if frame.number is None or frame.fps is None:
            write_image(self.get_annotated_path(frame.source, (".jpg", ".jpeg", ".png")), image)
            return
        if frame.source != self.video_source:
            self.video_stack.close()
            path = self.get_annotated_path(frame.source, tuple(CODECS))
            self.write_video_frame = self.video_stack.enter_context(open_video_writer(path, frame.fps, image))
            self.video_source = frame.source
            self.last_frame_number = 0
        # Repeats replace dropped frames, to keep the duration. The limit stops a slow encoder from causing ever more.
        for _ in range(min(frame.number - self.last_frame_number, math.ceil(frame.fps))):
            self.write_video_frame(image)
        self.last_frame_number = frame.number

    def get_annotated_path(self, source: Source, suffixes: Sequence[str]) -> Path:
        """Return an unused output path for `source`. A suffix that is not in `suffixes` becomes the first of them."""
        name = self.output_names[source]
        return increment_path(
            self.options.directory / (name if name.suffix.lower() in suffixes else self.stems[source] + suffixes[0])
        )


def run_detection(
    detector: Detector, sources: Mapping[Source, Path], options: OutputOptions, conf: float, iou: float
) -> int:
    """Run `detector` at the thresholds `conf` and `iou` on `sources`, from `map_output_names`, and write the outputs.

    Returns the number of sources that failed. On Ctrl-C, the files are finalized before KeyboardInterrupt is raised.
    """
    class_ids = find_class_ids(options.classes, detector.names)
    frame_count = error_count = 0
    with (
        ResultWriter(options, sources, detector.names) as writer,
        start_background_worker(WRITE_QUEUE_SIZE) as submit_job,
        handle_stop_signals() as stop,
        closing(detector.predict_sources(sources, conf, iou)) as results,
    ):
        for result in show_progress(results, "Detecting", total=count_frames(sources), unit="image"):
            if isinstance(result, InputError):
                if len(sources) == 1 and not frame_count:
                    raise result
                log_message(f"error: {result}")
                error_count += 1
            else:
                frame, rows = result[0], filter_classes(result[1], class_ids)
                submit_job(partial(writer.write_results, frame, rows))
                frame_count += 1
                if frame.number is None:
                    counts = Counter(detector.names[int(class_id)] for class_id in rows[:, 5])
                    summary = ", ".join(f"{count} {name}" for name, count in counts.items())
                    print_result(f"{frame.source}: {summary or 'nothing found'}")
            if stop.is_set():
                break
    location = f" The results are in {options.directory}." * (
        options.save_images or options.save_labels or options.save_crops
    )
    total = f"{frame_count:,} {'frame' if any(map(is_video, sources)) else 'image'}{'s' * (frame_count != 1)}"
    log_message(f"{'Stopped after' if stop.is_set() else 'Processed'} {total}.{location}")
    if stop.is_set():
        raise KeyboardInterrupt
    return error_count
