"""The training loop, in one process or on every rank of a process group."""

from __future__ import annotations

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from bnfold.nn import convert, recalibrate
from models.digits import Digits

BATCH_SIZE = 64
PEAK_RATE = 0.01


def shuffled_batches(data: Digits, steps: int, seed: int) -> Tensor:
    """One row of indices for each step. Epochs run into each other, so every batch is full."""
    generator = torch.Generator().manual_seed(seed)
    size, needed = len(data.labels), steps * BATCH_SIZE
    epochs = [torch.randperm(size, generator=generator) for _ in range(needed // size + 1)]
    return torch.cat(epochs)[:needed].reshape(steps, BATCH_SIZE)


def fit(model: nn.Module, data: Digits, steps: int, seed: int = 0) -> nn.Module:
    """Train and recalibrate `model`, and return it in eval mode.

    Ranks split each batch among them, so their number changes nothing but rounding.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    device = next(model.parameters()).device
    images, labels = data.images.to(device), data.labels.to(device)
    runner = nn.parallel.DistributedDataParallel(convert(model, sync=True)) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=steps)

    runner.train()
    batches = shuffled_batches(data, steps, seed)
    for batch in track(batches, "training", console=Console(stderr=True), disable=rank > 0):
        share = batch[rank::ranks]
        loss = F.cross_entropy(runner(images[share]), labels[share], reduction="sum")
        optimizer.zero_grad()
        # DistributedDataParallel averages over ranks, whose shares may differ in size.
        (loss * ranks / BATCH_SIZE).backward()
        optimizer.step()
        schedule.step()
    return recalibrate(model, images[rank::ranks].split(256)).eval()
