"""A stride moves upstream."""

import pytest
import torch
from torch import nn

import bnfold
from bnfold.onnx_model import protos
from tests import modules
from tests.nets import assert_same, build, fold, ops


def strided(n, x, strides=(2, 2)):
    return n.conv(x, kernel=(1, 1), strides=strides)


def start(n):
    return n.Relu(n.conv(n.input("n", 4, "h", "w")))


def block(n):
    x = start(n)
    return n.Relu(n.Add(n.bn(n.pointwise(n.Relu(n.conv(n.Relu(n.pointwise(x)))))), x))


def gated(n):
    y = n.conv(x := start(n))
    return strided(n, n.Mul(n.Mul(y, n.Sigmoid(y)), n.GlobalAveragePool(x)))


# With the strides of the layers afterwards.
MOVED = {
    "past a residual sum": (
        lambda n: [strided(n, y := block(n)), strided(n, y)],
        [1, 1, 2, 1, 1, 1],
    ),
    "past gates": (gated, [1, 2, 1]),
    "along one axis": (lambda n: strided(n, start(n), (3, 1)), [3, 1]),
}
LEFT = {
    "another reader": lambda n: [strided(n, y := start(n)), n.pointwise(y)],
    "other strides": lambda n: [strided(n, y := start(n)), strided(n, y, (1, 2))],
    "a wider kernel": lambda n: n.conv(start(n), strides=(2, 2)),
    "padding": lambda n: n.conv(start(n), kernel=(1, 1), strides=(2, 2), pads=[1] * 4),
    "an output": lambda n: [strided(n, y := start(n)), y],
    "its sizes are used": lambda n: [strided(n, y := start(n)), n.Shape(y)],
    "a dilation": lambda n: strided(n, n.Relu(n.conv(n.image(), dilations=(2, 2)))),
    "a factor for each column": lambda n: strided(n, n.Mul(n.Tanh(n.conv(n.image())), n.signed(8))),
}


def strides(model):
    layers = (node for node in model.graph.node if node.op_type == "Conv")
    return [protos.attributes(node).get("strides", [1])[0] for node in layers]


@pytest.mark.parametrize(("make", "wanted"), MOVED.values(), ids=MOVED)
def test_moved(make, wanted):
    folded = fold(model := build(make), sizes=(1, 4, 7)).model
    assert strides(folded) == wanted
    assert strides(unmerged := bnfold.fold(model, merge=False).model) == strides(model)
    assert "MaxPool" not in ops(unmerged)
    assert_same(model, folded, sizes=(2, 3))


@pytest.mark.parametrize("make", LEFT.values(), ids=LEFT)
def test_left(make):
    assert fold(model := build(make), sizes=(5,)).model == model


def test_a_module_whose_sum_is_in_place():
    def forward(m, x):
        x = m.first(x)
        x += m.body(x)
        return m.last(x.relu_())

    body = nn.Sequential(modules.conv(), nn.Tanh(), modules.conv(), modules.bn())
    model = modules.Custom(lambda m, x: m.last((m.body(x) + x).relu_()), body=body)
    model.last = modules.conv(kernel=1, stride=2)
    folded, x = modules.fold(modules.trained(model)).model, torch.randn(1, 4, 13, 18)
    assert "slice" in folded.folded.code
    torch.testing.assert_close(folded(x), model(x), rtol=1e-4, atol=1e-4)
    model.function, model.first = forward, modules.conv()
    modules.fold(model.eval())
