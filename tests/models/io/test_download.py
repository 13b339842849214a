"""Darknet's published weights by name, from a server on loopback."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

import cmbn
from cmbn.cfg import load_config
from cmbn.engine.training.setup.runtime import Runtime
from cmbn.models.io import download
from cmbn.models.io.darknet_weights import write_weights
from cmbn.models.io.weights_file import Header, WeightsFile

from helpers import build_initialized_network, get_shared_path

SERVED = Path("served/darknet_yolo_v4_pre")
CACHE = Path("torch/hub/cmbn")


@pytest.fixture(scope="module")
def tiny_weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "source.weights"
    write_weights(build_initialized_network(load_config("yolov4-tiny-cmbn.cfg")), Header(), path)
    return path


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    SERVED.mkdir(parents=True)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(download, "RELEASES_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_release_is_downloaded_once_with_cfg_and_names(tiny_weights):
    (SERVED / "yolov4-tiny.weights").symlink_to(tiny_weights)
    detector = cmbn.load("yolov4-tiny.weights", device="cpu")
    assert (detector.width, len(detector.names), detector.names[16]) == (416, 80, "dog")
    (SERVED / "yolov4-tiny.weights").unlink()
    assert cmbn.export_darknet("yolov4-tiny.weights")[0].read_bytes() == tiny_weights.read_bytes()


def test_fit_starts_from_released_backbone(tiny_weights, shapes_yaml, monkeypatch, capsys):
    backbone = WeightsFile(tiny_weights).read_first_layers(load_config("yolov4-tiny-cmbn.cfg"), 29)
    (SERVED / "yolov4-tiny.conv.29").write_bytes(backbone)
    monkeypatch.setattr(Runtime, "run_training", lambda *_: None)
    cmbn.fit(data=shapes_yaml, weights="yolov4-tiny.conv.29", img_size=64)
    assert "loaded 29 of 38 layers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "404"), (Header().to_bytes() + bytes(80), "received 100 bytes"), (b"<html>" * 9, "web page")],
    ids=["absent", "truncated", "html"],
)
def test_failed_download_caches_nothing(content, cause):
    if content:
        (SERVED / "yolov4-tiny.weights").write_bytes(content)
    with pytest.raises(cmbn.InputError, match=cause):
        cmbn.load("yolov4-tiny.weights")
    assert [path.name for path in CACHE.iterdir() if path.suffix != ".lock"] == []


def test_offline_message_names_a_path_that_works(server, tiny_weights):
    server.shutdown()
    server.server_close()
    with pytest.raises(cmbn.InputError, match=r"Download http://127.*_pre/yolov4-tiny.weights and save it") as caught:
        cmbn.load("yolov4-tiny.weights")
    Path(str(caught.value).rpartition(" as ")[2].removesuffix(".")).symlink_to(tiny_weights)
    assert cmbn.load("yolov4-tiny.weights", device="cpu").names[0] == "person"


def test_local_file_and_other_paths_are_not_downloaded():
    Path("yolov4.weights").touch()
    for path in ("yolov4.weights", "backup/yolov4-tiny.weights"):
        assert download.resolve_weights_path(path) == Path(path)


@pytest.mark.parametrize("name", ["yolov4.weights", "yolov4-tiny.weights"])
def test_release_decodes_as_darknet_cfg(name):
    release = download.RELEASES[name]
    expected = load_config(get_shared_path("darknet/cfg") / name.replace(".weights", ".cfg"))
    assert release.side == expected.net.width
    for pair in zip(load_config(release.cfg).heads.values(), expected.heads.values(), strict=True):
        assert len({(head.anchors, head.mask, head.scale_x_y) for head in pair}) == 1
    assert download.COCO_NAMES.split(",") == get_shared_path("darknet/trained/coco.names").read_text().splitlines()
