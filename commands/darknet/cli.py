"""Darknet's `detector` commands, with its arguments, printed lines and output files."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ...cfg import load_config
from ...utils import cli
from ...utils.errors import InputError

# The module that implements each subcommand.
MODULES = {
    "train": "training",
    "test": "images",
    "demo": "video",
    "map": "mean_ap",
    "valid": "valid",
    "calc_anchors": "calc_anchors",
}


def parse_point_count(text: str) -> int:
    if int(text) != 0 and not 2 <= int(text) <= 100_001:
        raise argparse.ArgumentTypeError(f"expected 0, or from 2 to 100001, not {text}")
    return int(text)


def parse_device(text: str) -> str:
    """Map a GPU index to a device name. As in a Darknet built without CUDA, 0 falls back to the CPU."""
    if "," in text:
        raise argparse.ArgumentTypeError("expected one GPU. For more, run `cmbn train` under torchrun")
    return {"0": "auto", "-1": "cpu"}.get(text, text)


def reject_flag(_: str) -> NoReturn:
    raise argparse.ArgumentTypeError("this flag is not supported")


class IgnoredFlag(argparse.Action):
    """A flag of Darknet's that has no effect on this subcommand, there or here."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"{self.option_strings[0]} has no effect on `{parser.prog}`.", file=sys.stderr)


def build_parser(prog: str, subcommand: str) -> argparse.ArgumentParser:
    """Return the parser of `prog subcommand`."""
    parser = argparse.ArgumentParser(f"{prog} {subcommand}", allow_abbrev=False, add_help=False)
    # argparse would read every unknown flag that starts with -h as -h, so `main` expands that one.
    parser.add_argument("--help", action="help", help="show this help message and exit")
    own_flags = set()
    foreign_flags = {"-hier": True}  # The flags of other subcommands, and whether each takes a value.

    def add_for(subcommands: str, name: str, help_text: str, **options: Any) -> None:
        if subcommand in subcommands.split():
            suffix = " (default: %(default)s)" if "default" in options else ""
            parser.add_argument(name, help=help_text + suffix, **options)
            own_flags.add(name)
        elif name.startswith("-"):
            foreign_flags[name] = "action" not in options

    switch: dict[str, Any] = {"action": "store_true"}
    fraction: dict[str, Any] = {"type": cli.parse_fraction}
    count: dict[str, Any] = {"type": cli.parse_count}
    parser.add_argument("data", type=Path, help="a .data file, or anything else that `cmbn train --data` takes")
    add_for("train test demo map valid", "cfg", "a cfg file")
    add_for("train", "weights", "a backbone, a trained network, or a backup to resume from", type=Path, nargs="?")
    add_for("test demo map valid", "weights", "a .weights file or a checkpoint", type=Path)
    add_for("test", "source", "an image (default: the paths on standard input)", nargs="?")
    add_for("demo", "source", "a video file or stream (default: a camera)", nargs="?")

    add_for("train", "-map", "validate during the run, and keep the best weights", **switch)
    add_for("train", "-mAP_epochs", "epochs between validations", default=4, **count)
    add_for("train", "-clear", "start at iteration 0, ignoring the header of the weights", **switch)
    add_for("train", "-show_imgs", "save the first batch as aug_*.jpg, with its boxes", **switch)
    add_for("train", "-seed", "the random seed", type=int, default=0)
    add_for("train", "-no_cuda_graphs", "do not replay steps as CUDA graphs", **switch)
    add_for("train map", "-thresh", "the confidence threshold for TP, FP and FN", default=0.25, **fraction)
    add_for("train map", "-iou_thresh", "the IoU threshold of a true positive", default=0.5, **fraction)
    add_for("train map", "-points", "11 for VOC 2007, 101 for COCO, 0 for the area", type=parse_point_count, default=0)
    add_for("test demo map valid", "-letter_box", "keep the aspect ratio, overriding the cfg", **switch)
    add_for("test demo", "-thresh", "the confidence threshold", default=0.25, **fraction)
    add_for("test demo", "-ext_output", "print the coordinates of each box", **switch)
    add_for("test", "-out", "write the detections to this JSON file", type=Path)
    add_for("test", "-save_labels", "write a label file for each image that has none", **switch)
    add_for("valid", "-out", "the name of the COCO file, or the prefix of the VOC files")
    add_for("demo", "-c", "the camera index", dest="camera", type=int, default=0)
    add_for("demo", "-out_filename", "write the annotated video", type=Path)
    add_for("demo", "-prefix", "save each frame as PREFIX_00000001.jpg and so on")
    add_for("demo", "-json_file_output", "write the detections to this JSON file", type=Path)
    add_for("demo", "-avgframes", "average the heads' outputs over this number of frames", default=1, **count)
    add_for("demo", "-dontdraw_bbox", "draw no boxes", **switch)
    add_for("demo", "-time_limit_sec", "stop after this number of seconds, unless it is 0", type=float, default=0)
    add_for("demo", "-benchmark", "print only the frame rate", **switch)
    add_for("calc_anchors", "-num_of_clusters", "the number of anchors", default=5, **count)
    add_for("calc_anchors", "-width", "the input width", required=True, **count)
    add_for("calc_anchors", "-height", "the input height", required=True, **count)
    add_for("calc_anchors", "-show", "plot the boxes and the anchors in cloud.png", **switch)

    parser.add_argument("-dont_show", action="store_true", help="open no window")
    parser.add_argument("-i", "-gpus", dest="device", type=parse_device, default="0", help="the GPU index")
    parser.add_argument("-nogpu", dest="device", action="store_const", const="cpu")
    default_precision = "auto" if subcommand in ("train", "demo") else "fp32"
    parser.add_argument("-precision", choices=cli.PRECISIONS, default=default_precision)
    for flag in ("-mjpeg_port", "-json_port", "-http_post_host", "-chart", "-s", "-benchmark_layers"):
        parser.add_argument(flag, nargs="?", const="", type=reject_flag, help=argparse.SUPPRESS)
    # Darknet accepts every flag in every subcommand, and scripts rely on that.
    for flag in foreign_flags.keys() - own_flags:
        parser.add_argument(flag, action=IgnoredFlag, nargs=int(foreign_flags[flag]), help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    arguments = ["--help" if word == "-h" else word for word in (sys.argv[1:] if argv is None else argv)]
    epilog = "`SUBCOMMAND --help` lists its arguments."
    parser = argparse.ArgumentParser(prog, description=__doc__, epilog=epilog, add_help=False)
    parser.add_argument("--help", action="help", help="show this help message and exit")
    parser.add_argument("subcommand", choices=MODULES)
    subcommand = parser.parse_args(arguments[:1]).subcommand

    def run_subcommand(args: argparse.Namespace) -> int:
        if not args.data.exists():
            raise InputError(f"{args.data}: no such file.")
        if "cfg" in args:
            load_config(args.cfg).check_heads()  # Reject an invalid cfg before the slow import of torch.
        status: int = import_module(f"{__package__}.{MODULES[subcommand]}").run_subcommand(args)
        return status

    return cli.run_command(build_parser(parser.prog, subcommand), run_subcommand, arguments[1:])
