"""Plots of box sizes and detection metrics. matplotlib is slow to import, so each function imports it lazily."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ...utils.boxes import Floats
from ...utils.files import open_atomic
from .metrics import BACKGROUND, CONF_GRID, ClassMatches, sum_counts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Above these limits, the classes with the most targets are shown.
MAX_CURVE_CLASSES = 10
MAX_CONFUSION_CLASSES = 30


@contextmanager
def open_figure(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yield a figure of `width` by `height` inches, and save it to `path` on exit."""
    from matplotlib.figure import Figure

    yield (figure := Figure((width, height), 100, layout="constrained"))
    with open_atomic(path) as file:
        figure.savefig(file, format="png")


def plot_sizes(path: Path, sizes: Floats, anchors: Floats) -> None:
    """Save a scatter plot of the box `sizes` and the `anchors`, both (N, 2), to `path`."""
    with open_figure(path, 6, 6) as figure:
        axes = figure.subplots()
        axes.plot(*sizes[:: len(sizes) // 20_000 + 1].T, ".", markersize=3, alpha=0.3, label="Boxes")
        axes.plot(*anchors.T, "C3X", markersize=9, label="Anchors")
        axes.loglog(base=2)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
        axes.set(xlabel="Width in input pixels", ylabel="Height")
        axes.legend()


def plot_precision(path: Path, class_matches: Sequence[ClassMatches], names: Sequence[str]) -> None:
    """Save the precision-recall and threshold curves of `class_matches`, labeled with `names`, to `path`."""
    from ...utils.fonts import get_text_properties

    recalls = np.linspace(0, 1, 201)
    thresholds = CONF_GRID
    curves = {
        class_id: matches.interpolate_precision(len(recalls))
        for class_id, matches in enumerate(class_matches)
        if matches.target_count
    }
    shown = sorted(sorted(curves, key=lambda class_id: -class_matches[class_id].target_count)[:MAX_CURVE_CLASSES])
    with open_figure(path, 12, 4.5) as figure:
        left, right = figure.subplots(1, 2)
        lines = [left.plot(recalls, curves[class_id], linewidth=1)[0] for class_id in shown]
        lines += left.plot(recalls, np.mean(list(curves.values()), 0), "k", linewidth=2.5)
        left.set(xlabel="Recall", ylabel="Precision", title="At IoU 0.5")
        labels = [*(f"{names[class_id]} {class_matches[class_id].compute_ap():.3f}" for class_id in shown), "mean"]
        legend = figure.legend(lines, labels, loc="outside left center")
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(**get_text_properties(label, 9))
        totals = [sum_counts(class_matches, conf) for conf in thresholds]
        for metric in ("precision", "recall", "f1"):
            values = [getattr(counts, metric) if counts.tp + counts.fp else np.nan for counts in totals]
            right.plot(thresholds, values, label=metric.capitalize())
        right.set(xlabel="Confidence threshold", title="All classes")
        right.legend()
        for axes in (left, right):
            axes.set(xlim=(0, 1), ylim=(0, 1.02))
            axes.grid(alpha=0.3)


def plot_confusion(path: Path, pairs: NDArray[np.intp], names: Sequence[str], conf: float) -> None:
    """Save the confusion matrix of `pairs` at `conf`, (N, 2) true and predicted indices into `names`, to `path`."""
    from ...utils.fonts import get_text_properties

    target_counts = np.bincount(pairs[pairs[:, 0] != BACKGROUND, 0], minlength=len(names))
    shown = sorted(np.argsort(-target_counts, kind="stable")[:MAX_CONFUSION_CLASSES].tolist())
    labels = [*(names[class_id] for class_id in shown), *["(others)"] * (len(shown) < len(names)), "(background)"]
    matrix_indices = np.full(len(names) + 1, len(shown))
    matrix_indices[shown] = range(len(shown))
    matrix_indices[BACKGROUND] = len(labels) - 1
    matrix = np.zeros((len(labels), len(labels)), int)
    np.add.at(matrix, tuple(matrix_indices[pairs].T), 1)
    fractions = matrix / matrix.sum(1, keepdims=True).clip(1)
    side = max(5, 2 + 0.35 * len(labels))
    with open_figure(path, side, side) as figure:
        axes = figure.subplots()
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(matrix).tolist():
            color = "white" if fractions[row, column] > 0.6 else "black"
            axes.text(column, row, matrix[row, column], ha="center", va="center", color=color, size=8)
        axes.set(xlabel="Predicted class", ylabel="True class", title=f"Scores above {conf}, at IoU 0.5")
        label_properties = [get_text_properties(label, 9) for label in labels]
        for axis, rotation in ((axes.xaxis, 90), (axes.yaxis, 0)):
            axis.set_ticks(range(len(labels)), [str(each["text"]) for each in label_properties], rotation=rotation)
            for text, properties in zip(axis.get_ticklabels(), label_properties, strict=True):
                text.set(**properties)
