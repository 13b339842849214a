"""Train a YOLO detector from a Darknet cfg. Without --data, it trains on generated shapes."""

import argparse
import sys
from collections.abc import Sequence

import cmbn
from cmbn.cfg import load_config
from cmbn.cfg.net import NORMS
from cmbn.utils import cli
from cmbn.utils.errors import InputError


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    add = parser.add_argument
    add("--cfg", help="a cfg file, yolov4-tiny-cmbn.cfg or yolov4-cmbn.cfg (default: that of --weights, or the latter)")
    add("--data", help=f"{cli.DATA_HELP}; with --resume, its new path")
    add("--weights", help="fine-tune a checkpoint, a Darknet file, timm/resnet18.a1_in1k, yolov4.conv.137 or the like")
    add("--out", metavar="DIR", help="a new directory for the run (default: runs/NAME)")
    add("--resume", metavar="DIR", help="resume the run in this directory")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--iterations", type=int, metavar="N", help="weight updates; rescales the cfg's schedule")
    length.add_argument("--epochs", type=float, metavar="N", help="passes over the data; rescales the cfg's schedule")
    add("--lr", type=float, help="the peak learning rate (default: the cfg's)")
    add("--freeze", metavar="backbone|N", help="do not train the backbone, or the first N layers")
    add("--set", action="append", type=parse_assignment, metavar="KEY=VALUE", help="a [net] or head key; repeatable")
    add("--batch", type=int, metavar="N", help="images per update (default: the cfg's)")
    add("--subdivisions", type=int, metavar="N", help="mini-batches per update; more need less memory")
    add("--norm", choices=NORMS, help="the method of all normalized layers (default: the cfg's; cmbn below 4 images)")
    add("--recompute", action="store_true", default=None, help="recompute norms and activations to save memory")
    add("--cuda-graphs", action=argparse.BooleanOptionalAction, help="replay steps as CUDA graphs (default: on a GPU)")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    add("--workers", type=int, metavar="N", help="loader processes (default: chosen for the device)")
    cli.add_tile_size_flag(parser)
    cli.add_compute_flags(parser)
    return cli.run_command(parser, run_training, argv)


def parse_assignment(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not (key and value):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, such as mosaic=0, not {text}")
    return key.strip(), value


def run_training(args: argparse.Namespace) -> int:
    from cmbn.utils.logging import is_main_process

    options = {name: value for name, value in vars(args).items() if value is not None}
    if run_directory := options.pop("resume", None):
        if conflicts := sorted(options.keys() - {"cuda_graphs", "data", "device", "precision", "recompute", "workers"}):
            raise InputError(f"--resume keeps the run's own settings. Remove --{conflicts[0].replace('_', '-')}.")
        run = cmbn.resume(run_directory, **options)
    else:
        if args.cfg:
            load_config(args.cfg)  # Reject an invalid cfg before the slow import of torch.
        options["set"] = dict(args.set or ())
        run = cmbn.fit(**options)
    if not is_main_process():
        return 0
    export_flags = "--format", "darknet", "--out", run.folder / "export" / "model.weights"
    print(f"Done. The best mAP50 is {run.map50:.3f}, saved in {run.best}. To detect and to export:")
    print(f"  {cli.format_command('detect', '--weights', run.best, '--source', run.example)}")
    print(f"  {cli.format_command('export', '--weights', run.best, *export_flags)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
