"""Time and memory of a training step of bnfold's BatchNorm2d, as ratios to torch's.

python benchmarks/training/layer.py [--shape 32 64 56 56] [--device cuda]
"""

from __future__ import annotations

import random
import time
from statistics import quantiles

import click
import torch
from torch import Tensor, nn

from bnfold.nn import BatchNorm2d

WARM_UP_ROUNDS = 3


@click.command(help=__doc__.splitlines()[0])
@click.option(
    "--shape", type=click.IntRange(min=1), nargs=4, default=(32, 64, 56, 56), show_default=True
)
@click.option("--rounds", type=click.IntRange(min=2), default=60, show_default=True)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
def main(shape: tuple[int, int, int, int], rounds: int, device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("--device cuda needs a CUDA device, and torch finds none")
    click.echo(f"{shape} on {device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    ours, theirs = BatchNorm2d(shape[1]).to(device), nn.BatchNorm2d(shape[1]).to(device)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch.randn(shape, device=device).to(memory_format=layout).requires_grad_()
        low, middle, high = quantiles(time_ratios(ours, theirs, x, rounds))
        our_bytes, their_bytes = saved_bytes(ours, x), saved_bytes(theirs, x)
        click.echo(
            f"{str(layout).removeprefix('torch.'):<18} "
            f"time {middle:.2f}x (quartiles {low:.2f} to {high:.2f}), "
            f"saved for backward {our_bytes / their_bytes:.2f}x ({our_bytes} / {their_bytes} bytes)"
        )


def time_ratios(ours: nn.Module, theirs: nn.Module, x: Tensor, rounds: int) -> list[float]:
    """Each round times both in random order, so that a drifting machine favours neither."""
    upstream, ratios = torch.randn_like(x), []
    for _ in range(WARM_UP_ROUNDS + rounds):
        seconds = {
            layer: time_step(layer, x, upstream) for layer in random.sample([ours, theirs], 2)
        }
        ratios.append(seconds[ours] / seconds[theirs])
    return ratios[WARM_UP_ROUNDS:]


def time_step(layer: nn.Module, x: Tensor, upstream: Tensor) -> float:
    wait_for_device = torch.get_device_module(x.device).synchronize
    wait_for_device()
    start = time.perf_counter()
    torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream)
    wait_for_device()
    return time.perf_counter() - start


def saved_bytes(layer: nn.Module, x: Tensor) -> int:
    sizes: list[int] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.nbytes), id):
        layer(x)
    return sum(sizes)


if __name__ == "__main__":
    main()
