"""Video files, streams and cameras. The streams come from a loopback server, and the cameras are mocks."""

import itertools
import json
import os
import signal
import threading
import tracemalloc
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest

import cmbn
from cmbn.data.reader import read_dataset
from cmbn.engine.inference.detector import Detector

from helpers import RECORDED


def encode_number(number):
    """Return a frame that shows `number` in binary, as a row of black and gray bars."""
    bits = np.uint8([(number >> bit) % 2 * 60 for bit in range(12)])
    return np.tile(bits.repeat(16)[None, :, None], (64, 1, 3))


def decode_number(frame):
    return int((np.median(frame[..., 1].reshape(64, 12, 16), (0, 2)) > 30) @ 2 ** np.arange(12))


def write_video(name, count, fps=29.97):
    codec = cv2.VideoWriter.fourcc(*("MJPG" if name.endswith("avi") else "mp4v"))
    writer = cv2.VideoWriter(str(Path(name).absolute()), codec, fps, (192, 64))
    for number in range(count):
        writer.write(encode_number(number))
    writer.release()


def read_video(name):
    """Return the number that each frame shows, and the frame rate."""
    capture = cv2.VideoCapture(str(Path(name).absolute()))
    numbers = []
    while (frame := capture.read()[1]) is not None:
        numbers.append(decode_number(frame))
    return numbers, capture.get(cv2.CAP_PROP_FPS)


@pytest.fixture
def run_detect(run_detect):
    """Without detections, whose boxes would cover the frame numbers."""
    return lambda *arguments: run_detect("--conf", 1, "--out", "out", *arguments)


@pytest.mark.parametrize("count", [160, pytest.param(3000, marks=pytest.mark.slow)])
def test_detect_video_keeps_frames_in_constant_memory(run_detect, count):
    peaks = []
    for name, length in (("warm-up.mp4", 5), ("short.mp4", count // 4), ("long.mp4", count)):
        write_video(name, length)
        tracemalloc.start()
        assert run_detect("--source", name, "--json", f"{name}.json") == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert read_video("out/long.mp4") == (list(range(count)), pytest.approx(29.97, abs=0.01))
    assert len(json.loads(Path("long.mp4.json").read_text())) == count
    assert peaks[2] < peaks[1] + 300_000  # less than nine frames


@pytest.mark.parametrize(("fps", "tolerance"), [(119.947, 0.005), (65.537, 0.005), (655.37, 0.05), (23.976, 1e-4)])
def test_detect_video_keeps_frame_rate(run_detect, fps, tolerance):
    write_video("in.avi", 5, fps)
    Path("in.avi").rename("in.mp4")  # OpenCV cannot write these rates as MPEG-4, and detects the container by content.
    assert run_detect("--source", "in.mp4") == 0
    assert read_video("out/in.mp4") == (list(range(5)), pytest.approx(fps, abs=tolerance))


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no colon in a file name")
def test_detect_video_with_colon_in_path(run_detect):
    write_video("2027-01-07T10:30.mp4", 5)
    assert run_detect("--source", "./2027-01-07T10:30.mp4", "--out", "run:1") == 0
    assert read_video("run:1/2027-01-07T10:30.mp4")[0] == list(range(5))


def test_detect_videos_with_same_name_stay_apart(run_detect):
    for directory, count in (("day1", 2), ("day2", 3)):
        Path(directory).mkdir()
        write_video(f"{directory}/a.mp4", count)
    assert run_detect("--source", "day1", "day2") == 0
    assert [read_video(f"out/{directory}/a.mp4")[0] for directory in ("day1", "day2")] == [[0, 1], [0, 1, 2]]


def test_save_labels_writes_unannotated_video_frames(run_detect):
    write_video("a.mp4", 3)
    assert run_detect("--source", "a.mp4", "--save-labels", "--conf", 0) == 0
    images = sorted(sample.image for split in read_dataset("out").splits.values() for sample in split)
    assert [image.name for image in images] == ["a-000001.jpg", "a-000002.jpg", "a-000003.jpg"]
    assert max(cv2.absdiff(cv2.imread(str(image)), encode_number(n)).max() for n, image in enumerate(images)) < 15


def test_detect_truncated_video_keeps_decoded_frames(run_detect, capsys):
    write_video("in.avi", 200)
    os.truncate("in.avi", Path("in.avi").stat().st_size // 2)
    assert run_detect("--source", "in.avi") == 1
    numbers, _ = read_video("out/in.avi")
    assert numbers[:80] == list(range(80))
    assert f"decoded {len(numbers)} of 200 frames" in capsys.readouterr().err


def test_detect_rejects_video_without_index(run_detect, capsys):
    write_video("in.mp4", 200)
    os.truncate("in.mp4", Path("in.mp4").stat().st_size // 2)
    assert run_detect("--source", "in.mp4") == 2
    assert "truncated before its index" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["mp4", "avi", "mkv"])
def test_detect_video_on_full_disk_exits_2(run_detect, suffix, capsys):
    resource = pytest.importorskip("resource")
    write_video(name := f"in.{suffix}", 100)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path(name).stat().st_size // 2, limits[1]))
    try:
        status = run_detect("--source", name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "could not be written completely" in capsys.readouterr().err


@pytest.fixture
def server_url():
    """Serves `/ended` and `/stalled` as MJPEG streams of 60 frames, and other paths as files."""
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            if (path := Path(self.path[1:])).is_file():
                body = path.read_bytes()
                self.send_header("Content-Length", len(body))
            else:
                frames = (cv2.imencode(".jpg", encode_number(number))[1].tobytes() for number in range(60))
                header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
                body = b"".join(header % len(frame) + frame + b"\r\n" for frame in frames)
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body)
            if self.path == "/stalled":
                finished.wait()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        finished.set()
        server.shutdown()


def test_detect_stalled_stream_exits_1(run_detect, server_url, monkeypatch, capsys):
    monkeypatch.setattr("cmbn.engine.inference.video.STREAM_TIMEOUT_SECONDS", 1)
    assert run_detect("--source", f"{server_url}/stalled") == 1
    assert "stalled stream: no data for 1 s after 60 frames" in capsys.readouterr().err
    assert read_video("out/stream.mp4")[0][-1] == 59


def test_detect_ended_stream_exits_0(run_detect, server_url):
    assert run_detect("--source", f"{server_url}/ended") == 0
    assert read_video("out/stream.mp4")[0][-1] == 59


def test_detect_file_over_http_drops_no_frames(run_detect, server_url):
    write_video("in.avi", 40)
    assert run_detect("--source", f"{server_url}/in.avi") == 0
    assert read_video("out/stream.mp4")[0] == list(range(40))


class MockCamera:
    """Delivers one frame at first, and then those that `advance_clock` releases. It disconnects after `length`."""

    def __init__(self, length):
        self.length = length
        self.read_count = 0
        self.available_count = 1
        self.condition = threading.Condition()

    def advance_clock(self, frame_count):
        """Release `frame_count` frames, and wait until the reader has taken them and requests the next."""
        with self.condition:
            self.available_count += frame_count
            self.condition.notify_all()
            assert self.condition.wait_for(lambda: self.read_count > min(self.available_count, self.length), 20)

    def read(self):
        with self.condition:
            self.read_count += 1
            self.condition.notify_all()
            self.condition.wait_for(
                lambda: self.read_count <= self.available_count or self.read_count > self.length, 20
            )
        return self.read_count <= self.length, encode_number(self.read_count - 1)

    def get(self, key):
        return 0

    def release(self):
        pass


def install_camera(monkeypatch, length, frames_per_detection, callback=lambda: None):
    """Make camera 0 a mock that delivers `frames_per_detection` frames during each run of the network."""
    camera = MockCamera(length)

    def predict_rows(*arguments, original=Detector.predict_rows):
        camera.advance_clock(frames_per_detection)
        callback()
        return original(*arguments)

    monkeypatch.setattr(Detector, "predict_rows", predict_rows)
    monkeypatch.setattr(
        cv2, "VideoCapture", lambda source, original=cv2.VideoCapture: camera if source == 0 else original(source)
    )


def test_stream_camera_yields_newest_frame(monkeypatch):
    install_camera(monkeypatch, length=31, frames_per_detection=10)
    stream = cmbn.load(RECORDED / "format-1/best.pt").stream(0)
    frames = [next(stream)[0] for _ in range(4)]
    assert [(frame.number, decode_number(frame.image)) for frame in frames] == [(1, 0), (11, 10), (21, 20), (31, 30)]
    with pytest.raises(cmbn.InputError, match="camera 0: disconnected after 31 frames"):
        next(stream)


def test_detect_camera_recording_keeps_duration(run_detect, monkeypatch):
    install_camera(monkeypatch, length=10, frames_per_detection=3)
    assert run_detect("--source", 0) == 1
    assert read_video("out/camera-0.mp4")[0] == [0, 3, 3, 3, 6, 6, 6, 9, 9, 9]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_detect_camera_finalizes_outputs_on_signal(run_detect, monkeypatch, capsys, number):
    calls = itertools.count(1)
    install_camera(monkeypatch, 31, 1, lambda: next(calls) == 30 and signal.raise_signal(number))
    assert run_detect("--source", 0, "--json", "x.json") == 130
    assert read_video("out/camera-0.mp4")[0] == list(range(30))
    assert len(json.loads(Path("x.json").read_text())) == 30
    assert "Stopped after 30" in capsys.readouterr().err


def test_stream_numbers_video_frames():
    write_video("x.avi", 3)
    cv2.imwrite("x.png", encode_number(7))
    stream = cmbn.load(RECORDED / "format-1/best.pt").stream("x.png", "x.avi")
    assert [(frame.number, decode_number(frame.image)) for frame, _ in stream] == [(None, 7), (1, 0), (2, 1), (3, 2)]
