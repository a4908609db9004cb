"""One measured training run, for the comparison with and without BatchNorm."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

from models.digits import Digits
from models.fitting import shuffled_batches

TARGET_ACCURACY = 0.95
STEPS_BETWEEN_TESTS = 10


@dataclass
class Trial:
    # The norm of each hidden layer's weight gradient on the first batch, from the input on.
    gradient_norms: list[float] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    train_accuracy: list[float] = field(default_factory=list)
    test_accuracy: list[float] = field(default_factory=list)

    @property
    def steps_to_target(self) -> float:
        history = zip(self.steps, self.test_accuracy, strict=True)
        return next((step for step, score in history if score >= TARGET_ACCURACY), math.inf)

    @property
    def gaps(self) -> list[float]:
        pairs = zip(self.train_accuracy, self.test_accuracy, strict=True)
        return [train - test for train, test in pairs]


def run_trial(
    model: nn.Module, train: Digits, test: Digits, rate: float, steps: int, seed: int
) -> Trial:
    """Uses plain SGD, since Adam would rescale the very gradients that are being compared."""
    trial = Trial()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step, batch in enumerate(shuffled_batches(train, steps, seed), start=1):
        optimizer.zero_grad()
        F.cross_entropy(model(train.images[batch]), train.labels[batch]).backward()
        if step == 1:
            *hidden, _ = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
            trial.gradient_norms = [layer.weight.grad.norm().item() for layer in hidden]
        optimizer.step()
        if step % STEPS_BETWEEN_TESTS == 0 or step == steps:
            model.eval()
            with torch.no_grad():
                trial.train_accuracy.append(train.accuracy(model(train.images)))
                trial.test_accuracy.append(test.accuracy(model(test.images)))
            trial.steps.append(step)
            model.train()
    return trial
