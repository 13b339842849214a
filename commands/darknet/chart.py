"""Darknet's chart of a run."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...cfg import Net
from ...engine.evaluation.plots import open_figure


def draw_chart(
    name: str, net: Net, iteration: int, losses: Sequence[float], map_history: Sequence[tuple[int, float]]
) -> None:
    """Plot the `losses` up to `iteration` and the `map_history` in `chart.png` and `chart_<name>.png`."""
    with open_figure(Path("chart.png"), 10, 10) as figure:
        axes = figure.subplots()
        axes.plot(range(iteration - len(losses) + 1, iteration + 1), losses, "C0")
        axes.set(xlim=(0, net.max_batches), ylim=(0, net.max_chart_loss), xlabel="Iteration", ylabel="Average loss")
        axes.set_title(f"Average loss {losses[-1]:.4f} at iteration {iteration}")
        axes.grid(alpha=0.3)
        if map_history:
            iterations, values = np.array(map_history).T
            (right := axes.twinx()).plot(iterations, 100 * values, "C3o-", clip_on=False)
            right.set(ylim=(0, 100), ylabel=f"mAP, % (best {100 * values.max():.1f})")
    shutil.copyfile("chart.png", f"chart_{name}.png")
