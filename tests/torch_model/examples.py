"""Modules that several test files use."""

import dataclasses

import pytest
import timm.layers
import torch
import torch.nn.functional as F
import torchvision.ops
from torch import nn

import bnfold
from tests.modules import Custom, bn, conv

both_modes = pytest.mark.parametrize("keep_class", [False, True], ids=["graph", "class"])


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.ones(1, 4, 1, 1)) for _ in range(2))
        self.register_buffer("moving_mean", torch.zeros(1, 4, 1, 1))
        self.register_buffer("moving_var", torch.ones(1, 4, 1, 1))

    def forward(self, x):
        mean, var = self.moving_mean.to(x.device), self.moving_var
        y = self.gamma * ((x - mean) / torch.sqrt(var + 1e-5)) + self.beta
        self.moving_mean, self.moving_var = mean.data, var.data
        return y


class Functional(HandWritten):
    def forward(self, x):
        tensors = self.moving_mean, self.moving_var, self.gamma, self.beta
        return F.batch_norm(x, *(tensor.flatten() for tensor in tensors))


class WithTanh(nn.BatchNorm2d):
    def forward(self, x):
        return torch.tanh(super().forward(x))


NORMS = {
    "plain": bn,
    "sync": lambda: nn.SyncBatchNorm(4),
    "no affine": lambda: bn(affine=False),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "frozen": lambda: torchvision.ops.FrozenBatchNorm2d(4),
    "timm": lambda: timm.layers.BatchNormAct2d(4, act_layer=nn.SiLU),
    "ours": lambda: bnfold.nn.BatchNorm2d(4),
    "hand-written": HandWritten,
    "functional": Functional,
    "subclass": lambda: WithTanh(4),
}


def of(function):
    return Custom(function, conv=conv(), other=conv(kernel=1), bn=bn())


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: dict


class Rich(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.bn = nn.Embedding(3, 4), conv(), bn()

    def forward(self, x, ids, mask=None, scale=1, unused=None):
        y = self.bn(self.conv(x)) + self.embed(ids)[:, :, None, None]
        return Scores(y.masked_fill(mask, 0) * scale, {"best": [y.argmax(1), None], "tag": "a"})
