"""Benchmarks of whole commands, including start-up."""

import shutil
from functools import partial
from pathlib import Path

from .harness import ROOT, BenchmarkContext, Cases
from .inputs import FASTEST, TINY, list_test_images, write_test_video, write_untrained_weights
from .runner import bind_subcommand, make_command_job

DIRECTORY_IMAGE_COUNT = 50


def build_startup_cases(context: BenchmarkContext) -> Cases:
    """Commands that do not import torch."""
    Path("bad.cfg").write_text("[net]\nwidth=wide")
    return {
        "start-up": {
            "Python alone": partial(make_command_job, "-c", ""),
            "train.py --help": partial(make_command_job, ROOT / "train.py", "--help"),
            "cmbn train --help": bind_subcommand("train", "--help"),
            "train.py, a cfg error": partial(make_command_job, ROOT / "train.py", "--cfg", "bad.cfg", status=2),
            "cmbn train, a cfg error": bind_subcommand("train", "--cfg", "bad.cfg", status=2),
        }
    }


def build_interface_cases(context: BenchmarkContext) -> Cases:
    """Each operation as a script, as a subcommand and as a Python call, with yolov4-tiny."""
    data = context.shared / "datasets/coco50"
    weights, image = (context.trained or [(write_untrained_weights(TINY, 416), list_test_images(context.shared)[0])])[0]
    directory = Path("images").absolute()
    directory.mkdir()
    for index in range(DIRECTORY_IMAGE_COUNT):
        shutil.copyfile(image, directory / f"{index}{image.suffix}")
    operations = {
        "detect, one image": (["detect", "--source", image, "--no-pictures"], f"load('{weights}')('{image}')"),
        "detect, a directory": (
            ["detect", "--source", directory, "--no-pictures"],
            f"load('{weights}')({list(map(str, directory.iterdir()))})",
        ),
        "val": (["val", "--data", data], f"evaluate(cmbn.load('{weights}', precision='fp32'), '{data}')"),
        "Darknet export": (["export", "--format", "darknet"], f"export_darknet('{weights}')"),
        "ONNX export": (["export", "--format", "onnx"], f"export_onnx('{weights}')"),
    }
    return {
        title: {
            "script": partial(make_command_job, ROOT / f"{name}.py", "--weights", weights, *flags),
            "cmbn": bind_subcommand(name, "--weights", weights, *flags),
            "Python": partial(make_command_job, "-c", f"import cmbn; cmbn.{call}"),
        }
        for title, ((name, *flags), call) in operations.items()
    }


def build_darknet_cases(context: BenchmarkContext) -> Cases:
    """Darknet's commands, with Yolo-Fastest."""
    cfg, weights = (context.shared / f"{FASTEST}.{suffix}" for suffix in ("cfg", "weights"))
    cases = {}
    for image_count in (1, 50):
        image_list = "\n".join(map(str, list_test_images(context.shared)[:image_count]))
        Path(f"{image_count}.txt").write_text(image_list)
        data = Path(f"{image_count}.data")
        data.write_text(f"valid={image_count}.txt\nnames={cfg.with_name('coco.names')}\neval=coco")
        cases[f"{image_count} images"] = {
            "detector test": bind_subcommand("detector", "test", data, cfg, weights, "-dont_show", stdin=image_list),
            "detector valid": bind_subcommand("detector", "valid", data, cfg, weights),
        }
    video_arguments = write_test_video(context.shared, 100), "-dont_show", "-out_filename", "{}.mp4"
    cases["100 frames"] = {"detector demo": bind_subcommand("detector", "demo", data, cfg, weights, *video_arguments)}
    cases["file tools"] = {
        "info": bind_subcommand("info", "--cfg", context.shared / "darknet/cfg/cspx-p7-mish.cfg"),
        "partial": bind_subcommand("partial", cfg, weights, "x.conv.{}", 109),
    }
    return cases
