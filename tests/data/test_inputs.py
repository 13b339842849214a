"""Behavior common to all formats: identical samples, fuzzed files, limits and `cmbn check`."""

import json
import random
import resource
import shutil
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest

import cmbn
from cmbn.__main__ import main
from cmbn.data.augment import Augmentation
from cmbn.data.reader import read_dataset
from cmbn.engine.evaluation.metrics import match_for_confusion_matrix
from cmbn.models.io.checkpoint import read_model
from cmbn.utils.drawing import render_text
from cmbn.utils.fonts import find_font
from cmbn.utils.images import read_image

from dataset_files import write_file
from helpers import SMALL_CFG, get_shared_path, read_results, run_python

NAMES = ("=1+1", 'a "b", $x^$', "鱼")


@pytest.fixture
def formats():
    """One dataset, as Darknet, YOLO YAML, a bare directory, COCO, and VOC in three layouts."""
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        coco = {
            "images": [],
            "annotations": [],
            "categories": [{"id": 3 * n + 1, "name": x} for n, x in enumerate(NAMES)],
        }
        for index in range(4):
            (width, height), stem = rng.integers(60, 90, 2).tolist(), f"{split} {index}.x"
            boxes = np.column_stack((range(index), rng.integers(5, 30, (index, 4)))).astype(int).tolist()
            rows = [
                f"{c} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n"
                for c, x, y, w, h in boxes
            ]
            objects = "".join(
                f"<object><name>{NAMES[c]}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
                f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
                for c, x, y, w, h in boxes
            )
            xml = f"<annotation><size><width>{width}</width><height>{height}</height></size>{objects}</annotation>"
            coco["images"].append({"id": index, "file_name": f"{stem}.png", "width": width, "height": height})
            coco["annotations"] += [{"image_id": index, "category_id": 3 * c + 1, "bbox": box} for c, *box in boxes]
            for directory in ("darknet/obj", f"yolo/labels/{split}"):
                write_file(f"{directory}/{stem}.txt", "".join(rows))
            for directory in ("voc/Annotations", f"beside/{split}", f"parallel/{split}/annotations"):
                write_file(f"{directory}/{stem}.xml", xml)
            pixels = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
            for directory in (
                "darknet/obj",
                f"yolo/images/{split}",
                f"coco/{split}",
                "voc/JPEGImages",
                f"beside/{split}",
                f"parallel/{split}/images",
            ):
                Path(directory).mkdir(parents=True, exist_ok=True)
                cv2.imwrite(f"{directory}/{stem}.png", pixels)
        write_file(f"coco/annotations/instances_{split}.json", json.dumps(coco))
        write_file(f"darknet/{split}.txt", "".join(f"obj/{split} {n}.x.png\n" for n in range(4)))
        write_file(f"voc/ImageSets/Main/{split}.txt", "".join(f"{split} {n}.x\n" for n in range(4)))
    write_file("darknet/obj.names", "\n".join(NAMES))
    write_file("darknet/obj.data", "classes=3\ntrain=train.txt\nvalid=val.txt\nnames=obj.names")
    write_file("yolo/data.yaml", f"train: images/train\nval: images/val\nnames: {json.dumps(NAMES)}")
    shutil.copytree("yolo", "bare", ignore=shutil.ignore_patterns("*.yaml"))
    write_file("bare/classes.txt", "\n".join(NAMES))
    write_file("bare/notes.json", "{}")
    return "darknet", "yolo", "bare", "coco", "voc", "beside", "parallel"


def test_read_dataset_gives_identical_samples_in_every_format(formats):
    def read_samples(directory):
        dataset = read_dataset(directory)
        return dataset.names, [
            (k, s.image.name, s.labels.tobytes()) for k, split_samples in dataset.splits.items() for s in split_samples
        ]

    assert (read_samples("darknet")[0], len(read_samples("darknet")[1])) == (NAMES, 8)
    assert [directory for directory in formats if read_samples(directory) != read_samples("darknet")] == []


def test_read_directory_needs_only_a_class_list(formats, small_cfg, monkeypatch):
    monkeypatch.chdir("darknet/obj")
    with pytest.raises(cmbn.InputError, match=r"Add a classes\.txt"):
        read_dataset(".")
    write_file("classes.txt", "\n".join(NAMES))
    cmbn.fit(small_cfg, ".", iterations=1, workers=0)  # Its plots and names must not be read as data.
    assert [len(each.labels) > 0 for each in read_dataset(".", "val").splits["val"]].count(True) == 1
    write_file("runs/other/model.names", "cat")
    assert (read_dataset(".").names, len(read_dataset(".").splits["train"])) == (NAMES, 8)
    write_file("obj.names", "cat")
    with pytest.raises(cmbn.InputError, match="list different classes"):
        read_dataset(".")


@pytest.mark.parametrize("name", ["aquarium", "bccd", "coco50"])
def test_fit_trains_on_public_datasets_without_modifying_them(name, small_cfg):
    before = sorted((data := get_shared_path(f"datasets/{name}")).rglob("*"))
    assert float(read_results(cmbn.fit(small_cfg, data, iterations=1, workers=0).folder)[0]["loss"]) > 0
    assert sorted(data.rglob("*")) == before


def corrupt_bytes(content, rng):
    content = bytearray(content)
    replacements = [bytes([each]) for each in b'0123456789-.,=[]{}<>/"#:&*\n\0\xff '] + [
        b"",
        b"9" * 30,
        b"1e999",
        b"null",
    ]
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) or 1)
        content[start : start + rng.choice((0, 1, 1, 8, 10**6 * (rng.random() < 0.2)))] = rng.choice(replacements)
    return content


@pytest.mark.parametrize(
    "file",
    [
        "darknet/obj.data",
        "darknet/obj.names",
        "darknet/train.txt",
        "darknet/obj/train 3.x.txt",
        "yolo/data.yaml",
        "voc/Annotations/train 3.x.xml",
        "voc/ImageSets/Main/val.txt",
        "coco/annotations/instances_train.json",
    ],
)
def test_read_dataset_raises_only_input_error_when_fuzzed(formats, file):
    rng = random.Random(0)
    original = Path(file).read_bytes()
    rejected_count = 0
    for _ in range(250):
        Path(file).write_bytes(corrupt_bytes(original, rng))
        try:
            dataset = read_dataset(Path(file).parts[0], "train", "val", decode=False)
        except cmbn.InputError:
            rejected_count += 1
            continue
        labels = np.concatenate(
            [sample.labels for split_samples in dataset.splits.values() for sample in split_samples]
        )
        assert set(labels[:, 0]) <= set(range(len(dataset.names)))
        assert ((labels[:, 1:] > 0) & (labels[:, 1:] <= 1)).all()
    assert 0 < rejected_count < 250


@pytest.mark.parametrize("name", ["best.weights", "best.pt"])
def test_read_model_raises_only_input_error_when_fuzzed(trained, name):
    rng = random.Random(0)
    original = (trained.folder / name).read_bytes()
    rejected_count = 0
    expected = read_model(trained.best).network.state_dict()
    for _ in range(150):
        cut = rng.choice((30, 3000, len(original)))
        Path(name).write_bytes(corrupt_bytes(original[:cut], rng) + original[cut:])
        try:
            state = read_model(name, trained.folder / "model.cfg").network.state_dict()
        except cmbn.InputError:
            rejected_count += 1
            continue
        assert all(value.isfinite().all() for value in state.values())
        if name == "best.pt":  # Unlike Darknet's format, it has checksums.
            assert all(value.equal(expected[key]) for key, value in state.items())
    assert rejected_count > 50


def make_png_header(side):
    chunk = lambda body: struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))  # noqa: E731
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(999))) + chunk(b"IEND")


XML_ENTITIES = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 12))
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 10}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("x.cfg", lambda: SMALL_CFG + "[maxpool]\n" * 5000, "The limit is 5,000"),
        ("x.cfg", lambda: SMALL_CFG + "#" * 2**20, "is 1 MB"),
        ("x.cfg", lambda: SMALL_CFG + "".join(f"key{n}=1\n" for n in range(80_000)), "unknown key"),
        ("x.cfg", lambda: SMALL_CFG.replace("filters=32", "filters=99999"), "The limit is 2,000,000,000"),
        ("x.cfg", lambda: SMALL_CFG + "[upsample]\nstride=99999", "values for each image"),
        ("x.cfg", lambda: SMALL_CFG.replace("width=64", "width=9000"), "8,192 or less"),
        ("x.cfg", lambda: SMALL_CFG.replace("batch=4", "batch=99999999999"), "65,536 or less"),
        ("yolo/data.yaml", lambda: ALIASES + "train: images/train\nnames: *a29", "one line of text"),
        ("yolo/data.yaml", lambda: "[" * 10**6, "invalid YAML"),
        ("yolo/data.yaml", lambda: "train: images/train\nnc: 100001", "100,000 or less"),
        ("yolo/labels/val/val 1.x.txt", lambda: "0 .5 .5 .1 .1\n" * 10**6, "is 8 MB"),
        ("yolo/images/val/val 1.x.png", lambda: make_png_header(16_000), "more pixels than the limit"),
        (
            "voc/Annotations/val 1.x.xml",
            lambda: f'<!DOCTYPE a [<!ENTITY e0 "x">{XML_ENTITIES}]><annotation>&e11;</annotation>',
            "invalid XML",
        ),
        ("voc/Annotations/val 1.x.xml", lambda: "<a>" * 10**6, "invalid XML"),
        ("coco/annotations/instances_val.json", lambda: "[" * 10**6, "nested too deeply"),
        ("coco/annotations/instances_val.json", lambda: 2049 << 20, "is 2048 MB"),
        ("darknet/val.txt", lambda: 257 << 20, "is 256 MB"),
    ],
)
def test_cli_rejects_oversized_input_within_resource_limits(formats, file, content, message):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    with Path(file).open("wb") as stream:
        content = content()
        if isinstance(content, int):
            stream.truncate(content)
        else:
            stream.write(content.encode() if isinstance(content, str) else content)
    arguments = ("info", "--cfg", file) if file == "x.cfg" else ("check", "--data", Path(file).parts[0])
    process = run_python("-m", "cmbn", *arguments, preexec_fn=set_resource_limits)
    assert (process.returncode, message in process.stderr) == (2, True), process.stderr[-1000:]


@pytest.mark.parametrize("shape", [(1, 1), (5800, 8700)])
def test_preprocessing_handles_extreme_image_sizes(trained, shape):
    cv2.imwrite("x.jpg", np.full((*shape, 3), 90, np.uint8))
    sample, canvas = (
        cmbn.data.dataset.Sample(Path("x.jpg"), np.float32([[0, 0.5, 0.5, 1, 1]])),
        np.empty((64, 64, 3), np.uint8),
    )
    assert (
        Augmentation().augment_sample(canvas, sample, [], np.random.default_rng(0)).tolist() == sample.labels.tolist()
    )
    assert np.abs(canvas.astype(int) - 90).max() <= 1
    assert float((cmbn.load(trained.best).preprocessor(read_image(sample.image)) * 255 - 90).abs().max()) <= 1


def test_check_reports_counts_warnings_and_plots(formats, capsys):
    shutil.copy("yolo/images/train/train 1.x.png", "yolo/images/val/copy.png")
    write_file("yolo/labels/val/val 3.x.txt", "")
    before = sorted(Path("yolo").rglob("*"))
    assert main(["check", "--data", "yolo", "--img-size", "32"]) == 0
    stdout = capsys.readouterr().out
    assert [line.split()[-4:] for line in stdout.splitlines()[2:6]] == [
        list(n) for n in ("3322", "2211", "1100", "4653")
    ]
    assert all(name in stdout for name in NAMES)
    for warning in ("share 1 images", "copy.png", "val split has no boxes of 鱼", "anchors fit badly"):
        assert warning in stdout
    assert {path.name for path in Path("runs/check").iterdir()} == {"labelled.jpg", "augmented.jpg", "sizes.png"}
    assert sorted(Path("yolo").rglob("*")) == before


def test_check_lists_cfg_and_dataset_errors_together(formats, capsys):
    write_file("x.cfg", SMALL_CFG.replace("mish", "mihs"))
    write_file("darknet/val.txt", "obj/gone.png")
    write_file("darknet/obj/train 1.x.txt", "7 .5 .5 .1 .1")
    write_file("darknet/obj/train 2.x.png", "")
    assert main(["check", "--data", "darknet", "--cfg", "x.cfg"]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 4


def test_fit_and_val_accept_any_class_name(formats, small_cfg, capsys):
    shutil.copy("yolo/images/train/train 1.x.png", "yolo/images/val/copy.png")
    run = cmbn.fit(small_cfg, "yolo", iterations=2, workers=0)
    assert "train 1.x.png: is excluded from training" in capsys.readouterr().err
    assert main(["val", "--weights", str(run.best), "--data", "coco", "--out", "plots"]) == 0
    assert all(cv2.imread(str(path)).std() > 0 for path in Path("plots").glob("*g"))
    assert len(list(Path("plots").iterdir())) == 5


def test_render_text_falls_back_for_missing_glyphs():
    assert find_font("a\U000e0100\U0010fffd")[0].endswith(r"\U0010fffd")
    if find_font("鱼")[0] != "鱼":
        pytest.skip("no Chinese font is installed")
    fish, cat = render_text("鱼", 20), render_text("猫", 20)
    assert fish.shape == cat.shape
    assert (fish != cat).mean() > 0.2


def test_match_for_confusion_matrix_matches_each_target_once():
    labels = np.float32([[0, 0.2, 0.2, 0.2, 0.2], [1, 0.7, 0.7, 0.2, 0.2]])
    detections = np.float32([[0.1, 0.1, 0.3, 0.3, 0.9, 2], [0.1, 0.1, 0.3, 0.3, 0.8, 0]])
    assert match_for_confusion_matrix(detections, cmbn.data.dataset.Sample(None, labels)) == [(0, 2), (-1, 0), (1, -1)]


def test_tensorboard_logger_records_every_iteration(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(trained.folder / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 801))
    assert max(event.value for event in events.Scalars("map50")) == pytest.approx(trained.map50)
