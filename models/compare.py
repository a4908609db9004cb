"""Train a ReLU network and a deep sigmoid network with and without BatchNorm, and compare.

python -m models.compare --plot docs/img/training.png
"""

from __future__ import annotations

import math
from itertools import product
from pathlib import Path
from statistics import mean, median_low

import click
import torch
from rich.console import Console
from rich.progress import track

from models.digits import load_split
from models.networks import PERCEPTRONS, perceptron
from models.plot import plot_trials
from models.trial import TARGET_ACCURACY, Trial, run_trial

# Several, so that the result does not rest on a rate that suits only one side.
RATES = (0.01, 0.1, 1.0)
PLOTTED_RATE = 0.1


@click.command(help=__doc__.splitlines()[0])
@click.option("--seeds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--steps", type=click.IntRange(min=1), default=1000, show_default=True)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="An image to write.")
def main(seeds: int, steps: int, plot: Path | None) -> None:
    train, test = load_split()
    results: dict[tuple[str, float, bool], list[Trial]] = {}
    runs = list(product(PERCEPTRONS, RATES, (False, True), range(seeds)))
    for name, rate, batch_norm, seed in track(runs, "training", console=Console(stderr=True)):
        torch.manual_seed(seed)
        trial = run_trial(perceptron(name, batch_norm=batch_norm), train, test, rate, steps, seed)
        results.setdefault((name, rate, batch_norm), []).append(trial)

    click.echo(
        f"| Network | Rate | BatchNorm | Steps to {TARGET_ACCURACY:.0%} | Test accuracy, % "
        "| Train minus test, points | Gradient, first / last layer |\n" + "|---" * 7 + "|"
    )
    for (name, rate, batch_norm), trials in results.items():
        cells = [name, f"{rate:g}", "yes" if batch_norm else "no", *summarize(trials)]
        click.echo(f"| {' | '.join(cells)} |")
    if plot is not None:
        plotted = {
            name: {bn: results[name, PLOTTED_RATE, bn] for bn in (False, True)}
            for name in PERCEPTRONS
        }
        plot.parent.mkdir(parents=True, exist_ok=True)
        plot_trials(plotted, plot)


def summarize(trials: list[Trial]) -> list[str]:
    steps = [trial.steps_to_target for trial in trials]
    low, middle, high = (
        "never" if math.isinf(value) else str(value)
        for value in (min(steps), median_low(steps), max(steps))
    )
    accuracies = [100 * trial.test_accuracy[-1] for trial in trials]
    ratios = [trial.gradient_norms[0] / trial.gradient_norms[-1] for trial in trials]
    return [
        middle if low == high else f"{middle} ({low} to {high})",
        f"{mean(accuracies):.1f} ({min(accuracies):.1f} to {max(accuracies):.1f})",
        f"{round(mean(100 * trial.gaps[-1] for trial in trials), 1) + 0.0:.1f}",
        f"{median_low(ratios):.2g}",
    ]


if __name__ == "__main__":
    main()
