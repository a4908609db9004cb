"""The check by regions: what it finds, what it spares, and what it says it has shown."""

import copy

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import bnfold
from bnfold.engine.ops.linear import Linear
from bnfold.report.records import describe_check
from tests.nets import Net, block, build, ops
from tests.verification.pairs import named


def test_the_report_counts_regions():
    check = bnfold.fold(block()).report.check
    assert (check.regions.total, check.regions.changed, check.regions.run) == (3, 2, 2)
    assert "regions: 2 of 3 changed, 2 of them run" in describe_check(check, verbose=True)
    assert bnfold.verify(block(), block()).regions.changed == 0


def test_a_fault_that_fades_before_the_output_is_different():
    def make(shift):
        n = Net()
        y = named(n, "early", n.Add(n.conv(x := n.image()), np.array(shift)))
        return n.model(n.Add(n.Mul(n.Tanh(y), np.array(1e-9)), x))

    check = bnfold.verify(make(0.5), make(0.501))
    assert (check.verdict, check.first_divergence) == ("different", "early")


def test_a_tool_that_leaves_each_fold_the_name_of_its_convolution():
    def make(n):
        y = n.image()
        for _ in range(6):
            y = n.Relu(n.bn(n.conv(y)))
        return y

    model = build(make)
    folded = bnfold.fold(model).model
    folded.graph.ClearField("value_info")
    old = {node.output[0]: node.input[0] for node in model.graph.node}
    for conv, relu in zip(folded.graph.node[::2], folded.graph.node[1::2], strict=True):
        conv.output[0] = relu.input[0] = old[conv.output[0]]
    check = bnfold.verify(model, folded)
    assert (check.verdict, check.regions.changed) == ("equivalent", 6)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "equivalent"), (1.01, "different")])
def test_a_second_reader_may_take_over_a_tensor_of_the_first(factor, verdict):
    def make(shares):
        n = Net()
        y = named(n, f"inner{shares}", n.Tanh(n.image()))
        twice = named(n, "twice", n.Mul(y, np.array(2.0)))
        half = n.Mul(twice, np.array(factor / 4)) if shares else n.Mul(y, np.array(0.5))
        half = named(n, f"half{shares}", half)
        return n.model(named(n, "y", n.Add(twice, half)))

    assert bnfold.verify(make(False), make(True)).verdict == verdict


def test_a_shift_that_a_normalization_cancels_is_no_difference():
    def make(shift):
        n = Net()
        y = n.Conv(n.image(), n.weight(4, 4, 1, 1), shift * n.signed(4))
        return n.model(n.conv(n.InstanceNormalization(y, n.signed(4), n.signed(4))))

    assert bnfold.verify(make(1), make(0))


def test_a_tool_may_rely_on_the_range_of_a_tensor():
    def make(is_doubled):
        n = Net()
        y, weight = n.Relu(n.conv(n.image())), n.constant(n.weight(4, 4, 1, 1))
        return n.model(named(n, "y", n.Conv(n.Relu(y) if is_doubled else y, weight)))

    assert bnfold.verify(make(True), make(False))


def test_tensors_that_share_a_name_but_not_a_type_are_no_cuts():
    def make(dtype):
        n = Net()
        y = n.Cast(n.image(), to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        y = n.Tanh(n.Mul(n.Tanh(y), np.array(2, dtype)))
        return n.model(n.Cast(y, to=TensorProto.FLOAT))

    assert bnfold.verify(make(np.float16), make(np.float32))
    assert bnfold.verify(make(np.float32), make(np.float16), atol=1e-2)


def test_a_float16_side_output_does_not_loosen_the_rest():
    def make(factor):
        n = Net()
        y = n.Tanh(n.Mul(n.Tanh(n.image()), np.array(factor)))
        return n.model(y, n.Cast(y, to=TensorProto.FLOAT16))

    assert bnfold.verify(make(1.0), make(1.001)).verdict == "different"


def in_a_body(kind, factor=1.0, width=8):
    """A layer that no generated input reaches: the branch is rare, or the loop runs no turn."""
    n, shape = Net(), [1, 4, 8, 8]
    x, rate = n.Tanh(n.input(*shape)), n.input(dtype=np.int64)
    is_rare = n.Equal(rate, np.array(16000))

    def body(source, factor, *inputs):
        with n.body() as nodes:
            y = n.Reshape(source, [1, 4, -1, width])
            y = n.Tanh(n.bn(n.Conv(y, factor * n.weight(4, 4, 1, 1))))
            flags = [n.info(n.Identity("flag"), [], bool)] if inputs else []
        return helper.make_graph(nodes, n.fresh("body"), inputs, [*flags, n.info(y)])

    if kind == "Loop":
        inputs = n.info("step", [], np.int64), n.info("flag", [], bool), n.info("state", shape)
        turns = n.Cast(is_rare, to=TensorProto.INT64)
        return n.model(
            n.info(n.Loop(turns, np.array(True), x, body=body("state", factor, *inputs)))
        )
    branches = {"then_branch": body(x, factor), "else_branch": body(x, 1.0)}
    if kind == "nested":
        with n.body() as nodes:
            y = n.If(is_rare, **branches)
        inner = helper.make_graph(nodes, "outer", [], [n.info(y)])
        branches = {"then_branch": inner, "else_branch": body(x, 1.0)}
    return n.model(n.info(n.If(is_rare, **branches)))


@pytest.mark.parametrize("kind", ["If", "nested", "Loop"])
def test_bodies_are_checked_whether_or_not_an_input_reaches_them(kind, monkeypatch):
    assert bnfold.verify(in_a_body(kind), in_a_body(kind, 1.01)).verdict == "different"
    result = bnfold.fold(in_a_body(kind))
    assert result.report.check.regions.run == len(result.report.layers)
    assert not result.report.warnings
    monkeypatch.setattr(Linear, "folded_bias", lambda self: np.zeros(4, np.float32))
    with pytest.raises(bnfold.NotEquivalentError):
        bnfold.fold(in_a_body(kind))


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "equivalent"), (2.0, "different")])
def test_branches_are_lined_up_whatever_their_result_is_called(factor, verdict):
    other = in_a_body("If", factor)
    (branching,) = (node for node in other.graph.node if node.op_type == "If")
    name, branching.output[0] = branching.output[0], "moved"
    other.graph.node.append(helper.make_node("Identity", ["moved"], [name]))
    assert bnfold.verify(in_a_body("If"), other).verdict == verdict


def test_a_dropped_branch_is_not_called_equivalent():
    other = in_a_body("If")
    branching = other.graph.node.pop()
    usual = next(item.g for item in branching.attribute if item.name == "else_branch")
    usual.node[-1].output[0] = branching.output[0]
    other.graph.node.extend(usual.node)
    check = bnfold.verify(in_a_body("If"), other)
    assert (check.verdict, len(check.regions.not_run)) == ("undecided", 1)
    assert "branches of its If" in check.reason


def test_a_bias_on_the_keys_of_an_attention_is_no_difference():
    def make(factor):
        n = Net()
        keys = n.Add(n.MatMul(x := n.input(2, 5, 4), n.weight(4, 4)), factor * n.signed(4))
        return n.model(n.MatMul(n.Softmax(n.MatMul(x, n.Transpose(keys, perm=[0, 2, 1]))), x))

    assert bnfold.verify(make(1), make(0))


def behind_a_plugin(n):
    y = n.Warp(n.Relu(n.bn(n.conv(n.image()))), domain="plugins")
    return [n.info(n.Relu(n.bn(n.conv(y, 4, 6), 6)))]


def sequence_input(n):
    n.inputs.append(helper.make_tensor_sequence_value_info("frames", 1, [4, 8, 8]))
    return n.Relu(n.bn(n.conv(n.ConcatFromSequence("frames", axis=0, new_axis=1))))


HARD_TO_RUN = {
    "plugin": behind_a_plugin,
    "sequence": sequence_input,
    "features": lambda n: n.Relu(n.bn(n.Gemm(n.input(None, None), n.weight(13, 4)))),
    "channels last": lambda n: n.bn(
        n.conv(n.Transpose(n.input(*[None] * 4), perm=[0, 3, 1, 2]), 5)
    ),
}


@pytest.mark.parametrize("make", HARD_TO_RUN.values(), ids=HARD_TO_RUN)
def test_a_model_that_cannot_run_whole_is_checked_on_synthetic_values(make):
    model = build(make)
    result = bnfold.fold(model)
    assert "only the regions that differ were run" in result.report.check.notes[0]
    broken = copy.deepcopy(result.model)
    bias = broken.graph.initializer[-1]
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + 0.01, bias.name))
    assert bnfold.verify(model, broken).verdict == "different"


def test_a_plugin_with_other_settings_is_undecided():
    other = build(behind_a_plugin)
    other.graph.node[3].attribute.append(helper.make_attribute("level", 2))
    assert bnfold.verify(build(behind_a_plugin), build(behind_a_plugin))
    assert bnfold.verify(build(behind_a_plugin), other).verdict == "undecided"


def top_k(n):
    pixels = n.Div(n.Cast(n.input(1, 4, 160, 160, dtype=np.uint8), to=1), np.array(255.0))
    return n.TopK(n.Flatten(n.Sigmoid(n.bn(n.conv(pixels)))), [4000], outputs=2)


def unpooled(n):
    y = n.bn(n.conv(n.Mul(n.input(1, 4, 96, 96), np.array(1e-5))))
    values, places = n.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
    return [n.info(n.conv(n.MaxUnpool(values, places, kernel_shape=[2, 2], strides=[2, 2])))]


def nothing_found(n):
    y = n.bn(n.conv(n.input(1, 4, 8, 8)))
    scores = n.Sigmoid(n.Sub(n.Reshape(y, [1, 4, -1]), np.array(30.0)))
    boxes = n.Transpose(n.Reshape(y, [1, 4, -1]), perm=[0, 2, 1])
    return n.NonMaxSuppression(boxes, scores, [9], np.array([0.5]), np.array([0.5]))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("make", [top_k, unpooled, nothing_found])
def test_ties_and_empty_results_are_no_difference(make, seed):
    assert bnfold.fold(build(make, seed=seed)).report.check


def test_a_fault_ahead_of_a_jump_is_not_taken_for_a_tie():
    assert bnfold.verify(build(top_k), build(top_k, seed=1)).verdict == "different"


def test_other_names_are_matched_by_position(cli):
    def make(first, second, output):
        n = Net()
        n.inputs = [n.info(first, [2, 3]), n.info(second, [2, 3])]
        # The inner tensor has the name of the other model's output.
        inner = named(n, {"y": "z", "z": "y"}[output], n.Tanh(first))
        return n.model(named(n, output, n.Sub(inner, second)))

    onnx.save(make("a", "b", "y"), "a.onnx")
    onnx.save(make("b", "a", "z"), "b.onnx")
    assert "--by-position" in cli("verify", "a.onnx", "b.onnx", status=1).stdout
    assert "0 of" in cli("verify", "a.onnx", "b.onnx", "--by-position", "--verbose").stdout
    assert bnfold.verify(make("a", "b", "y"), block(), by_position=True).verdict == "different"


def test_function_overloads():
    n, opsets = Net(ir_version=10), [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    formals = ["a", "w", "gamma", "beta", "mean", "var"]

    def overload(name, make):
        with n.body() as nodes:
            y = make()
        return helper.make_function("local", "Unit", formals, [y], nodes, opsets, overload=name)

    def call(name, *operands):
        y = n.Unit(*operands, domain="local")
        n.nodes[-1].overload = name
        return y

    plain = overload("plain", lambda: n.BatchNormalization(n.Conv("a", "w"), *formals[2:]))
    active = overload("active", lambda: n.Relu(call("plain", *formals)))
    y = call("active", n.image(), n.weight(4, 4, 1, 1), *n.statistics(4))
    result = bnfold.fold(n.model(n.info(y), functions=[plain, active]))
    assert ops(result.model) == {"Conv": 1, "Relu": 1}
