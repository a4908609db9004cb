"""The reference networks. Each places its BatchNorms so as to need another kind of fold."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from bnfold.nn import BatchNorm1d, BatchNorm2d
from models.digits import CLASSES, PIXELS

# The activation, and the number of hidden layers.
PERCEPTRONS = {"relu": (nn.ReLU, 3), "sigmoid": (nn.Sigmoid, 8)}


def cnn() -> nn.Module:
    """Every BatchNorm directly follows a convolution or a linear layer."""
    return _named(
        block1=_conv_bn(1, 16, 3),
        relu1=nn.ReLU(),
        block2=_conv_bn(16, 32, 3),
        relu2=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        hidden=nn.Linear(32 * 4 * 4, 64, bias=False),
        hidden_bn=BatchNorm1d(64),
        relu3=nn.ReLU(),
        classifier=nn.Linear(64, CLASSES),
    )


def residual() -> nn.Module:
    """Pre-activation: BatchNorms read the residual stream, which has other readers too."""
    return _named(
        stem=nn.Conv2d(1, 16, 3, padding=1),
        block1=PreActivationBlock(16),
        block2=PreActivationBlock(16),
        bn=BatchNorm2d(16),
        relu=nn.ReLU(),
        pool=nn.AvgPool2d(2),
        flatten=nn.Flatten(),
        classifier=nn.Linear(16 * 4 * 4, CLASSES),
    )


def branches() -> nn.Module:
    """BatchNorms on summed branches, after a concatenation, and ahead of a linear layer."""
    return _named(
        stem=ConcatenatedBranches(1, 8),
        block=SummedBranches(16),
        pool=nn.MaxPool2d(2),
        bn=BatchNorm2d(16),
        flatten=nn.Flatten(),
        classifier=nn.Linear(16 * 4 * 4, CLASSES),
    )


def perceptron(name: str, *, batch_norm: bool = True) -> nn.Module:
    """One of `PERCEPTRONS`. A seed gives the same weights with and without `batch_norm`."""
    activation, depth = PERCEPTRONS[name]
    width = 64
    # He for ReLU and Glorot for sigmoid, since torch's default would handicap the plain network.
    initialize = nn.init.kaiming_normal_ if activation is nn.ReLU else nn.init.xavier_normal_
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in [PIXELS] + [width] * (depth - 1):
        linear = nn.Linear(inputs, width)
        initialize(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, BatchNorm1d(width) if batch_norm else nn.Identity(), activation()]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "cnn": cnn,
    "residual": residual,
    "branches": branches,
    **{name: partial(perceptron, name) for name in PERCEPTRONS},
}


class PreActivationBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn1 = BatchNorm2d(channels)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(self.bn2(self.conv1(self.bn1(x).relu())).relu())


class ConcatenatedBranches(nn.Module):
    def __init__(self, inputs: int, outputs_each: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(inputs, outputs_each, 3, padding=1, bias=False)
        self.wide = nn.Conv2d(inputs, outputs_each, 5, padding=2, bias=False)
        self.bn = BatchNorm2d(2 * outputs_each)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(torch.cat([self.narrow(x), self.wide(x)], 1)).relu()


class SummedBranches(nn.Module):
    """A RepVGG block, which is one 3x3 convolution in inference."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.dense = _conv_bn(channels, channels, 3)
        self.pointwise = _conv_bn(channels, channels, 1)
        self.identity = BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return (self.dense(x) + self.pointwise(x) + self.identity(x)).relu()


def _conv_bn(inputs: int, outputs: int, size: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return _named(conv=conv, bn=BatchNorm2d(outputs))


def _named(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))
