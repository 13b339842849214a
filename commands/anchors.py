"""Fit a cfg's anchors to a dataset's boxes, and print the `anchors=` line."""

import argparse
from collections.abc import Sequence

from ..cfg import load_config
from ..cfg.anchors import get_used_anchor_indices
from ..cfg.heads import Region
from ..cfg.overrides import override_training_input
from ..utils import cli


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    parser.add_argument("--data", required=True, help=cli.DATA_HELP)
    parser.add_argument(
        "--cfg", default="yolov4-cmbn.cfg", help="supplies the input size and `num` (default: %(default)s)"
    )
    cli.add_size_flag(parser)
    cli.add_tile_size_flag(parser)
    return cli.run_command(parser, fit_anchors, argv)


def fit_anchors(args: argparse.Namespace) -> int:
    import numpy as np

    from ..data.anchors import compute_kmeans_anchors, compute_mean_best_iou, get_box_sizes
    from ..data.reader import read_dataset
    from ..utils.logging import log_message

    config = override_training_input(load_config(args.cfg), args.img_size, args.tile_size)
    net = config.net
    head = config.last_head
    in_cells = isinstance(head, Region)
    extent = config.nodes[max(config.heads)].shape if in_cells else net
    samples = read_dataset(args.data, "train", decode=False).splits["train"]
    sizes = get_box_sizes(samples, extent.width, extent.height, net.letter_box, net.tile_size)
    anchors = compute_kmeans_anchors(sizes, head.num)
    used = get_used_anchor_indices(config)
    fitted_iou = compute_mean_best_iou(sizes, anchors.sizes[[index for index in used if index < head.num]])
    cfg_iou = compute_mean_best_iou(sizes, np.array(head.sizes, np.float32)[used])
    log_message(
        f"At {net.width}x{net.height}, {len(sizes):,} boxes fit these with a mean IoU of {fitted_iou:.3f}, "
        f"and the cfg's with {cfg_iou:.3f}."
    )
    print(f"anchors={anchors.format_sizes(4 if in_cells else 0)}")
    return 0
