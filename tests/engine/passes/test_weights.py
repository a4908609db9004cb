"""Weights that are normalized in every run."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bnfold
from tests import modules
from tests.nets import build, fold, ops


def normalized(n, weight):
    return n.Mul(n.Div(weight, n.ReduceL2(weight, [1, 2, 3])), n.signed(4, 1, 1, 1))


def test_a_normalized_weight_is_stored():
    model = build(
        lambda n: n.Conv(n.image(), normalized(n, n.constant(n.weight(4, 4, 3, 3)))), opset=18
    )
    assert ops(fold(model).model) == {"Conv": 1}
    assert bnfold.fold(model, adjacent_only=True).model == model


def shared(n):
    weight, x = n.constant(n.weight(4, 4, 3, 3)), n.image()
    return n.Conv(x, normalized(n, weight)), n.Conv(x, weight)


def low_rank(n):
    product = n.MatMul(n.weight(4, 1), n.weight(1, 36))
    return n.Conv(n.image(), normalized(n, n.Reshape(product, [4, 4, 3, 3])))


def fake_quantized(n):
    grid = np.array(0.01), np.array(0, np.int8)
    weight = normalized(n, n.constant(n.weight(4, 4, 3, 3)))
    return n.Conv(n.image(), n.DequantizeLinear(n.QuantizeLinear(weight, *grid), *grid))


@pytest.mark.parametrize("make", [shared, low_rank, fake_quantized])
def test_no_weight_grows_and_no_quantizer_goes(make):
    model = build(make, opset=18)
    assert fold(model).model == model


class Standardized(nn.Conv2d):
    def forward(self, x):
        rows = F.batch_norm(self.weight.reshape(1, 4, -1), None, None, training=True)
        return F.conv2d(x, rows.reshape_as(self.weight), self.bias)


LAYERS = {
    "standardized": lambda: Standardized(4, 4, 3),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
    "weight_norm as a hook": lambda: nn.utils.weight_norm(nn.Conv2d(4, 4, 3)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_a_modules_normalized_weight_is_stored(make, tmp_path):
    torch.manual_seed(0)
    model = modules.trained(nn.Sequential(make(), nn.Tanh()))
    assert modules.fold(model).report.after.nodes == 2
    assert bnfold.export(model, modules.image(), tmp_path / "m.onnx").after.nodes == 2
