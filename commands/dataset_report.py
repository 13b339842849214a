"""The report of `cmbn check`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.random import default_rng
from tabulate import tabulate

from ..cfg import Config, load_config
from ..cfg.overrides import Size, override_training_input
from ..data import check
from ..data.anchors import compute_mean_best_iou
from ..data.augment import Augmentation
from ..data.dataset import DatasetSplits, Diagnostics, Sample
from ..data.reader import DatasetReader
from ..engine.evaluation.plots import plot_sizes
from ..utils.drawing import labels_to_detections, make_grid, to_bgr_image
from ..utils.errors import MAX_LISTED_ERRORS, raise_if_errors, truncate_lines
from ..utils.files import StrPath, increment_path, write_text
from ..utils.images import read_image, write_image

PREVIEW_IMAGE_COUNT = 16  # images


def report_dataset(
    data: StrPath, cfg: StrPath, size: Size | None, tile_size: Size | None, out: Path | None, decode: bool
) -> None:
    """Print the report on `data` for `cfg` at `size` and `tile_size`, and plot in `out`. `decode` checks each image."""
    diagnostics = Diagnostics()
    with diagnostics.collect_errors():
        config = override_training_input(load_config(cfg), size, tile_size)
    with diagnostics.collect_errors():
        reader = DatasetReader(data)
        dataset = reader.read_splits(decode=decode)
    raise_if_errors(diagnostics.errors)
    samples = dataset.splits.get("train") or next(iter(dataset.splits.values()))
    sizes = check.get_input_box_sizes(config, samples)
    anchors = check.get_input_anchors(config)
    net = config.net
    low, median, high = np.percentile(np.sqrt(sizes.prod(1)), (5, 50, 95))
    print(format_counts_table(dataset))
    print(
        f"\nAt {net.width}x{net.height}, a median box is {median:.0f} pixels a side; 90% are {low:.0f} to {high:.0f}."
    )
    print(f"They fit the anchors of {cfg} with a mean IoU of {compute_mean_best_iou(sizes, anchors):.2f}.")
    output_directory = out or increment_path(Path("runs", "check"))
    file_warnings = reader.diagnostics.warnings
    warnings = [*check.find_dataset_warnings(dataset, config), *truncate_lines(file_warnings)]
    print("\n".join(f"warning: {warning}" for warning in warnings) or "Nothing is wrong.")
    if len(file_warnings) > MAX_LISTED_ERRORS:
        write_text(path := increment_path(output_directory / "warnings.txt"), "\n".join(file_warnings) + "\n")
        print(f"{path} lists all {len(file_warnings):,} warnings about files.")

    plot_paths = [increment_path(output_directory / name) for name in ("labelled.jpg", "augmented.jpg", "sizes.png")]
    previews = [samples[index] for index in default_rng(0).permutation(len(samples))[:PREVIEW_IMAGE_COUNT]]
    write_image(
        plot_paths[0],
        make_grid([(read_image(s.image), labels_to_detections(s.labels)) for s in previews], dataset.names, False),
    )
    write_image(plot_paths[1], make_grid(list(iter_augmented_images(previews, samples, config)), dataset.names, False))
    plot_sizes(plot_paths[2], sizes, anchors)
    print(f"Saved {', '.join(map(str, plot_paths))}.")


def format_counts_table(dataset: DatasetSplits) -> str:
    columns: dict[str, list[object]] = {"class": [*dataset.names, "all"]}
    for split, samples in dataset.splits.items():
        boxes, images = check.count_classes(samples, len(dataset.names))
        columns |= {f"{split} images": [*images, len(samples)], f"{split} boxes": [*boxes, boxes.sum()]}
    return tabulate(columns, "keys", disable_numparse=[0])


def iter_augmented_images(
    previews: Sequence[Sample], samples: Sequence[Sample], config: Config
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    net = config.net
    rng = default_rng(0)
    for sample in previews:
        canvas = np.empty((net.height, net.width, net.channels), np.uint8)
        labels = Augmentation.from_config(config).augment_sample(canvas, sample, samples, rng)
        yield to_bgr_image(canvas), labels_to_detections(labels)
