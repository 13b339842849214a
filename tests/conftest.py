import json
import os

import pytest
import torch

import cmbn
from cmbn.data import synthetic

from helpers import SMALL_CFG, get_shared_path
from mock_graphs import install_mock_graphs

# Triton reads this when it is imported.
os.environ["TRITON_INTERPRET"] = str(int(not torch.cuda.is_available()))


@pytest.fixture(scope="session")
def shapes_yaml(tmp_path_factory):
    return synthetic.generate_dataset(tmp_path_factory.mktemp("shapes"), 64, {"train": 200, "val": 30}, seed=0)


@pytest.fixture(scope="session")
def small_cfg(tmp_path_factory):
    path = tmp_path_factory.mktemp("cfg") / "small.cfg"
    path.write_text(SMALL_CFG)
    return path


@pytest.fixture(scope="session")
def trained(small_cfg, shapes_yaml, tmp_path_factory):
    """A run of the small network that is long enough to find shapes."""
    out = tmp_path_factory.mktemp("run")
    return cmbn.fit(small_cfg, shapes_yaml, out=out, iterations=800, device="cpu", precision="fp32", workers=0)


@pytest.fixture(scope="session")
def coco50_data(tmp_path_factory):
    """coco50 in Darknet's layout and order, without its crowd boxes, as it was for the recordings."""
    directory, source = tmp_path_factory.mktemp("coco50"), get_shared_path("datasets/coco50")
    coco = json.loads((source / "annotations/instances_val2017.json").read_text())
    classes = sorted(category["id"] for category in coco["categories"])
    (directory / "val2017").mkdir()
    for image in coco["images"]:
        (path := directory / "val2017" / image["file_name"]).symlink_to(source / "val2017" / image["file_name"])
        lines = []
        for box in (box for box in coco["annotations"] if box["image_id"] == image["id"] and not box["iscrowd"]):
            (x, y, w, h), width, height = box["bbox"], image["width"], image["height"]
            row = classes.index(box["category_id"]), (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
            lines.append(" ".join(map(str, row)))
        path.with_suffix(".txt").write_text("\n".join(lines))
    (directory / "valid.txt").write_text("\n".join(sorted(f"val2017/{image['file_name']}" for image in coco["images"])))
    names = get_shared_path("darknet/trained/coco.names")
    (directory / "coco.data").write_text(f"classes=80\ntrain=gone.txt\nvalid=valid.txt\nnames={names}\neval=coco\n")
    return directory / "coco.data"


@pytest.fixture(params=["cpu", "cuda"])
def graph_device(request, monkeypatch):
    """A device that replays graphs. On the CPU, a recording of the operations stands in for them."""
    if request.param == "cpu":
        install_mock_graphs(monkeypatch)
    elif not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device(request.param)


@pytest.fixture
def no_freeze_delay(monkeypatch):
    """So that a run of 20 small batches reaches its last phase."""
    monkeypatch.setattr("cmbn.engine.optim.schedule.RUNNING_STATISTICS_IMAGE_COUNT", 0)


@pytest.fixture(autouse=True)
def use_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
