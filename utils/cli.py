"""Flags and error handling that all subcommands share."""

import argparse
import io
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .errors import InputError

Command = Callable[[argparse.Namespace], int]

BACKENDS = ("auto", "torch", "onnxruntime", "openvino")
MAX_PIXELS = 250_000_000
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
DATA_HELP = "a dataset directory, or its Darknet .data, YOLO .yaml or COCO .json file"


def run_command(parser: argparse.ArgumentParser, command: Command, argv: Sequence[str] | None) -> int:
    """Parse `argv` and return the exit status of `command`. An input or I/O error prints one message and returns 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The console encoding may not cover a class name.
    # OpenCV reads this when it is imported. Its default would let one image take 3 GB.
    os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_PIXELS))
    try:
        return command(parser.parse_intermixed_args(argv))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"error: {f'{error.filename}: {error.strerror}' if error.filename else error}.", file=sys.stderr)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # By name, since torch may not have been loaded.
            raise
        print(
            "error: the GPU is out of memory. Close other programs that use it, or lower --img-size.", file=sys.stderr
        )
    except KeyboardInterrupt:
        return 130
    return 2


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", required=True, help="a checkpoint (.pt), a Darknet .weights file, or an .onnx export"
    )
    parser.add_argument("--cfg", help="the cfg of a .weights file (default: the one next to it)")
    parser.add_argument("--names", help="a file with one class name per line (default: the one next to it)")


def add_detector_flags(parser: argparse.ArgumentParser, precision: str) -> None:
    add_model_flags(parser)
    parser.add_argument("--backend", default="auto", choices=BACKENDS, help="(default: torch, except for .onnx)")
    add_tile_size_flag(parser)
    add = parser.add_argument
    add("--tile-overlap", type=parse_fraction, metavar="F", help="0.05 to 0.75 of a tile (default: the cfg's, or 0.2)")
    add("--batch", type=parse_count, metavar="N", help="images or tiles per pass (default: chosen for the device)")
    add("--no-cuda-graphs", dest="cuda_graphs", action="store_false", help="on a GPU, launch kernels one by one")
    add_compute_flags(parser, precision)


def add_threshold_flags(parser: argparse.ArgumentParser) -> None:
    conf_help = "the score threshold, or `best` for the one that training stored (default: %(default)s)"
    parser.add_argument("--conf", type=parse_conf, default=0.25, help=conf_help)
    parser.add_argument(
        "--iou", type=parse_fraction, default=0.45, help="the IoU threshold of NMS (default: %(default)s)"
    )


def get_detector_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `cmbn.load` from `args`."""
    names = "weights cfg names img_size tile_size tile_overlap batch backend device precision cuda_graphs"
    return {name: getattr(args, name) for name in names.split()}


def add_size_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--img-size", type=parse_size, metavar="SIZE", help="416 or 640x384 (default: the cfg's)")


def add_tile_size_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tile-size",
        type=parse_size,
        metavar="SIZE",
        help="process large images in tiles of 416 or 640x384 pixels; 0 for whole images (default: the cfg's)",
    )


def add_compute_flags(parser: argparse.ArgumentParser, precision: str = "auto") -> None:
    add_size_flag(parser)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or a GPU index (default: auto)")
    parser.add_argument("--precision", default=precision, choices=PRECISIONS, help="(default: %(default)s)")


def parse_size(text: str) -> tuple[int, int]:
    width, separator, height = text.lower().partition("x")
    return int(width), int(height if separator else width)


def parse_count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, not {text}")
    return int(text)


def parse_fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, not {text}")
    return float(text)


def parse_conf(text: str) -> float | str:
    return text if text == "best" else parse_fraction(text)


def format_command(subcommand: str, *arguments: object) -> str:
    """Return the command line of `subcommand` with `arguments`, launched the same way as this process."""
    program = Path(sys.argv[0])
    if program.name == "__main__.py":
        tokens = [shorten_program_path(sys.executable), "-m", "cmbn", subcommand]
    elif program.suffix == ".py":
        tokens = [shorten_program_path(sys.executable), str(program.with_name(f"{subcommand}.py"))]
    else:
        tokens = [shorten_program_path(str(program)), subcommand]
    tokens += map(str, arguments)
    return subprocess.list2cmdline(tokens) if os.name == "nt" else shlex.join(tokens)


def shorten_program_path(program: str) -> str:
    """Return the name of `program` if PATH resolves it, as in an active environment, and otherwise its path."""
    path = Path(program).absolute()
    if shutil.which(path.name) == str(path):
        return path.name
    return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parent.parents else path)
