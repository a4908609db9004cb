"""scikit-learn's bundled 8x8 handwritten digits, which need no download."""

from __future__ import annotations

from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor

CLASSES = 10
PIXELS = 8 * 8
BRIGHTEST = 16


class Digits(NamedTuple):
    """Images of shape (N, 1, 8, 8) with values from 0 to 1, and their labels."""

    images: Tensor
    labels: Tensor

    def accuracy(self, logits: Tensor) -> float:
        return (logits.argmax(1) == self.labels).double().mean().item()


def load_split() -> tuple[Digits, Digits]:
    """The training images, and the quarter that is held out: always the same ones."""
    data = load_digits()
    images = torch.tensor(data.images / BRIGHTEST, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(data.target, dtype=torch.long)
    train, test = train_test_split(
        range(len(labels)), test_size=0.25, stratify=data.target, random_state=0
    )
    return Digits(images[train], labels[train]), Digits(images[test], labels[test])
