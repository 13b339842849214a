"""Validate a dataset and show its contents. Nothing is written to the dataset."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..utils import cli


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help=cli.DATA_HELP)
    add(
        "--cfg",
        default="yolov4-cmbn.cfg",
        help="supplies the input size, anchors and augmentation (default: %(default)s)",
    )
    add("--out", type=Path, metavar="DIRECTORY", help="the output directory for the plots (default: runs/check)")
    add("--skip-decoding", action="store_true", help="do not decode every image, which is the slowest check")
    cli.add_size_flag(parser)
    cli.add_tile_size_flag(parser)
    return cli.run_command(parser, check_dataset, argv)


def check_dataset(args: argparse.Namespace) -> int:
    from .dataset_report import report_dataset

    report_dataset(args.data, args.cfg, args.img_size, args.tile_size, args.out, decode=not args.skip_decoding)
    return 0
