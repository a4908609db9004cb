"""Linear layers in a row."""

from itertools import pairwise

import numpy as np
import pytest

import bnfold
from tests.nets import assert_same, build, fold, ops

POINT = {"kernel": (1, 1)}


def row(*layers, shape=("n", 4, "h", "w")):
    """Each layer is its number of outputs, and the other arguments of a convolution."""

    def make(n):
        x, ins = n.Tanh(n.input(*shape)), 4
        for outs, settings in layers:
            x, ins = n.conv(x, ins, outs, **settings), outs
        return x

    return make


def dense(n, x, *widths):
    for ins, outs in pairwise(widths):
        x = n.Add(n.MatMul(x, n.weight(ins, outs)), n.signed(outs))
    return x


MERGED = {
    "expanded": row((16, POINT | {"pads": [1] * 4}), (16, {"pad": False}), (4, POINT)),
    "pointwise last": row((8, {}), (4, POINT)),
    "two kernels": row((32, {"pads": [2] * 4}), (4, {"pad": False})),
    "padded, after no bias": row((8, POINT | {"bias": False}), (4, {"pads": [2, 0, 1, 1]})),
    "padded along another axis": row(
        (32, {"kernel": (1, 3), "bias": False}), (4, {"kernel": (3, 1)})
    ),
    "strided first": row((16, {"strides": [2, 2]}), (4, POINT)),
    "strided last": row((16, {"pads": [2] * 4}), (4, {"strides": [2, 3], "pad": False})),
    "both strided": row(
        (64, {"strides": [2, 2], "pads": [3] * 4}), (4, {"strides": [2, 2], "pad": False})
    ),
    "dilated": row((8, {"dilations": [2, 2]}), (4, POINT)),
    "grouped": row((16, {"group": 4}), (4, POINT | {"group": 2})),
    "inverted bottleneck": row((32, POINT | {"bias": False}), (32, {"group": 32}), (4, POINT)),
    "one axis": row((16, {"kernel": (3,)}), (4, {"kernel": (1,)}), shape=("n", 4, "w")),
    "long": row(*[(4, POINT)] * 12),
}


@pytest.mark.parametrize("make", MERGED.values(), ids=MERGED)
def test_becomes_one_convolution(make):
    assert ops(fold(build(make), sizes=(3, 8)).model) == {"Tanh": 1, "Conv": 1}


APART = {
    "bottleneck": row((1, POINT), (4, POINT)),
    "as much arithmetic": row((2, POINT), (4, POINT)),
    "separable": row((4, {"group": 4}), (4, POINT)),
    "bias meets padding": row((16, POINT), (4, {})),
    "kernel meets padding": row((32, {"bias": False}), (4, {})),
    "would be dilated": row((16, POINT | {"strides": [2, 2], "bias": False}), (4, {})),
    "read twice": lambda n: [y := n.conv(n.image(), 4, 16), n.pointwise(y, 16, 4)],
    "other axes": lambda n: n.MatMul(n.conv(n.image(), 4, 8), n.weight(8, 2)),
    "pooled last": lambda n: n.AveragePool(
        n.pointwise(n.image()), kernel_shape=[2, 2], strides=[2, 2]
    ),
}


@pytest.mark.parametrize("make", APART.values(), ids=APART)
def test_stays_apart(make):
    model = build(make)
    assert fold(model, sizes=(3, 8)).model == model


@pytest.mark.parametrize(
    ("shape", "left"), [(("n", 4), {"Gemm": 1}), (("n", 3, 4), {"MatMul": 1, "Add": 1})]
)
def test_dense_layers_become_one(shape, left):
    assert ops(fold(build(lambda n: dense(n, n.input(*shape), 4, 16, 16, 3))).model) == left


def test_a_low_rank_adapter_joins_its_layer():
    def make(n):
        x = n.input("n", 3, 8)
        adapter = n.MatMul(n.MatMul(x, n.weight(8, 2)), n.weight(2, 8))
        return n.Add(n.MatMul(x, n.weight(8, 8)), n.Mul(adapter, np.array(0.25)))

    assert ops(fold(build(make)).model) == {"MatMul": 1}


def test_a_bn_ahead_is_folded_rather_than_shut_out_by_the_padding():
    model = build(lambda n: n.conv(n.conv(n.bn(n.image()), 4, 8, (1, 1), bias=False), 8, 4))
    assert ops(fold(model).model) == {"Conv": 2}


@pytest.mark.parametrize("options", [{"merge": False}, {"keep": "Conv_*"}, {"adjacent_only": True}])
def test_they_stay_on_request(options):
    model = build(MERGED["expanded"])
    assert fold(model, **options).model == model


@pytest.mark.parametrize("size", [6, 7, 8])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(2, 2, 1), (3, 2, 1), (2, 3, 0), (3, 2, 0)])
def test_a_size_after_ceil_mode_is_the_runtimes(size, kernel, stride, pad):
    def make(n):
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        y = n.pointwise(n.MaxPool(n.input(1, 4, size, size), ceil_mode=1, **window))
        return [n.info(n.conv(y, auto_pad="SAME_UPPER", strides=[2, 2]))]

    model = build(make)
    model.graph.ClearField("value_info")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert_same(model, bnfold.fold(model, verify=False).model)
