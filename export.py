"""Write a model as ONNX, or as the .weights, .cfg and .names files that Darknet and OpenCV 4 read."""

import argparse
import sys
from collections.abc import Sequence

import cmbn
from cmbn.utils import cli
from cmbn.utils.errors import InputError

AXES = ("batch", "size")


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    cli.add_model_flags(parser)
    parser.add_argument(
        "--format", choices=("darknet", "onnx"), help="(default: onnx for an --out of x.onnx, or darknet)"
    )
    parser.add_argument(
        "--out", metavar="FILE", help="x.onnx, or x.weights with x.cfg and x.names (default: runs/export)"
    )
    add = parser.add_argument_group("for ONNX", argument_default=argparse.SUPPRESS).add_argument
    add("--img-size", type=cli.parse_size, metavar="SIZE", help="416 or 640x384 (default: the cfg's)")
    add("--batch", type=cli.parse_count, metavar="N", help="(default: 1)")
    add("--dynamic", nargs="*", choices=AXES, help="the dynamic axes; without a value, both")
    add("--half", action="store_true", help="float16 weights and layers; the input, decoding and outputs stay float32")
    add("--int8", action="store_true", help="8-bit layers for CPUs, within 0.01 of the mAP50 on --data")
    add("--data", help=f"for --int8: {cli.DATA_HELP}")
    add("--nms", action="store_true", help="add NMS by plain IoU to the graph")
    add("--conf", type=cli.parse_fraction, help="the score threshold of --nms (default: 0.25)")
    add("--iou", type=cli.parse_fraction, help="the IoU threshold of --nms (default: 0.45)")
    add("--raw-heads", action="store_true", help="omit the box decoding")
    add("--opset", type=int, metavar="N", help="11 to 20 (default: 17)")
    return cli.run_command(parser, export_model, argv)


def export_model(args: argparse.Namespace) -> int:
    options = dict(vars(args))
    export_format = options.pop("format") or ("onnx" if str(args.out).endswith(".onnx") else "darknet")
    if export_format == "darknet":
        for name in options.keys() - {"weights", "out", "cfg", "names"}:
            raise InputError(f"--{name.replace('_', '-')} is for --format onnx.")
        print(*cmbn.export_darknet(**options), sep="\n")
        return 0
    if options.keys() & {"conf", "iou"} and "nms" not in options:
        raise InputError("--conf and --iou are for --nms. Without it, the graph returns every box.")
    if options.get("dynamic") == []:
        options["dynamic"] = AXES
    print(cmbn.export_onnx(**options))
    return 0


if __name__ == "__main__":
    sys.exit(main())
