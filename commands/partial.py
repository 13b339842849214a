"""Extract the first layers of a .weights file as a backbone, as `darknet partial` does."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..cfg import load_config
from ..utils import cli
from ..utils.errors import InputError
from ..utils.files import open_atomic


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    parser.add_argument("cfg")
    parser.add_argument("weights", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "layers", type=int, help="the number of layers to keep, such as 137 of yolov4 or 29 of yolov4-tiny"
    )
    return cli.run_command(parser, write_first_layers, argv)


def write_first_layers(args: argparse.Namespace) -> int:
    from ..models.io.weights_file import WeightsFile

    config = load_config(args.cfg)
    file = WeightsFile(args.weights)
    if not 1 <= args.layers <= (layer_count := file.count_layers(config)):
        raise InputError(f"{args.layers}: expected 1 to {layer_count}, the layers that {args.weights} holds.")
    content = file.read_first_layers(config, args.layers)
    if args.out.exists() and args.out.read_bytes() != content:
        raise InputError(f"{args.out}: the file exists and holds something else. Pass another output path.")
    with open_atomic(args.out) as stream:
        stream.write(content)
    print(f"Saving weights to {args.out}")
    return 0
