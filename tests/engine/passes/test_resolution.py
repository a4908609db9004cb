"""Pointwise layers beside a Resize or an average pooling."""

import numpy as np
import pytest

import bnfold
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.shapes import inferred_types
from bnfold.onnx_model.model import OnnxModel
from tests.nets import build, fold, ops

DOUBLE = np.array([1.0, 1, 2, 2])


def wide(n, channels=64):
    return n.Tanh(n.pointwise(n.input("n", 4, 8, 8), 4, channels))


def order(model):
    return [node.op_type for node in protos.nodes(model) if node.op_type != "Constant"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_layer_goes_ahead_of_an_upsampling(mode):
    model = build(lambda n: n.pointwise(n.Resize(wide(n), "", DOUBLE, mode=mode), 64, 16))
    assert order(fold(model).model) == ["Conv", "Tanh", "Conv", "Resize"]
    assert bnfold.fold(model, merge=False).model == model


def test_a_resize_to_sizes_gets_the_new_channels():
    def make(n):
        x = wide(n)
        sizes = n.Concat(n.Shape(x, end=2), np.array([20, 12]), axis=0)
        return n.pointwise(n.Resize(x, "", "", sizes, mode="linear"), 64, 16)

    assert order(fold(build(make)).model)[-1] == "Resize"


def test_a_layer_is_split_over_a_concat_and_merges_with_the_layer_before():
    def make(n):
        x = n.input("n", 4, 16, 16)
        coarse = n.pointwise(n.Tanh(n.MaxPool(x, kernel_shape=[4, 4], strides=[4, 4])), 4, 120)
        joined = n.Concat(x, n.Resize(coarse, "", np.array([1.0, 1, 4, 4]), mode="linear"), axis=1)
        return n.bn(n.pointwise(joined, 124, 32), 32)

    counts = ops(fold(build(make)).model)
    assert (counts["Conv"], counts["Concat"], counts["BatchNormalization"]) == (2, 0, 0)


def test_a_layer_goes_behind_an_average_pooling():
    def make(n):
        return n.AveragePool(n.pointwise(wide(n), 64, 64), kernel_shape=[2, 2], strides=[2, 2])

    assert order(fold(build(make)).model) == ["Conv", "Tanh", "AveragePool", "Conv"]


STAYING = {
    "a maximum": lambda n: n.MaxPool(
        n.pointwise(wide(n), 64, 64), kernel_shape=[2, 2], strides=[2, 2]
    ),
    "zeros in the average": lambda n: n.AveragePool(
        n.pointwise(wide(n), 64, 64),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        count_include_pad=1,
    ),
    "more channels to resize": lambda n: n.pointwise(n.Resize(wide(n, 4), "", DOUBLE), 4, 64),
    "a second reader": lambda n: [n.pointwise(y := n.Resize(wide(n), "", DOUBLE), 64, 4), y],
    "a wider kernel": lambda n: n.conv(n.Resize(wide(n), "", DOUBLE), 64, 4),
}


@pytest.mark.parametrize("make", STAYING.values(), ids=STAYING)
def test_no_move_that_is_inexact_or_gains_little(make):
    model = build(make)
    assert fold(model).model == model


def test_a_square_layer_folds_into_a_dense_one_across_a_reshape():
    def make(n):
        tokens = n.MatMul(n.Tanh(n.input("n", 16, 6)), n.weight(6, 4))
        return n.pointwise(n.Reshape(n.Transpose(tokens, perm=[0, 2, 1]), [0, 4, 4, 4]))

    model = build(make)
    assert not ops(fold(model).model)["Conv"]


@pytest.mark.parametrize(("height", "is_known"), [(2, True), (3, False)])
def test_free_sizes_cancel_in_a_reshape_only_if_they_are_the_same(height, is_known):
    def make(n):
        x = n.input("n", 6, "h", "w")
        tokens = n.Transpose(n.Reshape(n.Tanh(x), [0, 0, -1]), perm=[0, 2, 1])
        y = n.Transpose(n.MatMul(tokens, n.weight(6, 4)), perm=[0, 2, 1])
        batch, rows, columns = (n.Gather(n.Shape(x), [axis]) for axis in (0, height, 3))
        y = n.pointwise(n.Tanh(n.Reshape(y, n.Concat(batch, [-1], rows, columns, axis=0))))
        return [n.info(y, ["n", 4, "h", "w"])]

    model = OnnxModel(build(make))
    reshaped = model.proto.graph.node[-2].input[0]
    types = inferred_types(model)
    assert (types[reshaped].shape[1] == 4) == is_known


def test_a_decoder_that_resizes_every_piece_to_the_size_of_the_first():
    def resized(n, x):
        y = n.Tanh(n.pointwise(x, 4, 64))
        return n.Resize(y, "", "", n.Concat(n.Shape(y, end=2), [16, 16], axis=0), mode="linear")

    def make(n):
        fine = n.input("n", 4, 16, 16)
        coarse = n.MaxPool(fine, kernel_shape=[4, 4], strides=[4, 4])
        pieces = [resized(n, x) for x in (fine, coarse, n.Tanh(coarse), n.Relu(coarse))]
        return [n.info(n.pointwise(n.Concat(*pieces, axis=1), 256, 64), ["n", 64, 16, 16])]

    assert order(fold(build(make)).model)[-1] == "Add"
