"""The subcommands, run as a user runs them."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cmbn.__main__ import main

from helpers import ROOT, SMALL_CFG, run_python


def run_cmbn(*arguments):
    return main([str(argument) for argument in arguments])


def read_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_train_without_data_prints_working_commands(small_cfg):
    process = run_python(ROOT / "train.py", "--cfg", small_cfg, "--iterations", 10, "--out", "my run", check=True)
    assert "generated images" in process.stderr
    assert "4 at a time" in process.stderr
    _, detect, export = process.stdout.splitlines()
    for command in (detect, export):
        subprocess.run(shlex.split(command), check=True)
    assert Path("runs/detect/0000.jpg").is_file()
    assert Path("my run/export/model.names").read_text() == "circle\nsquare\ntriangle\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_train_saves_on_process_group_signal(small_cfg, shapes_yaml, number):
    flags = "--cfg", small_cfg, "--data", shapes_yaml, "--iterations", "1000", "--workers", "2", "--out", "run"
    command = [sys.executable, ROOT / "train.py", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as training:
        next(line for line in training.stderr if "100/1000" in line)
        os.killpg(training.pid, number)
        output = training.stderr.read()
    assert training.returncode == 130
    assert re.fullmatch(r"Stopped and saved at iteration \d+\. Resume with --resume run\n", output)
    assert Path("run/last.pt").is_file()


def test_val_prints_table_and_writes_json(trained, shapes_yaml, capsys):
    assert run_cmbn("val", "--weights", trained.best, "--data", shapes_yaml, "--json", "scores.json") == 0
    scores = json.loads(Path("scores.json").read_text())
    assert scores["map50"] == pytest.approx(trained.map50, abs=1e-3)
    assert capsys.readouterr().out.splitlines()[2].split()[:3] == [
        "circle",
        str(scores["classes"][0]["boxes"]),
        f"{scores['classes'][0]['ap50']:.3f}",
    ]


def test_detect_skips_corrupt_image_and_replaces_no_file(trained, capsys):
    for copy in ("in/x.jpg", "in/deeper/x.jpg"):
        Path(copy).parent.mkdir()
        shutil.copy(trained.example, copy)
    Path("in/broken.jpg").touch()
    before = read_files()
    assert run_cmbn("detect", "--weights", trained.best, "--source", "in", "--out", "in") == 1
    assert "broken.jpg" in capsys.readouterr().err
    assert before.items() < read_files().items()
    assert read_files().keys() - before.keys() == {Path("in/x-2.jpg"), Path("in/deeper/x-2.jpg")}
    assert Path("in/x-2.jpg").read_bytes() != Path("in/x.jpg").read_bytes()


def test_class_names_are_written_verbatim(trained):
    names = ['a "b", c', "=1+1", "鱼 $x$"]
    Path("x.names").write_text("\n".join(names), encoding="utf-8")
    model = "--weights", trained.best, "--names", "x.names"
    assert run_cmbn("detect", *model, "--source", trained.example, "--conf", 0.001, "--json", "x.json") == 0
    assert {each["name"] for each in json.loads(Path("x.json").read_bytes())[0]["objects"]} == set(names)
    assert run_cmbn("export", *model, "--out", "y.weights") == 0
    assert Path("y.names").read_text(encoding="utf-8").splitlines() == names


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --cfg yolov5.cfg", "The shipped cfgs are yolov4-cmbn.cfg and"),
        ("train --cfg mine.cfg --data nowhere", "nowhere: no such file or directory"),
        ("train --cfg mine.cfg --img-size 60", "Use 56 or 64"),
        ("train --cfg mine.cfg --batch 4 --subdivisions 3", "does not divide"),
        ("train --cfg mine.cfg --batch 0", "expected 1 or more"),
        ("train --cfg mine.cfg --iterations 0", "expected 1 or more"),
        ("train --cfg mine.cfg --weights mine.cfg", "neither a Darknet"),
        ("train --cfg mine.cfg --out .", "is not empty"),
        ("train --cfg mine.cfg --out mine.cfg/run", "Not a directory"),
        ("train --resume .", "holds no last.pt"),
        ("train --resume . --batch 2", "Remove --batch"),
        ("detect --weights gone.pt --source {image}", "gone.pt: no such file"),
        ("detect --weights {run} --source {image}", "Did you mean"),
        ("detect --weights {run}/best.pt --source gone.jpg", "gone.jpg: no such file"),
        ("detect --weights {run}/best.pt --source mine.cfg", "not an image"),
        ("detect --weights {run}/best.pt --source {image} --json mine.cfg", "not an earlier result"),
        ("detect --weights {run}/best.pt --source {image} --names mine.names", "has 2 names"),
        ("detect --weights {run}/best.weights --cfg yolov4-cmbn --source {image}", "belongs to another cfg"),
        ("val --weights {run}/best.pt --data {data} --split test", "no images for the test split"),
        ("export --weights {run}/best.pt --out mine.weights", "mine.cfg: exists"),
        ("export --weights {run}/best.pt --format darknet --out x.onnx", "must end in .weights"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_no_writes(trained, capsys, line, message):
    Path("mine.cfg").write_text(SMALL_CFG)
    Path("mine.names").write_text("a\nb\n")
    before = read_files()
    assert (
        run_cmbn(
            *(
                argument.format(run=trained.folder, image=trained.example, data=trained.data)
                for argument in line.split()
            )
        )
        == 2
    )
    output = capsys.readouterr()
    assert message in output.err
    assert (output.out, output.err.count("error: ")) == ("", 1)
    assert read_files() == before
    assert not Path("runs").exists()


@pytest.mark.parametrize("arguments", ["--help", "train --help", "detect --help", "train --cfg faulty.cfg"])
def test_help_and_cfg_errors_import_neither_torch_nor_opencv(arguments):
    Path("faulty.cfg").write_text("[net]\nwdith=1")
    imported = {
        line.split()[-1]
        for line in run_python("-X", "importtime", "-m", "cmbn", *arguments.split()).stderr.splitlines()
    }
    assert "cmbn.cfg" in imported
    assert not imported & {"torch", "cv2", "numpy"}
