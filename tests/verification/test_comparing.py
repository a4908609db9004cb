import re

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import bnfold
from bnfold.engine.ops.linear import Linear
from bnfold.errors import CannotRun
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.testing import assert_equivalent
from tests import modules
from tests.nets import Net, block, build, noise, ops, run
from tests.verification.pairs import renamed


def deep(fault=None, last=None, seed=0):
    """Three blocks. The second BN is folded by hand, with a fault if one is named."""
    n = Net(seed)
    x = n.LeakyRelu(n.bn(n.conv(n.image())))
    weight, (gamma, beta, mean, var) = n.weight(4, 4, 3, 3), n.statistics(4, var=[0.01, 1, 2, 0.5])
    scale = gamma / np.sqrt(var + (1e-3 if fault == "wrong epsilon" else 1e-5))
    shift = (beta - scale * mean) * (fault != "dropped shift")
    scale[2] *= 1.1 if fault == "one channel" else 1
    weight = weight * scale.reshape((1, 4, 1, 1) if fault == "wrong axis" else (4, 1, 1, 1))
    y = n.Tanh(n.Conv(x, 0.1 * weight, 0.1 * shift, pads=[1] * 4))
    offset, weight = n.signed(4, 1, 1), n.weight(4, 4, 3, 3)
    if fault == "across padding":
        y = n.Conv(y, weight, (weight * offset).sum(axis=(1, 2, 3)), pads=[1] * 4)
    else:
        y = n.Conv(n.Add(y, offset), weight, pads=[1] * 4)
    n.nodes.append(helper.make_node("Identity", [last(n, y) if last else y], ["y"]))
    return n.model("y")


def buried(n, y):
    """Like a detector that sees nothing: every output is below 1e-12."""
    return n.Sigmoid(n.Sub(y, np.array(60.0)))


def dead(n, y):
    return n.Relu(n.Sub(y, np.array(1e6)))


FAULTS = ["dropped shift", "wrong epsilon", "one channel", "wrong axis", "across padding"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_different(fault, seed):
    right, wrong = deep(seed=seed), deep(fault, seed=seed)
    (want,), (got,) = (run(model, noise(right, 2)) for model in (right, wrong))
    assert np.abs(want - got).max() > 1e-3 * np.ptp(want)
    assert bnfold.verify(right, wrong).verdict == "different"
    assert bnfold.verify(deep(None, buried, seed), deep(fault, buried, seed)).verdict == "different"


def test_a_mismatch_names_where_it_starts_and_the_channel():
    right = deep()
    check = bnfold.verify(right, deep("one channel"))
    assert check.first_divergence == right.graph.node[3].output[0]
    assert f"starts where {check.first_divergence} differs" in check.reason
    assert "in channel 2" in check.reason.partition("starts where")[2]


def test_dead_outputs_prove_nothing_but_regions_and_logits_do():
    wrong = deep("dropped shift", dead)
    assert bnfold.verify(deep(last=dead), wrong).verdict == "different"
    check = bnfold.verify(deep(last=dead), renamed(wrong))
    assert (check.verdict, bool(check)) == ("undecided", False)
    assert "no input reached" in check.reason
    folded = renamed(bnfold.fold(deep(last=dead)).model)
    assert "does not respond" in bnfold.verify(deep(last=dead), folded).reason
    folded = bnfold.fold(deep(last=buried)).model
    assert bnfold.verify(deep(last=buried), renamed(folded))


def test_a_saturated_softmax_proves_nothing():
    def saturated(n, y):
        scores = n.Add(n.ReduceMean(y, axes=[2, 3], keepdims=0), np.array([40.0, 0, 0, 0]))
        return n.Abs(n.Softmax(scores))

    wrong = renamed(deep("one channel", saturated))
    assert "saturated" in bnfold.verify(deep(last=saturated), wrong).reason


def test_other_value_ranges_are_tried_until_the_model_is_live():
    model = build(lambda n: n.Relu(n.Sub(n.image(), np.array(150.0))))
    other = renamed(build(lambda n: n.Relu(n.Add(n.image(), np.array(-150.0)))))
    other.graph.node[-1].output[0] = other.graph.output[0].name = model.graph.output[0].name
    check = bnfold.verify(model, other)
    assert check
    assert "shapes in [0, 255] 1x4x8x8" in check.inputs
    assert len(bnfold.fold(block()).report.check.inputs) == 2
    assert bnfold.verify(model, other, np.ones((1, 4, 8, 8))).verdict == "undecided"


@pytest.mark.parametrize("inputs", [None, np.full((1, 4, 8, 8), np.nan), np.zeros((1, 4, 8, 8))])
def test_own_folds_are_checked_where_they_happened(monkeypatch, inputs):
    model = deep(last=dead)
    regions = bnfold.fold(model, inputs).report.check.regions
    assert regions.run == regions.changed > 0
    monkeypatch.setattr(Linear, "folded_bias", lambda self: np.zeros(4, np.float32))
    with pytest.raises(bnfold.NotEquivalentError) as error:
        bnfold.fold(model, inputs)
    assert error.value.report.check.first_divergence == model.graph.node[1].output[0]


def test_a_fold_that_does_not_load_is_not_handed_out(monkeypatch):
    def spoil(runner, *inner):
        if not ops(runner.model.proto)["BatchNormalization"]:
            raise CannotRun("spoiled")
        return opened(runner, *inner)

    opened = OnnxRunner.open
    monkeypatch.setattr(OnnxRunner, "open", spoil)
    with pytest.raises(bnfold.UndecidedError, match="spoiled"):
        bnfold.fold(block())


def test_a_given_input_that_the_original_refuses_is_undecided():
    model = build(lambda n: n.bn(n.conv(n.input("n", 4, "h", "w"), pad=False)))
    with pytest.raises(bnfold.UndecidedError, match="the reference does not run"):
        bnfold.fold(model, np.ones((1, 4, 1, 1)))


def test_running_out_of_memory_is_no_difference():
    def spread_over(size):
        def make(n):
            x = n.input(1)
            # No allocator grants this many values, and only a run finds that out.
            sizes = n.Mul(n.Cast(n.Exp(n.Sub(x, x)), to=TensorProto.INT64), [size])
            return n.ReduceMax(n.Expand(x, sizes))

        return build(make)

    assert bnfold.verify(spread_over(4), spread_over(5))
    check = bnfold.verify(spread_over(4), spread_over(2**56))
    assert (check.verdict, "not enough memory" in check.reason) == ("undecided", True)


@pytest.mark.parametrize("keep_class", [False, True])
def test_own_folds_of_modules_are_checked_where_they_happened(monkeypatch, keep_class):
    model = modules.trained(
        torch.nn.Sequential(modules.conv(), modules.bn(), torch.nn.Threshold(1e6, 0))
    )
    assert bnfold.fold(model, modules.image(), keep_class=keep_class).report.check
    monkeypatch.setattr(Linear, "folded_bias", lambda self: np.zeros(4, np.float32))
    with pytest.raises(bnfold.NotEquivalentError, match="1 differs"):
        bnfold.fold(model, modules.image(), keep_class=keep_class)


def test_a_broken_engine_exits_1_and_writes_no_model(cli, monkeypatch, tmp_path):
    onnx.save(build(lambda n: n.conv(n.bn(n.image()))), "m.onnx")
    monkeypatch.setattr("bnfold.engine.ops.operators.padding_of", lambda geometry: None)
    assert "No model was written" in cli("fold", "m.onnx", status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def scaled(factors, shape=(2, 3, 5), **settings):
    n = Net(**settings)
    n.nodes.append(helper.make_node("Mul", [n.input(*shape), n.constant(np.array(factors))], ["y"]))
    return n.model("y")


@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 3, 5), (3, 1)), ((2, 5, 3), (3,)), ((1, 3), (3,))]
)
def test_large_channels_do_not_hide_a_small_one(shape, axes):
    right, wrong = (scaled(np.reshape([1e6, 1e6, last], axes), shape) for last in (1, 1.01))
    assert "channel 2" in bnfold.verify(right, wrong).reason


def test_a_tolerance_must_be_a_number():
    with pytest.raises(bnfold.BnfoldError, match="rtol"):
        bnfold.verify(block(), block(), rtol=float("nan"))


def unary(op="Identity", shape=("n", 3), name="y", **attributes):
    n = Net()
    n.nodes.append(helper.make_node(op, [n.input(*shape)], [name], **attributes))
    return n.model(name)


@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        (unary(name="z"), "the outputs are z instead of y"),
        (unary("Flatten", axis=2), "has shape 3x1 instead of 1x3"),
        (unary("Cast", to=TensorProto.DOUBLE), "has type float64"),
        (unary("Sqrt"), "NaN or infinity in other places"),
        (unary(shape=(1, 3)), "takes only 1x3 in the candidate"),
        (scaled(1.0, (1, 3), dtype=np.float64), "input x has type float64"),
    ],
)
def test_structure_is_compared_before_values(candidate, reason):
    check = bnfold.verify(unary(), candidate)
    assert (check.verdict, reason in check.reason) == ("different", True), check.reason


def test_sizes_are_found_for_dynamic_dimensions():
    def make(n):
        y = n.conv(n.input("n", "c", "h", "w"), 1, 4, (48, 3), pad=False, strides=[48, 1])
        return n.bn(n.Squeeze(y, [2]))

    inputs = bnfold.fold(build(make)).report.check.inputs
    assert [label.split()[-1] for label in inputs[:2]] == ["1x1x48x320", "2x1x80x352"]


def test_integer_and_boolean_inputs_and_several_outputs():
    def make(n):
        words = n.Gather(n.weight(50, 4), n.input("n", "length", dtype=np.int64))
        y = n.Where(n.Unsqueeze(n.input("n", "length", dtype=bool), [2]), words, np.array(0.0))
        return y, n.ArgMax(y, axis=2), n.Shape(y)

    assert bnfold.verify(build(make), build(make))
    assert bnfold.verify(build(make), build(make, seed=1)).verdict == "different"


def test_metrics():
    (output,) = bnfold.verify(scaled(1.0, (8, 3)), scaled(-1.0, (8, 3))).tensors
    assert (output.cosine, output.top1_agreement, output.max_rel_error) == pytest.approx((-1, 0, 2))


def test_a_region_that_cannot_run_exits_3_and_names_the_way_out(cli):
    n = Net()
    weight = n.Mystery(n.weight(4, 4, 1, 1), domain="custom")
    y = n.conv(n.image())
    y = n.Reshape(
        n.bn(n.MaxPool(y, kernel_shape=[1, 1]), gamma=2), n.Mystery(n.Shape(y), domain="custom")
    )
    onnx.save(n.model(n.info(n.Conv(y, weight))), "m.onnx")
    assert "--no-verify" in cli("fold", "m.onnx", status=3).stderr
    cli("fold", "m.onnx", "--no-verify")
    assert "not run: " in cli("verify", "m.onnx", "m.folded.onnx", status=3).stdout


def test_assert_equivalent_says_what_the_command_says():
    assert assert_equivalent(block(), block()).verdict == "equivalent"
    wrong = block()
    wrong.graph.initializer[1].raw_data = (
        numpy_helper.to_array(wrong.graph.initializer[1]) * 2
    ).tobytes()
    with pytest.raises(
        AssertionError, match=r"(?s)different: .* channel .* largest error .* ran on CPU"
    ):
        assert_equivalent(block(), wrong)


def flagged(n, factor):
    return n.Where(n.input(dtype=bool), x := n.image(), n.Mul(x, np.array(factor)))


def embedded(n, factor):
    table = n.weight(1000, 4)
    table[500:] *= factor
    return n.Gather(table, n.input(1, 16, dtype=np.int64))


def half_dead(n, factor):
    late = n.Relu(n.Sub(n.Mul(x := n.image(), np.array(factor)), np.array(150.0)))
    return n.Concat(x, late, axis=1)


def clipped(n, factor):
    return n.Clip(n.image(), np.array(0.0), np.array(6 * factor))


@pytest.mark.parametrize("make", [flagged, embedded, half_dead, clipped])
def test_a_live_output_does_not_end_the_search_too_soon(make):
    right, wrong = (build(lambda n, factor=factor: make(n, factor)) for factor in (1.0, 2.0))
    assert bnfold.verify(right, right)
    assert bnfold.verify(right, wrong).verdict == "different"


def test_plain_and_complex_outputs_of_modules_are_compared():
    def returning(label, turn=1j):
        return modules.Custom(lambda m, x: (x + turn * x, label, 0.5))

    assert bnfold.verify(returning("cat"), returning("cat"), modules.image())
    for other in returning("dog"), returning("cat", 2j):
        assert bnfold.verify(returning("cat"), other, modules.image()).verdict == "different"


def test_a_float32_copy_does_not_hide_types_that_do_not_fit():
    def clipped(dtype):
        model = build(lambda n: n.Clip(n.image(), np.array(0.5)), dtype=np.float16)
        (bound,) = model.graph.initializer
        bound.CopyFrom(numpy_helper.from_array(dtype(0.5), bound.name))
        return model

    check = bnfold.verify(clipped(np.float16), clipped(np.float32))
    assert (check.verdict, "cannot load the candidate" in check.reason) == ("undecided", True)


@pytest.mark.parametrize("length", range(2, 10))
def test_a_few_indices_are_enough_to_exercise_a_model(length):
    model = build(lambda n: n.bn(n.Gather(n.weight(9, 4), n.input(length, dtype=np.int64))))
    assert bnfold.fold(model, np.arange(length)).report.check


def test_a_tolerance_under_the_rounding_error_is_heeded():
    model = block()
    folded = bnfold.fold(model).model
    assert bnfold.verify(model, folded, rtol=1e-5)
    assert bnfold.verify(model, folded, rtol=1e-12).verdict == "different"


def test_a_lost_dynamic_size_is_a_difference_unless_the_sizes_are_named():
    fixed = block()
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    x = noise(fixed, 1)
    assert "takes only 1x4x8x8 in the candidate" in bnfold.verify(block(), fixed, x).reason
    assert bnfold.verify(block(), fixed, x, shape="1x4x8x8")
    assert not bnfold.verify(block(), fixed, x, shape="3x4x8x8")


def by_rows(is_baked):
    n = Net()
    x = n.input("n", 3)
    count = n.Cast(n.Gather(n.Shape(x), np.int64(0)), to=TensorProto.FLOAT)
    n.nodes.append(
        helper.make_node("Div", [x, n.Identity(np.array(1.0)) if is_baked else count], ["y"])
    )
    return n.model("y")


def test_given_inputs_do_not_hide_a_size_that_is_baked_in():
    x = np.float32([[1, 2, 3]])
    assert "the given values as 2x3" in bnfold.verify(by_rows(False), by_rows(True), x).reason
    assert bnfold.verify(by_rows(False), by_rows(True), x, shape="1x3")


def test_given_inputs_do_not_hide_rows_that_mix():
    mixing = unary("Softmax", axis=0)
    mixing.graph.node[0].CopyFrom(helper.make_node("ReduceMean", ["x"], ["mean"], axes=[0]))
    mixing.graph.node.extend([helper.make_node("Max", ["x", "mean"], ["y"])])
    assert bnfold.verify(unary(), mixing, np.float32([[1, 2, 3]])).verdict == "different"


def test_two_files_that_draw_noise_get_one_pattern():
    def voice(by_shape, scale=1.0):
        n = Net()
        x = n.input("n", 2, "length")
        like = n.ConstantOfShape(n.Shape(x)) if by_shape else x
        n.nodes.append(helper.make_node("Add", [x, n.RandomNormalLike(like, scale=scale)], ["y"]))
        return n.model("y")

    check = bnfold.verify(voice(True), renamed(voice(False)))
    assert (check.verdict, check.tensors[-1].max_abs_error) == ("equivalent", 0)
    assert "one fixed pattern" in check.notes[0]
    assert bnfold.verify(voice(True), renamed(voice(False, 1.1))).verdict == "different"


def test_equivalent_never_stands_beside_an_infinite_error():
    def make(n):
        y = n.bn(n.conv(n.image()))
        return y, n.NonZero(n.Bernoulli(n.Sigmoid(y)))

    check = bnfold.fold(build(make)).report.check
    assert np.isfinite([(t.max_abs_error, t.max_rel_error) for t in check.tensors]).all()
    assert "inf" not in str(check)
    # Whether the two shapes differ is chance.
    assert re.search("its error was not measured|by ties", " ".join(check.notes))


def test_a_region_that_differs_is_not_called_unreached():
    wrong = block()
    beta = next(t for t in wrong.graph.initializer if t.name == wrong.graph.node[1].input[2])
    beta.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(beta) + 0.5, beta.name))
    check = bnfold.verify(block(), wrong)
    assert (check.verdict, check.regions.not_run) == ("different", ())


def test_folded_convolutions_that_keep_their_names_in_residual_blocks():
    """So onnxsim names them, which gives each name a new meaning."""

    def make(n):
        x = n.bn(n.conv(n.image()))
        for _ in range(3):
            y = n.Relu(n.bn(n.conv(n.Relu(n.bn(n.pointwise(x))))))
            x = n.Add(n.bn(n.pointwise(y)), x)
        return n.Tanh(x)

    model = build(make)
    folded = bnfold.fold(model, adjacent_only=True).model
    old = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type == "BatchNormalization"}
    for node in folded.graph.node:
        for names in (node.input, node.output):
            names[:] = [old.get(name, name) for name in names]
    assert bnfold.verify(model, folded)
    bias = next(t for t in folded.graph.initializer if t.name == folded.graph.node[3].input[2])
    bias.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(bias) + np.float32(0.01), bias.name)
    )
    assert bnfold.verify(model, folded).verdict == "different"
