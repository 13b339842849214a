"""A run's progress on the terminal, as a table and as a plot."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from ....utils.files import write_text
from ....utils.logging import format_duration
from ...evaluation.plots import open_figure


class Row(TypedDict):
    iteration: int
    loss: float  # the mean since the row before
    rate: float
    map50: float
    phase: str  # of the CmBN layers
    seconds: float
    # The terms of `loss`. Rows from checkpoint format 1 lack them.
    box_loss: NotRequired[float]
    objectness_loss: NotRequired[float]
    class_loss: NotRequired[float]


PLOT_TITLES = {
    "loss": "Loss",
    "map50": "Validation mAP50",
    "rate": "Learning rate",
    "box_loss": "Box loss",
    "objectness_loss": "Objectness loss",
    "class_loss": "Class loss",
}
HEADER = f"{'iteration':>15} {'loss':>9} {'rate':>9} {'mAP50':>6}  {'phase':8} {'left':>8}"


def format_row(row: Row, total: int, remaining_seconds: float) -> str:
    progress, left = f"{row['iteration']}/{total}", format_duration(remaining_seconds)
    return f"{progress:>15} {row['loss']:9.3f} {row['rate']:9.2e} {row['map50']:6.3f}  {row['phase']:8} {left:>8}"


def write_results(directory: Path, rows: Sequence[Row]) -> None:
    write_table(directory / "results.csv", rows)
    plot_results(directory / "results.png", rows)


def write_table(path: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(Row.__annotations__), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


def plot_results(path: Path, rows: Sequence[Row]) -> None:
    with open_figure(path, 10, 6) as figure:
        for axes, (key, title) in zip(figure.subplots(2, 3).flat, PLOT_TITLES.items(), strict=True):
            axes.plot([row["iteration"] for row in rows], [row.get(key, math.nan) for row in rows], marker=".")
            axes.set(title=title, xlabel="Iteration", xlim=(0, None), ylim=(0, None))
            axes.grid(alpha=0.3)
