"""Fine-tune a reference network on mirrored digits with frozen statistics, in both ways.

python -m models.finetune [NETWORK]
"""

from __future__ import annotations

import copy

import click
import torch
import torch.nn.functional as F
from torch import nn

from bnfold.nn import freeze
from models.digits import Digits, load_split
from models.fitting import fit, shuffled_batches
from models.networks import NETWORKS

RATE = 0.002


@click.command(help=__doc__.splitlines()[0])
@click.argument("network", type=click.Choice(list(NETWORKS)), default="cnn")
@click.option("--steps", type=click.IntRange(min=10), default=400, show_default=True)
def main(network: str, steps: int) -> None:
    train, test = load_split()
    torch.manual_seed(0)
    trained = fit(NETWORKS[network](), train, steps)
    train, test = (Digits(data.images.flip(-1), data.labels) for data in (train, test))
    ways = {
        "not fine-tuned": trained,
        "BatchNorms in eval mode": fine_tune(copy.deepcopy(trained).eval(), train, steps),
        "freeze, with an example": fine_tune(
            freeze(copy.deepcopy(trained), train.images[:2]).train(), train, steps
        ),
    }
    for name, model in ways.items():
        with torch.no_grad():
            click.echo(f"{name:<24} test accuracy {test.accuracy(model.eval()(test.images)):.2%}")


def fine_tune(model: nn.Module, data: Digits, steps: int) -> nn.Module:
    """In the modes that the model is in."""
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=steps)
    for batch in shuffled_batches(data, steps, seed=1):
        optimizer.zero_grad()
        F.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model


if __name__ == "__main__":
    main()
