"""The picture of the comparison with and without BatchNorm."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from models.trial import TARGET_ACCURACY, Trial

STYLES = {
    False: {"color": "#d55e00", "label": "without BatchNorm", "linestyle": "--"},
    True: {"color": "#0072b2", "label": "with BatchNorm", "linestyle": "-"},
}


def plot_trials(results: dict[str, dict[bool, list[Trial]]], path: Path) -> None:
    """One row for each network. Lines are medians over the seeds, and bands their range."""
    figure = Figure(figsize=(12, 3 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 3, squeeze=False)
    for (name, sides), (accuracy, gradient, gap) in zip(results.items(), rows, strict=True):
        for batch_norm, trials in sides.items():
            style, steps = STYLES[batch_norm], trials[0].steps
            depths = range(1, len(trials[0].gradient_norms) + 1)
            _draw(accuracy, steps, [trial.test_accuracy for trial in trials], style)
            _draw(gradient, depths, [trial.gradient_norms for trial in trials], style)
            _draw(gap, steps, [trial.gaps for trial in trials], style)
        accuracy.axhline(TARGET_ACCURACY, color="grey", linewidth=0.8, linestyle=":")
        accuracy.set(title=f"{name}: test accuracy", xlabel="step", xscale="log", ylim=(0, 1))
        gradient.set(title=f"{name}: gradient norm at step 1", xlabel="hidden layer")
        gradient.set(yscale="log", xticks=depths)
        gap.set(title=f"{name}: train minus test accuracy", xlabel="step", xscale="log")
        for axes in (accuracy, gap):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    lows, highs = zip(*(gradient.get_ylim() for gradient in rows[:, 1]), strict=True)
    for gradient in rows[:, 1]:
        gradient.set_ylim(min(lows), 2 * max(highs))
    rows[0, 0].legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=100)


def _draw(axes: Axes, x: Sequence[int], seeds: list[list[float]], style: dict[str, str]) -> None:
    low, middle, high = np.quantile(seeds, [0, 0.5, 1], axis=0)
    axes.plot(x, middle, **style)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.spines[["top", "right"]].set_visible(False)
