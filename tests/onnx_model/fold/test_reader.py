"""The same folds, however the file is written."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

import bnfold
from tests.nets import Net, assert_same, block, build, fold, ops, reasons


def plain(n):
    return n.bn(n.conv(n.image(), bias=False))


@pytest.mark.parametrize(
    ("opset", "ir_version"), [(7, 3), (9, 3), (11, 6), (13, 7), (15, 8), (22, 10)]
)
def test_opsets_and_ir_versions(opset, ir_version):
    folded = fold(build(plain, opset=opset, ir_version=ir_version)).model
    assert (ops(folded), folded.ir_version, len(folded.graph.initializer)) == (
        {"Conv": 1},
        ir_version,
        2,
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_types_stay_and_are_checked_on_copies_if_need_be(dtype):
    result = bnfold.fold(build(plain, dtype=dtype, opset=22, ir_version=10))
    assert {numpy_helper.to_array(t).dtype for t in result.model.graph.initializer} == {
        np.dtype(dtype)
    }
    assert ops(result.model) == {"Conv": 1}
    assert any("float32 copies" in note for note in result.report.check.notes) == (
        dtype != np.float16
    )


def test_float64_keeps_its_precision():
    fold(build(lambda n: n.bn(n.Gemm(n.input("n", 3), n.weight(3, 4))), dtype=np.float64), 1e-13)


def test_constant_nodes_and_expressions_fold_and_leave_nothing_behind():
    def make(n):
        stored = n.Constant(value=numpy_helper.from_array(n.weight(4, 4, 1, 1).astype(np.float16)))
        weight = n.Transpose(n.Cast(stored, to=TensorProto.FLOAT), perm=[1, 0, 2, 3])
        gamma = n.Constant(value_floats=[1.5, -2, 0.5, 3])
        return n.BatchNormalization(
            n.Conv(n.image(), weight), gamma, *map(n.Identity, n.statistics(4)[1:])
        )

    assert ops(fold(build(make)).model) == {"Conv": 1}


def test_a_shared_weight_is_copied():
    def make(n):
        x, weight = n.image(), n.constant(n.weight(4, 4, 3, 3))
        return n.bn(n.Conv(x, weight)), n.bn(n.Conv(x, weight)), n.Conv(x, weight)

    assert ops(fold(build(make)).model) == {"Conv": 3}


@pytest.mark.parametrize("kind", ["If", "Loop", "Scan"])
def test_bodies_fold_and_what_they_capture_is_fixed(kind):
    n, shape = Net(), [2, 4, 8, 8]
    outer = n.conv(n.input(*shape))
    flag = n.info("flag", [], bool)

    def body(x, *inputs, passed=()):
        with n.body() as nodes:
            y = n.Add(n.Tanh(n.bn(n.conv(x))), outer)
            results = [n.info(n.Identity(name), [], bool) for name in passed]
        return helper.make_graph(nodes, n.fresh("body"), inputs, [*results, n.info(y, shape)])

    if kind == "If":
        y = n.If(np.array(True), then_branch=body("x"), else_branch=body(outer))
    elif kind == "Loop":
        loop = body(
            "state", n.info("step", [], np.int64), flag, n.info("state", shape), passed=["flag"]
        )
        y = n.Loop(np.array(2), np.array(True), "x", body=loop)
    else:
        y = n.Scan(
            "x",
            n.Shape("x"),
            num_scan_inputs=1,
            body=body("state", n.info("state", shape), n.info("item", [], np.int64)),
        )
    (reason,) = reasons(fold(n.model(n.info(y, shape), n.bn(outer))))
    assert f"whose body reads {outer}" in reason


def test_functions_that_hold_layers_are_inlined_and_others_stay():
    n, opsets = Net(), [helper.make_opsetid("", 17)]
    formals = ["a", "w", "gamma", "beta", "mean", "var"]
    with n.body() as nodes:
        y = n.BatchNormalization(n.Conv("a", "w"), *formals[2:])
    unit = helper.make_function("local", "Unit", formals, [y], nodes, opsets)
    with n.body() as nodes:
        y = n.Tanh("a")
    act = helper.make_function("local", "Act", ["a"], [y], nodes, opsets)
    y = n.image()
    for _ in range(2):
        y = n.Act(n.Unit(y, n.weight(4, 4, 1, 1), *n.statistics(4), domain="local"), domain="local")
    folded = fold(n.model(y, functions=[unit, act])).model
    assert [node.op_type for node in folded.graph.node] == ["Conv", "Act"] * 2
    assert [function.name for function in folded.functions] == ["Act"]


def test_overridable_initializers_need_the_flag():
    model = block()
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer
    )
    assert ["freeze_initializers=True" in reason for reason in reasons(fold(model))] == [True, True]
    frozen = fold(model, freeze_initializers=True).model
    assert ([v.name for v in frozen.graph.input], ops(frozen)["BatchNormalization"]) == (["x"], 0)


def test_nothing_else_changes():
    n = Net()
    n.constant(n.signed(3))
    n.Cos("x", name="unused")
    n.nodes.append(
        helper.make_node("Mystery", [plain(n)], ["y"], "mystery", "doc", "custom", level=3)
    )
    model = n.model(n.info("y", ["n", 4]))
    helper.set_model_props(model, {"labels": "a,b"})
    model.doc_string = model.producer_name = "mine"
    folded = bnfold.fold(model, verify=False).model
    assert [folded.graph.node[0], folded.graph.node[2]] == [
        model.graph.node[0],
        model.graph.node[3],
    ]
    assert (folded.graph.initializer[0], folded.graph.input) == (
        model.graph.initializer[0],
        model.graph.input,
    )
    for proto in model, folded:
        proto.ClearField("graph")
    assert folded == model


def test_a_value_that_changed_loses_its_name():
    model = build(lambda n: n.bn(n.GlobalAveragePool(n.conv(n.image()))))
    old_conv, _, old_bn = (node.output[0] for node in model.graph.node)
    conv, pool = (node.output[0] for node in fold(model).model.graph.node)
    assert (conv, pool) == (f"{old_conv}_folded", old_bn)


def test_stale_declared_shapes_and_unsorted_nodes_do_no_harm():
    model = build(lambda n: n.Gemm(n.Flatten(n.bn(n.input("n", 4, 2))), n.weight(8, 3)))
    model.graph.value_info[0].type.tensor_type.shape.dim[2].dim_value = 7
    model.graph.node.reverse()
    result = bnfold.fold(model, verify=False)
    assert not reasons(result)
    assert bnfold.verify(
        build(lambda n: n.Gemm(n.Flatten(n.bn(n.input("n", 4, 2))), n.weight(8, 3))), result.model
    )


def gelu(n, x):
    gate = n.Add(n.Erf(n.Div(x, np.array(2**0.5))), np.array(1.0))
    return n.Mul(n.Mul(x, gate), np.array(0.5))


def fast_gelu(n, x):
    cubic = n.Add(x, n.Mul(n.Pow(x, np.array(3.0)), np.array(0.044715)))
    gate = n.Add(n.Tanh(n.Mul(cubic, np.array(0.7978845608))), np.array(1.0))
    return n.Mul(n.Mul(x, np.array(0.5)), gate)


def layer_norm(n, x):
    centred = n.Sub(x, n.ReduceMean(x, axes=[-1]))
    variance = n.ReduceMean(n.Pow(centred, np.array(2.0)), axes=[-1])
    return n.Add(
        n.Mul(n.Div(centred, n.Sqrt(n.Add(variance, np.array(1e-5)))), n.signed(4)), n.signed(4)
    )


def hard_swish(n, x):
    gate = n.Clip(n.Add(x, np.array(3.0)), np.array(0.0), np.array(6.0))
    return n.Div(n.Mul(x, gate), np.array(6.0))


def quick_gelu(n, x):
    return n.Mul(x, n.Sigmoid(n.Mul(x, np.array(1.702))))


@pytest.mark.parametrize("pattern", [gelu, fast_gelu, layer_norm, hard_swish, quick_gelu])
def test_onnxruntime_still_fuses_what_it_fused(pattern, tmp_path):
    def optimized(model):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        ort.InferenceSession(model.SerializeToString(), options)
        return ops(onnx.load(options.optimized_model_filepath))

    model = build(
        lambda n: n.MatMul(pattern(n, n.MatMul(n.input("n", 5, 4), n.weight(4, 4))), n.weight(4, 4))
    )
    before, after = optimized(model), optimized(fold(model).model)
    assert after.total() <= before.total()
    assert set(before) - set(ops(model)) - {"FusedMatMul"} <= set(after)


@pytest.mark.parametrize(
    ("of_nodes", "of_opset"), [("ai.onnx",) * 2, ("ai.onnx", ""), ("", "ai.onnx")]
)
def test_the_standard_domain_may_be_spelled_out(of_nodes, of_opset):
    model = build(
        lambda n: n.bn(n.Add(n.bn(x := n.image()), n.Conv(x, n.Neg(n.weight(4, 4, 1, 1)))))
    )
    model.graph.ClearField("value_info")
    model.opset_import[0].domain = of_opset
    for node in model.graph.node:
        node.domain = of_nodes
    folded = bnfold.fold(model).model
    assert ops(folded) == {"Conv": 1}
    assert_same(model, folded)


@pytest.mark.parametrize("opset", [9, 11, 13, 18])
@pytest.mark.parametrize("axis", [{}, {"axis": 1}, {"axis": 2}], ids=str)
def test_a_constant_softmax_follows_its_opset(opset, axis):
    def make(n):
        return n.bn(n.Conv(n.image(), n.Softmax(9 * n.weight(4, 4, 3, 3), **axis)))

    assert ops(fold(build(make, opset=opset), verify=False).model) == {"Conv": 1}


@pytest.mark.parametrize(
    ("start", "end", "count"), [(-9, -99, 1), (9, -99, 4), (2, -(2**63), 3), (-1, 2**63 - 1, 4)]
)
def test_a_slice_backwards_is_clamped_as_onnx_does_it(start, end, count):
    def of_channels(n):
        y = n.Slice(n.bn(n.image()), [start], [end], [1], [-1])
        return [n.info(n.pointwise(y, count), ["n", 4, 8, 8])]

    def of_a_weight(n):
        weight = n.Slice(n.weight(4, 4, 1, 1), [start], [end], [0], [-1])
        return [n.info(n.bn(n.Conv(n.image(), weight), count), ["n", count, 8, 8])]

    # Shape inference reads the largest end as an empty slice, and then refuses the weight.
    for model in [build(of_channels), build(of_a_weight)][: 1 + (end < 0)]:
        assert_same(model, bnfold.fold(model, verify=False).model)


@pytest.mark.parametrize("is_shifted", [False, True])
def test_an_attention_keeps_the_scale_by_which_ncnn_knows_it(is_shifted):
    def make(n):
        x = n.input("n", 5, 4)
        queries, keys = (n.MatMul(x, n.weight(4, 4)) for _ in "qk")
        queries = n.Mul(queries, np.array(0.5))
        queries = n.Add(queries, np.array(0.0)) if is_shifted else queries
        return n.MatMul(n.Softmax(n.MatMul(queries, n.Transpose(keys, perm=[0, 2, 1]))), x)

    assert ops(fold(build(make)).model) == {"MatMul": 4, "Mul": 1, "Transpose": 1, "Softmax": 1}
