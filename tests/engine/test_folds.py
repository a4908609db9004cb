"""What folds, what stays, and why. Each case is also checked for being exact and idempotent."""

import numpy as np
import pytest
from onnx import numpy_helper

import bnfold
from tests.engine.foldable import (
    FOLDS,
    PRUNED,
    channels,
    deformable,
    einsum,
    einsum_with_an_ellipsis,
    in_opset,
    pad,
    preactivated,
    stream,
)
from tests.nets import build, fold, ops, reasons


@pytest.mark.parametrize("make", FOLDS.values(), ids=FOLDS)
def test_folds_completely(make):
    result = fold(build(make))
    found = result.report.layers + result.report.arithmetic
    assert {layer.status for layer in found if layer.kind != "run_time_norm"} == {"folded"}
    assert "BatchNormalization" not in ops(result.model)


def test_a_pruned_channel_folds_forward_for_those_who_stay_in_float():
    assert not reasons(
        fold(build(lambda n: n.pointwise(n.bn(n.image(), gamma=PRUNED))), fold_all=True)
    )


def swamped_stream(n):
    x = stream(n)
    return n.pointwise(n.Add(x, n.conv(n.Tanh(n.conv(n.bn(x, gamma=[1e-6, 1, -1, 2]))))))


def quantized_weight(n):
    weight = n.DequantizeLinear(n.rng.integers(-99, 99, (4, 4, 1, 1), np.int8), np.array(0.01))
    return n.bn(n.Conv(n.image(), weight))


def tied_embedding(n):
    table = n.constant(n.weight(4, 4))
    rows = n.Gather(table, n.ArgMax(n.input("n", 4), axis=1, keepdims=0))
    return n.MatMul(n.Tanh(n.bn(rows)), n.Transpose(table))


KEPT = {
    "deformable ahead": (in_opset(19, lambda n: deformable(n, n.bn(n.image()))), "pads with zeros"),
    "einsum that sums": (einsum("nit,io->no", 4, 4), "whose equation"),
    "tied embedding": (tied_embedding, "stored twice"),
    "zero padding": (
        lambda n: n.conv(n.bn(n.image()), name="next"),
        "the shift is blocked ahead by next, which pads with zeros, "
        "and behind by the graph input x",
    ),
    "auto_pad": (lambda n: n.conv(n.bn(n.image()), auto_pad="SAME_LOWER"), "pads with zeros"),
    "pad node": (lambda n: n.pointwise(pad(n, n.bn(n.image()))), "pads with zeros"),
    "pad with a fill": (lambda n: n.bn(pad(n, stream(n), fill=[np.array(2.0)])), "pads with 2"),
    "transposed ahead": (
        lambda n: n.ConvTranspose(n.bn(n.image()), n.weight(4, 4, 3, 3)),
        "unevenly",
    ),
    "another reader": (
        lambda n: [n.bn(y := stream(n)), n.Sigmoid(y, name="gate")],
        "behind by gate (Sigmoid)",
    ),
    "conv is an output": (lambda n: [n.bn(y := stream(n)), y], "behind by the graph output conv"),
    "negative gamma": (
        lambda n: n.pointwise(n.MaxPool(n.bn(n.image()), kernel_shape=[2, 2])),
        "a negative scale cannot cross",
    ),
    "counted padding": (
        lambda n: n.bn(
            n.AveragePool(stream(n), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
        ),
        "averages over its padding",
    ),
    "another axis": (lambda n: n.bn(n.MatMul(n.input("n", 4, 4), n.weight(4, 4))), "another axis"),
    "broadcast": (lambda n: n.bn(n.Add(stream(n), n.conv(n.image(), 4, 1))), "broadcasts"),
    "channel mean": (
        lambda n: n.pointwise(n.ReduceMean(n.bn(n.image()), axes=[1]), 1),
        "mixes channels",
    ),
    "shift across a sum": (lambda n: n.bn(n.ReduceSum(stream(n), [2])), "add up a shift"),
    "pixels of one channel": (
        lambda n: n.bn(n.SpaceToDepth(stream(n), blocksize=2), 16),
        "mixes channels",
    ),
    "zero to undo": (
        lambda n: [n.bn(y := stream(n), gamma=PRUNED), n.pointwise(y)],
        "blocked ahead by the graph output",
    ),
    "tiny gamma": (swamped_stream, "would swamp"),
    "run-time weight": (
        lambda n: n.bn(n.Conv(n.image(), n.input(4, 4, 1, 1))),
        "weight is computed at run time",
    ),
    "run-time gamma": (
        lambda n: n.BatchNormalization(stream(n), n.input(4), *n.statistics(4)[1:]),
        "its gamma is computed at run time",
    ),
    "quantized weight": (quantized_weight, "whose weight is quantized"),
    "training mode": (lambda n: n.bn(stream(n), training_mode=1, outputs=3)[0], "training mode"),
    "instance norm": (
        lambda n: n.InstanceNormalization(stream(n), n.signed(4), n.signed(4)),
        "at run time",
    ),
    "layer norm": (lambda n: n.LayerNormalization(stream(n), n.signed(8)), "at run time"),
}


@pytest.mark.parametrize(("make", "reason"), KEPT.values(), ids=KEPT)
def test_stays_untouched_with_its_reason(make, reason):
    model = build(make)
    result = fold(model)
    assert [reason in found for found in reasons(result)] == [True], reasons(result)
    assert result.model == model


def test_a_stream_takes_the_scale_of_one_signed_batch_norm():
    assert len(reasons(fold(build(lambda n: preactivated(n, 1.5 - 3 * np.eye(4)))))) == 3


@pytest.mark.parametrize("shape", [(8,), (1, 1, 4, 1, 1), (4, 8, 8)], ids=str)
def test_arithmetic_off_the_channel_axis_stays(shape):
    model = build(lambda n: n.Add(stream(n), n.signed(*shape)))
    assert fold(model).model == model


def test_a_chain_that_cannot_go_leaves_the_fewest_nodes():
    def chain(n, x):
        for op in n.Sub, n.Div, n.Mul, n.Add:
            x = op(x, channels(n.signed(4)))
        return x

    assert ops(fold(build(lambda n: chain(n, n.image()))).model) == {"Mul": 1, "Add": 1}
    assert ops(fold(build(lambda n: n.conv(chain(n, n.image())))).model) == {"Add": 1, "Conv": 1}
    result = fold(build(lambda n: chain(n, n.bn(n.image()))))
    assert ops(result.model) == {"BatchNormalization": 1}
    assert [layer.status for layer in result.report.arithmetic] == ["folded"] * 4


def test_a_zero_gamma_does_not_hide_that_a_chain_changes_axis():
    model = build(lambda n: n.bn(n.Mul(n.image(), n.signed(8)), gamma=0))
    assert ops(fold(model, verify=False).model)["BatchNormalization"] <= 1


def test_a_fold_may_not_add_nodes():
    def make(n):
        y = n.Transpose(n.bn(n.input("n", 4, 5)), perm=[0, 2, 1])
        return [n.MatMul(y, n.weight(4, 3)) for _ in range(2)]

    assert "nodes that it would add" in reasons(fold(build(make)))[0]


@pytest.mark.parametrize(
    ("size", "gamma", "var", "reason"),
    [(300, 20, 1e-4, "overflow float16"), (1e-3, 1, 6e4, "underflow float16")],
)
def test_float16_keeps_what_it_cannot_hold(size, gamma, var, reason):
    def make(n):
        return n.bn(n.Conv(n.image(), size * n.signed(4, 4, 1, 1)), gamma=gamma, var=var)

    assert reason in reasons(bnfold.fold(build(make, dtype=np.float16), verify=False))[0]


def test_no_denormal_weight_is_written():
    folded = fold(build(lambda n: n.bn(stream(n), gamma=[1e-39, 3e-38, -1, 1]))).model
    weights = np.abs(
        numpy_helper.to_array(max(folded.graph.initializer, key=lambda t: len(t.dims)))
    )
    assert not weights[0].any()
    assert weights[weights > 0].min() >= np.finfo(np.float32).tiny


def test_keep_and_adjacent_only():
    def make(n):
        y = n.Tanh(n.bn(n.conv(n.image(), name="stem/conv"), name="stem/bn"))
        return n.pointwise(n.bn(y, name="head/bn"))

    def left(**options):
        return {x.name: x.reason for x in fold(build(make), **options).report.layers if x.reason}

    assert left() == {}
    assert left(keep="*/bn") == {"stem/bn": "keep= names it", "head/bn": "keep= names it"}
    assert "behind by stem/conv, which keep= names" in left(keep=["stem/conv"])["stem/bn"]
    assert ["adjacent_only=True" in reason for reason in left(adjacent_only=True).values()] == [
        True
    ]
    assert fold(build(make), keep="typo").report.warnings == ("typo in keep= matches no layer",)


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (FOLDS["einsum as a convolution"], {"Conv": 1}),
        (FOLDS["einsum as a gemm"], {"Gemm": 1}),
        (FOLDS["einsum that moves axes"], {"Einsum": 1, "Add": 1}),
    ],
)
def test_an_einsum_takes_a_form_that_has_a_bias_if_there_is_one(make, left):
    assert ops(fold(build(make)).model) == left


def test_nothing_passes_a_normalization_or_goes_to_its_other_axes():
    def make(n):
        return n.bn(n.LayerNormalization(n.bn(n.input("n", 4, 4)), n.signed(4), n.signed(4)))

    model = build(make)
    assert fold(model).model == model


def test_an_ellipsis_may_stand_between_the_old_axis_and_the_new():
    assert ops(fold(build(einsum_with_an_ellipsis)).model) == {"Einsum": 1, "Add": 1}
