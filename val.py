"""Score a detector on labeled images: Darknet's AP50 and COCO's AP, per class and overall."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path

import cmbn
from cmbn.commands.result_files import check_replaceable, is_validation_result
from cmbn.utils import cli
from cmbn.utils.files import write_json


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    cli.add_detector_flags(parser, precision="fp32")
    parser.add_argument("--data", required=True, help=cli.DATA_HELP)
    parser.add_argument("--split", default="val", choices=("train", "val", "test"), help="(default: val)")
    cli.add_threshold_flags(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the scores to this file")
    parser.add_argument("--out", metavar="DIR", help="also write report.html, errors.csv and plots there")
    return cli.run_command(parser, run_validation, argv)


def run_validation(args: argparse.Namespace) -> int:
    from tabulate import tabulate

    from cmbn.engine.evaluation.coco import STANDARD_MAX_DETECTIONS

    check_replaceable(args.json, is_validation_result)
    detector = cmbn.load(**cli.get_detector_options(args))
    scores = cmbn.evaluate(detector, args.data, args.split, conf=args.conf, iou=args.iou, out=args.out)
    rows = [(row.name, row.boxes, row.ap50, row.coco_ap, row.counts) for row in scores.classes]
    box_count = sum(row.boxes for row in scores.classes)
    rows.append((f"all, on {scores.images} images", box_count, scores.map50, scores.coco_ap, scores.counts))
    cells = [(*row, *astuple(counts), counts.f1, counts.precision, counts.recall) for *row, counts in rows]
    headers = ("class", "boxes", "AP50", "COCO AP", "TP", "FP", "FN", "IoU", "F1", "precision", "recall")
    print(tabulate(cells, headers, floatfmt=".3f", missingval="-", disable_numparse=[0]))
    for prefix, conf, counts in (
        ("At", scores.conf, scores.counts),
        ("Best F1 at", scores.best_conf, scores.best_counts),
    ):
        if counts:
            summary = f"precision {counts.precision:.3f}, recall {counts.recall:.3f}, F1 {counts.f1:.3f}"
            print(f"{prefix} --conf {conf}: {summary}.")
    if scores.coco_max_detections != STANDARD_MAX_DETECTIONS:
        print(
            f"COCO AP counts up to {scores.coco_max_detections:,} detections per image and class, "
            f"because the data has more boxes than the standard limit of {STANDARD_MAX_DETECTIONS}."
        )
    if args.json:
        write_json(args.json, asdict(scores))
    return 0


if __name__ == "__main__":
    sys.exit(main())
