"""Graphs as graph networks, plugins, Keras and old exporters have them."""

import numpy as np
import pytest

import bnfold
from tests.nets import build, fold, ops, reasons


def summed_over_neighbours(n, start=None):
    h = n.MatMul(n.input(6, 5), n.weight(5, 4))
    messages = n.Gather(h, n.rng.integers(6, size=9))
    start = np.zeros((6, 4)) if start is None else start
    return n.ScatterND(start, n.rng.integers(6, size=(9, 1)), messages, reduction="add")


def test_a_scale_passes_a_sum_over_neighbours_and_the_bias_takes_the_shift():
    result = fold(build(lambda n: n.Relu(n.bn(n.Add(summed_over_neighbours(n), n.signed(4))))))
    assert not reasons(result)
    assert ops(result.model) == dict.fromkeys(["MatMul", "Gather", "ScatterND", "Add", "Relu"], 1)


def test_nothing_passes_a_sum_that_starts_from_other_values():
    def make(n):
        return n.Relu(n.bn(n.Add(summed_over_neighbours(n, np.ones((6, 4))), n.signed(4))))

    assert reasons(fold(build(make)))


def test_a_bn_behind_a_custom_operator_folds_into_its_reader():
    def make(n):
        y = n.conv(n.bn(n.Warp(n.image(), domain="plugins")), pad=False)
        return [n.info(y, ["n", 4, 6, 6])]

    assert ops(bnfold.fold(build(make, opset=13)).model) == {"Warp": 1, "Conv": 1}


@pytest.mark.parametrize("opset", [13, 17])
def test_a_fold_crosses_a_reshape_to_run_time_sizes(opset):
    def make(n):
        x = n.input("n", "t", 5)
        sizes = n.Concat(n.Gather(n.Shape(x), [0, 1]), [4], axis=0)
        y = n.Reshape(n.MatMul(n.Reshape(x, [-1, 5]), n.weight(5, 4)), sizes)
        return [n.info(n.Add(n.Mul(y, n.signed(4)), n.signed(4)), ["n", "t", 4])]

    assert not ops(fold(build(make, opset=opset)).model)["Mul"]


def test_a_written_out_bn_that_stays_is_listed_with_the_pads_that_keep_it():
    def make(n):
        x = n.input("n", 4, "h", "w")
        ends = n.Mul(n.Shape(x, start=2), [2, 2])
        cut = n.Slice(
            n.ConvTranspose(x, n.weight(4, 8, 3, 3), strides=[2, 2]), [0, 0], ends, [2, 3]
        )
        pads = n.Concat([0] * 6, n.Sub(ends, n.Shape(cut, start=2)), axis=0)
        y = n.Add(n.Mul(n.Pad(cut, pads), n.signed(1, 8, 1, 1)), n.signed(1, 8, 1, 1))
        return [n.info(n.Relu(y), ["n", 8, "a", "b"])]

    result = fold(build(make))
    assert ops(result.model)["Mul"] == 1
    assert "pads with zeros" in str(result.report)


def test_a_written_out_bn_is_listed_in_the_summary():
    def make(n):
        return n.Tanh(n.Add(n.Mul(n.Tanh(n.image()), n.signed(4, 1, 1)), n.signed(4, 1, 1)))

    assert "blocked ahead by Tanh" in str(fold(build(make)).report)


def test_an_operator_that_left_the_standard_is_named():
    def make(n):
        return [n.info(n.ImageScaler(n.image(), scale=2.0, bias=[0.0] * 4), ["n", 4, 8, 8])]

    with pytest.raises(bnfold.BnfoldError, match="ImageScaler"):
        bnfold.fold(build(make, opset=8, ir_version=4), opset=13)


def test_equalizing_takes_a_layer_with_one_output():
    def make(n):
        hidden = n.Relu(n.bn(n.Gemm(n.input("n", 8), n.weight(16, 8), transB=1), 16))
        return n.Squeeze(n.Gemm(hidden, n.weight(1, 16), transB=1), [1])

    assert not reasons(fold(build(make), equalize=True))
