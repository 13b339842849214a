"""Reading of video files, streams and cameras, and writing of video files."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self, cast

import cv2

from ...utils.errors import InputError
from ...utils.images import Image
from ...utils.threads import iter_latest_items, prefetch_items

Source = Path | str | int  # a file, a stream URL or a camera index

CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".m4v": "mp4v", ".avi": "MJPG"}
VIDEO_SUFFIXES = frozenset({*CODECS, ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".ts", ".mts", ".3gp", ".gif"})
DEFAULT_FPS = 25.0  # for a source that states none
MAX_MPEG4_TIME_SCALE = 65535
STREAM_TIMEOUT_SECONDS = 30
PREFETCH_COUNT = 3

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # FFmpeg's log would obscure the error message.


def format_source(source: Source) -> str:
    """Format `source` for messages and results. A URL is stripped of its credentials and query."""
    if isinstance(source, str):
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", source)
    return f"camera {source}" if isinstance(source, int) else str(source)


def open_capture(source: Source) -> cv2.VideoCapture:
    """Open `source` in OpenCV, with a timeout if it is a URL."""
    if isinstance(source, str):
        timeout = round(1000 * STREAM_TIMEOUT_SECONDS)
        options = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout, cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout]
        return cv2.VideoCapture(source, cv2.CAP_FFMPEG, options)
    # In a relative path, FFmpeg parses the text before a colon as a protocol.
    return cv2.VideoCapture(source if isinstance(source, int) else str(source.absolute()))


def get_frame_count(capture: cv2.VideoCapture) -> int:
    """Return the frame count that the container of `capture` states, or 0 if it states none."""
    count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
    return int(count) if 0 < count < math.inf else 0


class Video:
    """Iterates over (frame number from 1, image), decoded in another thread.

    A live source, which is a camera or a stream of unknown length, yields only its newest frame each time.
    After the last frame, a source that was truncated, stalled or disconnected raises InputError.
    """

    def __init__(self, source: Source) -> None:
        if isinstance(source, Path) and not source.exists():
            raise InputError(f"{source}: no such file.")
        self.source = source
        self.timed_out = False
        with self.detect_timeout():
            self.capture = open_capture(source)
        if (first_frame := self.read_frame()) is None:
            if isinstance(source, Path):
                raise InputError(f"{source}: not a video, or truncated before its index.")
            raise InputError(f"{format_source(source)}: no frame was received. Check that it is connected and running.")
        self.first_frame = first_frame
        fps = self.capture.get(cv2.CAP_PROP_FPS)
        self.fps = fps if 0 < fps < 1000 else DEFAULT_FPS
        self.frame_count = 0 if isinstance(source, int) else get_frame_count(self.capture)
        self.is_live = not (isinstance(source, Path) or self.frame_count)
        frames = self.decode_frames()
        self.frames = iter_latest_items(frames) if self.is_live else prefetch_items(frames, PREFETCH_COUNT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.frames.close()  # joins the thread that reads from the capture
        self.capture.release()

    def __iter__(self) -> Iterator[tuple[int, Image]]:
        return self.frames

    @contextmanager
    def detect_timeout(self) -> Iterator[None]:
        """OpenCV reports a timeout as the end of the stream, so only the duration of the call distinguishes them."""
        start_time = time.monotonic()
        yield
        self.timed_out |= isinstance(self.source, str) and time.monotonic() - start_time > 0.9 * STREAM_TIMEOUT_SECONDS

    def read_frame(self) -> Image | None:
        with self.detect_timeout():
            success, image = self.capture.read()
        return cast(Image, image) if success else None

    def decode_frames(self) -> Iterator[tuple[int, Image]]:
        image: Image | None = self.first_frame
        count = 0
        seconds = 0.0
        while image is not None:
            count += 1
            seconds = self.capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            yield count, image
            image = self.read_frame()
        # Some containers estimate the frame count from the duration, which audio or a variable frame rate extends.
        tolerance = min(self.fps, 0.1 * self.frame_count) + 1
        if self.timed_out:
            cause = f"stalled stream: no data for {STREAM_TIMEOUT_SECONDS} s after {count:,} frames"
        elif isinstance(self.source, int):
            cause = f"disconnected after {count:,} frames"
        elif max(count, seconds * self.fps) < self.frame_count - tolerance:
            cause = f"truncated video: decoded {count:,} of {self.frame_count:,} frames"
        else:
            return
        raise InputError(f"{format_source(self.source)}: {cause}. The results up to that frame were written.")


@contextmanager
def open_video_writer(path: Path, fps: float, example: Image) -> Iterator[Callable[[Image], None]]:
    """Yield a function that appends a frame of the size of `example` to `path`, which is finalized on any exit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = CODECS[path.suffix.lower()]
    if codec == "mp4v":  # OpenCV derives the time scale from the decimal digits: 119.947 needs 119,947.
        fps = round(fps, int(math.log10(MAX_MPEG4_TIME_SCALE / fps)))
    writer = cv2.VideoWriter(str(path.absolute()), cv2.VideoWriter.fourcc(*codec), fps, example.shape[1::-1])
    error = InputError(f"{path}: the video could not be written completely. Check the free space and the permissions.")
    frame_count = 0

    def write_frame(image: Image) -> None:
        nonlocal frame_count
        frame_count += 1
        if not writer.write(image):
            raise error

    if not writer.isOpened():
        raise error
    try:
        yield write_frame
    finally:
        writer.release()
    # OpenCV does not report a failure to flush its buffer or to write the index.
    if count_packets(path) < frame_count:
        raise error


def count_packets(path: Path) -> int:
    """Return the number of frames that the file `path` contains, without decoding them."""
    capture = open_capture(path)
    capture.set(cv2.CAP_PROP_FORMAT, -1)
    return sum(iter(capture.grab, False))
