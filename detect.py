"""Detect objects in images and video, and save copies with their boxes drawn."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import cmbn
from cmbn.commands.result_files import check_replaceable, is_coco_result, is_darknet_result
from cmbn.utils import cli
from cmbn.utils.errors import InputError
from cmbn.utils.files import increment_path


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    add = parser.add_argument
    cli.add_detector_flags(parser, precision="auto")
    add(
        "--source",
        required=True,
        nargs="+",
        help="images, videos, directories, globs, .txt lists, URLs or camera indices",
    )
    cli.add_threshold_flags(parser)
    add("--classes", nargs="+", metavar="CLASS", help="keep only these classes, by name or index (default: all)")
    add("--out", type=Path, metavar="DIR", help="for the annotated images and videos (default: runs/detect)")
    add("--json", type=Path, metavar="FILE", help="also write the detections, in the format of Darknet's -out")
    add("--coco-json", type=Path, metavar="FILE", help="also write them in COCO's results format")
    add("--save-labels", action="store_true", help="also write a YOLO dataset: images, labels and data.yaml in DIR")
    add("--save-crops", action="store_true", help="also write each box as an image, in DIR/crops/CLASS")
    add("--hide-labels", action="store_true", help="draw the boxes without captions")
    add("--no-pictures", action="store_true", help="save no annotated images or videos")
    return cli.run_command(parser, detect_objects, argv)


def detect_objects(args: argparse.Namespace) -> int:
    from cmbn.engine.inference.pipeline import OutputOptions, run_detection
    from cmbn.engine.inference.sources import map_output_names

    options = OutputOptions(
        directory=args.out or increment_path(Path("runs", "detect")),
        save_images=not args.no_pictures,
        hide_labels=args.hide_labels,
        save_labels=args.save_labels,
        save_crops=args.save_crops,
        classes=args.classes,
        json=args.json,
        coco_json=args.coco_json,
    )
    check_replaceable(args.json, is_darknet_result)
    check_replaceable(args.coco_json, is_coco_result)
    if args.json and args.coco_json and args.json.resolve() == args.coco_json.resolve():
        raise InputError(f"{args.json}: --json and --coco-json name the same file. Pass two file names.")
    sources = map_output_names(args.source)
    detector = cmbn.load(**cli.get_detector_options(args))
    return int(run_detection(detector, sources, options, detector.resolve_conf(args.conf), args.iou) > 0)


if __name__ == "__main__":
    sys.exit(main())
