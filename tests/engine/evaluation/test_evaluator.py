"""`evaluate`: class matching, exclusion of training images, and large inputs."""

import csv
import json
import shutil
import sys
from dataclasses import astuple
from html import unescape
from pathlib import Path

import cv2
import numpy as np
import pytest

import cmbn
from cmbn.__main__ import main

from helpers import RECORDED, get_shared_path, run_python

NAMES = ("circle", "square", "triangle")
FIT_OPTIONS = {"iterations": 1, "workers": 0, "precision": "fp32"}


def copy_shapes(trained, directory, names=NAMES, image_count=30):
    """Copy validation images into `directory`, labeled with indices into `names`."""
    Path(directory).mkdir()
    for image in sorted(trained.example.parent.glob("*.jpg"))[:image_count]:
        shutil.copy(image, directory)
        labels = next(path for path in trained.data.parent.rglob(f"{image.stem}.txt") if "val" in path.parts[-3:])
        rows = [line.split(maxsplit=1) for line in labels.read_text().splitlines()]
        lines = [f"{names.index(NAMES[int(index)])} {box}" for index, box in rows if NAMES[int(index)] in names]
        Path(directory, labels.name).write_text("\n".join(lines))


def write_yaml(names=NAMES, **splits):
    Path("data.yaml").write_text(json.dumps({"names": names, **splits}))
    return "data.yaml"


def load_detector(weights, **options):
    return cmbn.load(weights, precision="fp32", **options)


@pytest.mark.parametrize("names", [("triangle", "circle", "square"), ("triangle", "circle")])
def test_evaluate_matches_classes_by_name(trained, names):
    copy_shapes(trained, "set", names)
    detector = load_detector(trained.best)
    expected = {row.name: row for row in cmbn.evaluate(detector, trained.data).classes}
    assert cmbn.evaluate(detector, write_yaml(names, val="set")).classes == tuple(expected[name] for name in names)


def test_evaluate_rejects_ambiguous_classes(trained):
    copy_shapes(trained, "set")
    with pytest.raises(cmbn.InputError, match=r"matches 'box', 'wedge'.*are: 'square', 'triangle'.*--names"):
        cmbn.evaluate(load_detector(trained.best), write_yaml(("circle", "box", "wedge"), val="set"))


def test_evaluate_is_invariant_to_coco_category_order():
    source = get_shared_path("datasets/coco50")
    coco = json.loads((source / "annotations/instances_val2017.json").read_text())
    categories = sorted(coco["categories"], key=lambda category: category["name"])
    new_ids = {category["id"]: index for index, category in enumerate(categories, 1)}
    coco["categories"] = [category | {"id": new_ids[category["id"]]} for category in categories]
    coco["annotations"] = [box | {"category_id": new_ids[box["category_id"]]} for box in coco["annotations"]]
    Path("set/annotations").mkdir(parents=True)
    Path("set/annotations/instances_val2017.json").write_text(json.dumps(coco))
    Path("set/val2017").symlink_to(source / "val2017")
    models = get_shared_path("darknet/trained")
    scores = cmbn.evaluate(load_detector(models / "yolo-fastest-1.1.weights", names=models / "coco.names"), "set")
    assert (scores.images, scores.map50) == (50, pytest.approx(0.305, abs=1e-3))


@pytest.mark.parametrize("splits", [{"val": "set"}, {"train": "set"}, {"train": "set", "val": "set"}])
def test_evaluate_scores_only_held_out_images(trained, small_cfg, splits):
    copy_shapes(trained, "set")
    run = cmbn.fit(small_cfg, write_yaml(**splits), weights=trained.best, **FIT_OPTIONS)
    Path("set").rename("moved")
    data = write_yaml(**dict.fromkeys(splits, "moved"))
    for name, backend in (("best.pt", "onnxruntime"), ("best.weights", "torch"), ("last.pt", "torch")):
        scores = cmbn.evaluate(load_detector(run.folder / name, backend=backend), data)
        assert (scores.images, scores.map50) == (3, pytest.approx(run.map50, abs=1e-6))
    assert cmbn.evaluate(load_detector(trained.best), write_yaml(val="moved")).images == 30


def test_darknet_export_excludes_its_training_images(trained, small_cfg):
    copy_shapes(trained, "set")
    run = cmbn.fit(small_cfg, write_yaml(val="set"), **FIT_OPTIONS)
    assert cmbn.evaluate(load_detector(cmbn.export_darknet(run.best)[0]), "data.yaml").images == 3


def test_best_conf_has_the_highest_f1(trained):
    detector = load_detector(trained.best)
    best = cmbn.evaluate(detector, trained.data, conf="best")
    assert (best.conf, best.counts) == (best.best_conf, best.best_counts)
    for conf in (0.001, best.conf - 0.01, best.conf + 0.01, 0.9):
        assert cmbn.evaluate(detector, trained.data, conf=conf).counts.f1 <= best.counts.f1


@pytest.mark.parametrize("suffix", [".onnx", ".weights"])
def test_detect_uses_stored_threshold_of_export(trained, suffix):
    assert main(["export", "--weights", str(trained.best), "--out", f"x{suffix}"]) == 0
    flags = ["detect", "--weights", f"x{suffix}", "--source", str(trained.example.parent), "--no-pictures"]
    results = []
    for conf in ("best", str(load_detector(trained.best).best_conf)):
        assert main([*flags, "--conf", conf, "--json", "x.json"]) == 0
        results.append(Path("x.json").read_text())
    assert results[0] == results[1]


def test_conf_best_is_rejected_without_stored_threshold(shapes_yaml):
    with pytest.raises(cmbn.InputError, match="store no threshold"):
        cmbn.evaluate(load_detector(RECORDED / "format-1/best.pt"), shapes_yaml, conf="best")


def test_val_prints_precision_and_recall_with_their_thresholds(trained, capsys):
    flags = "--conf", "0.1", "--iou", "0.9", "--json", "x.json"
    assert main(["val", "--weights", str(trained.best), "--data", str(trained.data), *flags]) == 0
    scores = json.loads(Path("x.json").read_text())
    tp, fp, fn, _ = scores["counts"].values()
    printed = capsys.readouterr().out
    assert f"At --conf 0.1: precision {tp / (tp + fp):.3f}, recall {tp / (tp + fn):.3f}" in printed
    assert f"Best F1 at --conf {scores['best_conf']}:" in printed
    assert fp > cmbn.evaluate(load_detector(trained.best), trained.data, conf=0.1).counts.fp


def test_report_and_csv_keep_names_as_text(trained):
    names = ("=1+1", "<script>alert(1)</script>", 'é"><b>')
    copy_shapes(trained, "set", image_count=6)
    for path in list(Path("set").iterdir()):
        path.rename(path.with_name(f"=<u>{path.name}"))
    Path("x.names").write_text("\n".join(names), "utf-8")
    detector = load_detector(trained.best, names="x.names")
    scores = cmbn.evaluate(detector, write_yaml(names, val="set"), conf=0.02, out="out")
    html = Path("out/report.html").read_text("utf-8")
    assert not any(text in html for text in ("<u>", *names[1:]))
    assert all(text in unescape(html) for text in ("=<u>0000.jpg", *names))
    rows = list(csv.DictReader(Path("out/errors.csv").read_text("utf-8-sig").splitlines()))
    assert [sum(int(row[key]) for row in rows) for key in ("tp", "fp", "fn")] == list(astuple(scores.counts)[:3])
    assert {Path(row["image"]) for row in rows} == set(Path("set").absolute().glob("*.jpg"))
    assert any(names[0] in row["fp_classes"] for row in rows)
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())


def test_fit_removes_validation_images_from_training_split(trained, small_cfg, capsys):
    copy_shapes(trained, "all")
    copy_shapes(trained, "subset", image_count=8)
    run = cmbn.fit(small_cfg, write_yaml(train="all", val="subset"), **FIT_OPTIONS)
    assert "Training on 22 images and validating on 8" in capsys.readouterr().err
    assert cmbn.evaluate(load_detector(run.best), "data.yaml").images == 8


def test_evaluate_rejects_split_of_only_training_images(trained):
    directory = next(image.parent for image in trained.data.parent.rglob("*.jpg") if "train" in image.parts[-3:])
    with pytest.raises(cmbn.InputError, match="trained on all labeled images"):
        cmbn.evaluate(load_detector(trained.best), write_yaml(val=str(directory)))


@pytest.mark.parametrize(("box_count", "limit"), [(100, 100), (121, 242)])
def test_val_reports_raised_detection_limit(trained, capsys, box_count, limit):
    copy_shapes(trained, "set", image_count=1)
    rows = [f"0 {(index % 11 + 0.5) / 11} {(index // 11 + 0.5) / 11} 0.08 0.08" for index in range(box_count)]
    next(Path("set").glob("*.txt")).write_text("\n".join(rows))
    assert main(["val", "--weights", str(trained.best), "--data", write_yaml(val="set"), "--json", "x.json"]) == 0
    assert json.loads(Path("x.json").read_text())["coco_max_detections"] == limit
    assert (f"up to {limit} detections" in capsys.readouterr().out) == (limit > 100)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak RSS from /proc")
def test_val_on_50_megapixel_images_stays_within_1500_mb(trained):
    Path("set").mkdir()
    encoded = cv2.imencode(".jpg", np.zeros((6120, 8160, 3), np.uint8))[1].tobytes()
    for index in range(10):
        Path(f"set/{index}.jpg").write_bytes(encoded)
        Path(f"set/{index}.txt").write_text("0 0.5 0.5 0.2 0.2")
    script = "import sys, cmbn.val; assert cmbn.val.main() == 0; print(open('/proc/self/status').read())"
    flags = "--weights", trained.best, "--data", write_yaml(val="set"), "--img-size", 160, "--out", "plots"
    status = run_python("-c", script, *flags, "--device", "cpu", check=True).stdout
    peak_bytes = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    print(f"{peak_bytes / 1e9:.2f} GB")
    assert peak_bytes < 1.5e9
