"""`detector calc_anchors`."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from ...data.anchors import compute_kmeans_anchors, get_box_sizes
from ...data.reader import read_dataset
from ...engine.evaluation.plots import plot_sizes
from ...utils.files import write_text


def run_subcommand(args: Namespace) -> int:
    """Cluster the training boxes of `args.data`, and write Darknet's two result files."""
    dataset = read_dataset(args.data, "train", decode=False, hold_out=False)
    samples = dataset.splits["train"]
    sizes = get_box_sizes(samples, args.width, args.height)
    clusters = compute_kmeans_anchors(sizes, args.num_of_clusters)
    class_ids = np.concatenate([sample.labels[:, 0] for sample in samples]).astype(int)
    counters = f"counters_per_class = {', '.join(map(str, np.bincount(class_ids, minlength=len(dataset.names))))}"
    anchor_text = clusters.format_sizes(0 if args.width > 32 else 4)  # A small width is in cells, for [region].
    write_text(Path("counters_per_class.txt"), counters)
    write_text(Path("anchors.txt"), anchor_text)
    print(f"\n num_of_clusters = {args.num_of_clusters}, width = {args.width}, height = {args.height} ")
    print(f"\n{counters}\n\n avg IoU = {100 * clusters.iou:.2f} % ")
    print(f"\nSaving anchors to the file: anchors.txt \nanchors = {anchor_text}")
    if args.show:
        plot_sizes(Path("cloud.png"), sizes, clusters.sizes)
    return 0
