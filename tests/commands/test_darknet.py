"""`cmbn detector`, `partial`, `anchors` and `info`: Darknet's arguments, lines and files."""

import io
import json
import os
import re
import shutil
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest

from cmbn.__main__ import main
from cmbn.cfg import load_config
from cmbn.commands.darknet import mean_ap
from cmbn.commands.darknet.valid import write_voc_results
from cmbn.data.anchors import compute_kmeans_anchors
from cmbn.data.reader import read_dataset
from cmbn.engine.evaluation.evaluator import ImagePredictions
from cmbn.engine.training.setup.locking import lock_directory
from cmbn.engine.training.setup.runtime import Runtime
from cmbn.engine.training.trainer import Trainer
from cmbn.models.io.weights_file import WeightsFile
from cmbn.utils.boxes import compute_iou, to_xyxy

from helpers import SMALL_CFG, get_shared_path


@pytest.fixture
def run_cli(capsys):
    def run_main(*arguments, status=0):
        capsys.readouterr()
        try:
            assert main([str(word) for word in arguments]) == status
        except SystemExit as stop:
            assert stop.code == status  # noqa: PT017
        captured = capsys.readouterr()
        return captured.err if status == 2 else captured.out

    return run_main


@pytest.fixture
def fastest(coco50_data):
    return coco50_data, *(
        get_shared_path(f"darknet/trained/yolo-fastest-1.1.{suffix}") for suffix in ("cfg", "weights")
    )


@pytest.fixture
def project(shapes_yaml):
    """A Darknet project in the working directory."""
    for split, name in (("train", "train"), ("val", "valid")):
        images = sorted(path for path in shapes_yaml.parent.rglob("*.jpg") if split in path.parts[-3:])
        Path(f"{name}.txt").write_text("\n".join(map(str, images)))
    Path("obj.names").write_text("circle\nsquare\ntriangle\n")
    Path("obj.data").write_text(
        "classes=3\ntrain=train.txt\nvalid=valid.txt\nnames=obj.names\nbackup=saved/\nsaveweights=8"
    )
    Path("my.net.cfg").write_text(SMALL_CFG)
    return "obj.data", "my.net.cfg"


def get_line_formats(text):
    """Return the set of lines, without their numbers and class names."""
    return set(
        re.sub(r" *-?\d+", "#", re.sub(r'(?m)^[a-z ]+:|(?<=name = )[^,]+|(?<="name":")[^"]+', "", text)).split("\n")
    )


def test_map_matches_recorded_darknet_output(run_cli, fastest):
    actual = run_cli("detector", "map", *fastest)
    reference = get_shared_path("darknet/outputs/coco50-map.txt").read_text()
    assert get_line_formats(reference) <= get_line_formats(actual)
    assert float(re.search(r", or (\S+) %", actual)[1]) == pytest.approx(18.30, abs=0.3)

    # Darknet's count, 90, lets a box below the threshold match a target. Count the targets that its boxes match.
    tp = 0
    for frame in json.loads(get_shared_path("darknet/outputs/coco50-result.json").read_text()):
        labels = (fastest[0].parent / frame["filename"]).with_suffix(".txt").read_text().split()
        targets = np.float32(labels).reshape(-1, 5)
        matched = set()
        for each in frame["objects"]:
            box = to_xyxy(np.float32([*each["relative_coordinates"].values()]))
            ious = compute_iou(box, to_xyxy(targets[:, 1:])) * (targets[:, 0] == each["class_id"])
            matched |= {ious.argmax()} if ious.max(initial=0) > 0.5 else set()
        tp += len(matched)
    counts = list(map(int, re.search(r"TP = (\d+), FP = (\d+), FN = (\d+)", actual).groups()))
    assert counts == pytest.approx([tp, 279 - tp, 377 - tp], abs=2)


def test_test_matches_recorded_darknet_output_for_stdin_paths(run_cli, fastest, monkeypatch, tmp_path):
    Path("val2017").symlink_to(fastest[0].with_name("val2017"))
    monkeypatch.setattr("sys.stdin", io.StringIO(fastest[0].with_name("valid.txt").read_text().replace("\n", "\r\n")))
    actual = run_cli("detector", "test", fastest[0], "-dont_show", *fastest[1:], "-ext_output", "-out", "result.json")
    reference, result = (
        get_shared_path(f"darknet/outputs/coco50-{name}").read_text() for name in ("ext_output.txt", "result.json")
    )
    actual = actual.replace("Enter Image Path: ", "")  # The recording omits the prompts.
    assert get_line_formats(actual) == get_line_formats(reference)
    assert get_line_formats(Path("result.json").read_text()) == get_line_formats(result)
    # Pixels differ slightly between the JPEG decoders, so a few images differ in a box or in the order of two.
    names = [
        [re.findall(r"(?m)^([a-z ]+): \d+%", image) for image in text.split("Predicted")]
        for text in (actual, reference)
    ]
    assert sum(a == b for a, b in zip(*names, strict=True)) >= 42
    assert cv2.imread("predictions.jpg") is not None


def test_test_save_labels_keeps_existing_labels(run_cli, project, trained):
    for name in ("new.jpg", "known.jpg"):
        shutil.copy(trained.example, name)
    Path("known.txt").write_text("mine")
    for name in ("new.jpg", "known.jpg"):
        stdout = run_cli(
            "detector", "test", *project, trained.folder / "best.weights", name, "-save_labels", "-thresh", 0.1
        )
    assert Path("known.txt").read_text() == "mine"
    assert re.fullmatch(r"(\d( -?\d\.\d{4}){4}\n)+", Path("new.txt").read_text())
    assert re.fullmatch(r"known\.jpg: Predicted in [\d.]+ milli-seconds\.\n([a-z]+: \d+%\n)+", stdout)


def test_test_save_labels_uses_class_order_of_data(run_cli, project, trained):
    for name, classes in (("a", "circle\nsquare\ntriangle"), ("b", "triangle\ncircle\nsquare")):
        Path("obj.names").write_text(classes)
        shutil.copy(trained.example, f"{name}.jpg")
        run_cli("detector", "test", *project, trained.best, f"{name}.jpg", "-save_labels", "-thresh", 0.1)
    expected = np.loadtxt("a.txt", ndmin=2)
    expected[:, 0] = (expected[:, 0] + 1) % 3
    assert np.loadtxt("b.txt", ndmin=2).tolist() == expected.tolist() != []


def test_valid_writes_voc_files(run_cli, project, trained):
    weights = trained.folder / "best.weights"
    run_cli("detector", "valid", *project, weights)
    rows = np.loadtxt("results/comp4_det_test_circle.txt")
    assert rows.shape[1] == 6
    assert (rows[:, 2:].min(), rows[:, 2:].max()) == (1, 64)


def test_valid_keeps_equal_stems_distinct_in_voc_files(run_cli, project, trained):
    for directory in ("day1", "day2"):
        Path(directory).mkdir()
        shutil.copy(trained.example, f"{directory}/a.jpg")
    Path("valid.txt").write_text("day1/a.jpg\nday2/a.jpg")
    run_cli("detector", "valid", *project, trained.best)
    assert set(np.loadtxt("results/comp4_det_test_circle.txt", str)[:, 0]) == {"day1/a.jpg", "day2/a.jpg"}


def test_map_ignores_difficult_boxes(run_cli, project, trained):
    weights = trained.folder / "best.weights"
    shutil.copy(trained.example, "x.jpg")
    run_cli("detector", "test", *project, weights, "x.jpg", "-save_labels", "-thresh", 0.1)
    Path("x.txt").rename("hard.txt")
    for name, content in {"x.txt": "0 .01 .01 .01 .01", "valid.txt": "x.jpg", "hard.list": "hard.jpg"}.items():
        Path(name).write_text(content)

    def count_false_positives():
        return int(re.search(r"FP = (\d+), FN = 1", run_cli("detector", "map", *project, weights, "-thresh", 0.1))[1])

    before = count_false_positives()
    Path("obj.data").write_text(Path("obj.data").read_text() + "\ndifficult=hard.list")
    assert count_false_positives() <= before - len(Path("hard.txt").read_text().splitlines()) < before


def interrupt_at(monkeypatch, last_iteration):
    def update_and_interrupt(self, iteration, batch, original=Trainer.launch_step):
        if iteration == last_iteration:
            os.kill(os.getpid(), signal.SIGINT)
        return original(self, iteration, batch)

    monkeypatch.setattr(Trainer, "launch_step", update_and_interrupt)


def read_backups():
    return {str(path.relative_to("saved")): path.read_bytes() for path in Path("saved").rglob("*.weights")}


def test_train_writes_darknet_log_backups_and_chart(run_cli, project):
    stdout = run_cli("detector", "train", *project, "-map", "-dont_show", "-show_imgs", "-gpus", 0)
    number = r"\d+\.\d{6}"
    line = rf"(?m)^ (\d+): ({number}), ({number}) avg loss, {number} rate, "
    line += rf"{number} seconds, (\d+) images, {number} hours left$"
    rows = np.array(re.findall(line, stdout), float)
    assert rows[:, [0, 3]].tolist() == [[n, 4 * n] for n in range(1, 21)]
    np.testing.assert_allclose(rows[1:, 2], 0.9 * rows[:-1, 2] + 0.1 * rows[1:, 1], atol=1e-5)
    assert read_backups().keys() == {f"my_{name}.weights" for name in (8, 16, "last", "best", "final")}
    assert WeightsFile(Path("saved/my_16.weights")).header.seen == 64
    assert cv2.imread("chart.png").shape == cv2.imread("chart_my.png").shape == (1000, 1000, 3)
    assert len(list(Path().glob("aug_*.jpg"))) == 4
    last = re.findall(r"mean average precision.*", stdout)[-1]
    assert last in run_cli("detector", "map", *project, "saved/my_final.weights")

    first = read_backups()
    assert " 1: " in run_cli("detector", "train", *project, "saved/my_final.weights")  # A finished run starts again.
    assert set(first.values()) <= set(read_backups().values())
    assert read_backups()["my_final.weights"] != first["my_final.weights"]


def test_train_resumes_exactly_from_last_backup(run_cli, project, monkeypatch):
    monkeypatch.setattr("cmbn.cfg.net.EMA_ENDS_BEFORE", 4)
    Path(project[1]).write_text(SMALL_CFG.replace("[net]", "[net]\nema_alpha=.9"))
    run_cli("detector", "train", *project)
    uninterrupted = read_backups()
    shutil.rmtree("saved")

    with monkeypatch.context() as patch:
        interrupt_at(patch, 13)
        run_cli("detector", "train", *project, status=130)
    assert read_backups()["my_ema.weights"] != read_backups()["my_last.weights"]
    assert run_cli("detector", "train", *project, "saved/my_last.weights").startswith("\n 14: ")
    assert uninterrupted.items() <= read_backups().items()
    assert not Path("saved/earlier").exists()
    assert run_cli("detector", "train", *project, "saved/my_16.weights").startswith("\n 17: ")
    assert run_cli("detector", "train", *project, "saved/my_16.weights", "-clear").startswith("\n 1: ")


def test_demo_annotates_every_frame(run_cli, project, trained):
    writer = cv2.VideoWriter("in.avi", cv2.VideoWriter.fourcc(*"MJPG"), 12, (64, 64))
    for image in sorted(trained.example.parent.glob("*.jpg"))[:9]:
        writer.write(cv2.imread(str(image)))
    writer.release()
    demo = "detector", "demo", *project, trained.folder / "best.weights", "in.avi", "-dont_show"
    stdout = run_cli(
        *demo, "-out_filename", "out.mp4", "-json_file_output", "out.json", "-prefix", "f/x", "-ext_output"
    )
    video = cv2.VideoCapture("out.mp4")
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (9, 12)
    assert stdout.count("AVG_FPS:") == len(list(Path("f").glob("x_0000000?.jpg"))) == 9
    frames = json.loads(Path("out.json").read_text())
    assert stdout.count("left_x") == sum(len(frame["objects"]) for frame in frames) > 0
    run_cli(*demo, "-json_file_output", "out.json", "-avgframes", 3)
    smoothed = json.loads(Path("out.json").read_text())
    assert (smoothed[0] == frames[0], smoothed[1:] == frames[1:]) == (True, False)
    assert "is the source too" in run_cli(*demo, "-out_filename", "in.avi", status=2)


def test_kmeans_anchors_recover_cluster_centers():
    rng = np.random.default_rng(0)
    centers = np.float32([[10, 14], [60, 20], [30, 90], [200, 180]])
    sizes = centers[rng.integers(4, size=50_000)] * rng.uniform(0.9, 1.1, (50_000, 2)).astype(np.float32)
    np.testing.assert_allclose(compute_kmeans_anchors(sizes, 4).sizes, centers, rtol=0.01)


def test_anchor_commands_print_valid_cfg_lines(run_cli, project):
    stdout = run_cli(
        "detector", "calc_anchors", "obj.data", "-num_of_clusters", 2, "-width", 64, "-height", 64, "-show"
    )
    line = run_cli("anchors", "--data", "obj.data", "--cfg", project[1])
    counters = Path("counters_per_class.txt").read_text()
    assert line == f"anchors={Path('anchors.txt').read_text()}\n"
    assert re.search(r"avg IoU = [67]\d\.\d\d %", stdout)
    Path("x.cfg").write_text(SMALL_CFG.replace("anchors=12,12, 24,24\n", line) + counters)
    load_config("x.cfg").check_trainable()


def test_partial_writes_trainable_backbone(run_cli, project, trained):
    weights = trained.folder / "best.weights"
    run_cli("partial", project[1], weights, "my.conv.3", 3)
    size = 4 * (16 * (27 + 4) + 32 * (144 + 4))
    assert Path("my.conv.3").read_bytes() == weights.read_bytes()[:12] + bytes(8) + weights.read_bytes()[20 : 20 + size]
    assert "holds something else" in run_cli("partial", project[1], weights, "my.conv.3", 4, status=2)
    assert run_cli("detector", "train", *project, "my.conv.3").startswith("\n 1: ")


def test_info_reads_all_darknet_cfgs(run_cli):
    recorded = json.loads(get_shared_path("darknet/outputs/layers.json").read_text())
    files = sorted(get_shared_path("darknet/cfg").glob("*.cfg"))
    assert (len(files), len(recorded)) == (49, 46)
    for file in files:
        stdout = run_cli("info", "--cfg", file)
        assert file.name not in recorded or f"{recorded[file.name]['weights_bytes']:,} bytes" in stdout
    odd = get_shared_path("darknet/cfg/yolov4-sam-mish-csp-reorg-bfm.cfg")
    assert "stride, 64, must divide it" in run_cli("info", "--cfg", odd, "--img-size", "96x64", status=2)
    # The totals that Darknet prints for these two.
    assert "128.459 BFLOPs" in run_cli("info", "--cfg", "yolov4-cmbn", "--img-size", 608)
    assert "6.910 BFLOPs" in run_cli("info", "--cfg", "yolov4-tiny-cmbn")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("recall obj.data my.net.cfg", "invalid choice"),
        ("test obj.data my.net.cfg", "required: weights"),
        ("test obj.data my.net.cfg {weights} gone.jpg", "gone.jpg: No such file"),
        ("test obj.data my.net.cfg {weights} x.jpg -out obj.names", "not an earlier result"),
        ("map gone.data my.net.cfg {weights}", "gone.data: no such file"),
        ("map obj.data my.net.cfg {weights} -piont 11", "unrecognized arguments: -piont"),
        ("map obj.data my.net.cfg {weights} -points 1", "expected 0, or from 2"),
        ("demo obj.data my.net.cfg {weights} obj.names", "not a video"),
        ("train obj.data my.net.cfg -mjpeg_port 8090", "-mjpeg_port: this flag is not supported"),
        ("train obj.data yolov4-tiny-cmbn.cfg", "has 3 classes, but yolov4-tiny-cmbn.cfg has 80"),
        ("calc_anchors obj.data -width 64 -height 64 -num_of_clusters 5000", "too few for 5000 anchors"),
    ],
)
def test_detector_rejects_bad_input_without_writing(run_cli, project, trained, line, message):
    before = set(Path().iterdir())
    assert message in run_cli("detector", *line.format(weights=trained.folder / "best.weights").split(), status=2)
    assert set(Path().iterdir()) == before


def test_valid_voc_corners_round_trip():
    Path("voc").mkdir()
    cv2.imwrite("voc/a.png", np.zeros((50, 100, 3), np.uint8))
    corners = "<xmin>11</xmin><ymin>1</ymin><xmax>20</xmax><ymax>50</ymax>"
    size = "<size><width>100</width><height>50</height></size>"
    Path("voc/a.xml").write_text(
        f"<annotation>{size}<object><name>tile</name><bndbox>{corners}</bndbox></object></annotation>"
    )
    labels = read_dataset("voc", "train", hold_out=False).splits["train"][0].labels
    predictions = ImagePredictions((100, 50), [np.float32([[*to_xyxy(labels[0, 1:]), 1, 0]])])
    write_voc_results(Path(), "", [("a", predictions)], ["tile"])
    assert np.loadtxt("tile.txt", usecols=range(2, 6)) == pytest.approx([11, 1, 20, 50], abs=1e-3)


def test_test_prompts_before_each_piped_path(run_cli, project, trained, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{trained.example}\n\n{trained.example}\n"))
    first, *images, last = run_cli("detector", "test", *project, trained.best).split("Enter Image Path: ")
    assert (first, last) == ("", "")
    assert [text.partition(": Predicted in")[0] for text in images] == [str(trained.example)] * 2


@pytest.mark.parametrize("flags", ["-hier 0.5", "-map -iou_thresh 0.5 -clear -c 0 -height 416"])
def test_test_accepts_darknet_flags_without_effect(run_cli, project, trained, flags):
    command = "detector", "test", *project, trained.best, trained.example, "-ext_output"
    assert run_cli(*command, *flags.split()).splitlines()[1:] == run_cli(*command).splitlines()[1:] != []


def test_only_exact_h_flag_prints_help(run_cli, project):
    assert "-no_cuda_graphs" in run_cli("detector", "train", "-h")
    assert "unrecognized arguments: -hue" in run_cli("detector", "train", *project, "-hue", status=2)


def parse_map(stdout):
    return float(re.search(r"\(mAP@0.50\) = ([\d.]+),", stdout)[1])


def parse_class_aps(stdout):
    return dict(re.findall(r"name = (\w+), ap = (\S+)%", stdout))


@pytest.mark.parametrize("file_name", ["best.pt", "best.weights"])
def test_map_matches_classes_by_name(run_cli, project, trained, file_name):
    expected = parse_class_aps(run_cli("detector", "map", *project, trained.folder / file_name))
    shutil.copytree(trained.data.parent, "copy")
    for path in Path("copy").rglob("*.txt"):
        path.write_text("\n".join(f"{2 - int(line[0])}{line[1:]}" for line in path.read_text().splitlines()))
    Path("valid.txt").write_text(Path("valid.txt").read_text().replace(str(trained.data.parent), "copy"))
    Path("obj.names").write_text("triangle\nsquare\ncircle\n")
    actual = parse_class_aps(run_cli("detector", "map", *project, trained.folder / file_name))
    assert (list(actual), actual) == (["triangle", "square", "circle"], expected)


@pytest.mark.parametrize("valid_line", ["", "valid=train.txt"])
def test_map_scores_only_images_that_train_held_out(run_cli, project, monkeypatch, valid_line):
    Path("obj.data").write_text(Path("obj.data").read_text().replace("valid=valid.txt", valid_line))
    trained_on, scored = set(), set()

    def record_training_images(self, loop, original=Runtime.run_training):
        trained_on.update(sample.image for sample in loop.dataset.splits["train"])
        original(self, loop)

    def record_scored_images(detector, samples, original=mean_ap.predict_samples):
        scored.update(sample.image for sample in samples)
        return original(detector, samples)

    monkeypatch.setattr(Runtime, "run_training", record_training_images)
    monkeypatch.setattr(mean_ap, "predict_samples", record_scored_images)
    run_cli("detector", "train", *project)
    run_cli("detector", "map", *project, "saved/my_final.weights")
    assert (len(trained_on), len(scored), trained_on & scored) == (180, 20, set())


def test_train_rescores_best_weights_on_resume(run_cli, project, monkeypatch):
    Path(project[1]).write_text(SMALL_CFG.replace("max_batches=20", "max_batches=101").replace("16,18", "80,90"))
    command = "detector", "train", *project, "-map", "-mAP_epochs", 1
    with monkeypatch.context() as patch:
        interrupt_at(patch, 100)
        old_map = parse_map(run_cli(*command, status=130))
    Path("valid.txt").write_text("\n".join(Path("valid.txt").read_text().splitlines()[:5]))
    expected = parse_map(run_cli("detector", "map", *project, "saved/my_best.weights"))
    best_scores = []
    monkeypatch.setattr(Runtime, "run_training", lambda _, loop: best_scores.append(loop.state.best_map50))
    run_cli(*command, "saved/my_last.weights")
    assert best_scores == [pytest.approx(expected, abs=1e-6)] != [pytest.approx(old_map, abs=1e-6)]


def test_train_rejects_locked_backup_prefix(run_cli, project):
    Path("saved").mkdir()
    with lock_directory(Path("saved"), "my.lock"):
        assert "another run is writing" in run_cli("detector", "train", *project, status=2)
