"""Raising the opset, and files that have to be read otherwise than they were written."""

import numpy as np
import onnx
import pytest
from onnx import helper

import bnfold
from tests.nets import Net, assert_same, block, build, ops


def branch(n, x):
    with n.body() as nodes:
        y = n.Squeeze(n.Unsqueeze(n.bn(n.conv(x)), axes=[0]), axes=[0])
    return helper.make_graph(nodes, "branch", [], [n.info(y)])


def choice(n, x):
    is_positive = n.Greater(n.ReduceMean(x, keepdims=0), np.array(0.0))
    return n.Relu(n.If(is_positive, then_branch=branch(n, x), else_branch=branch(n, x)))


def scales(*sides):
    return np.array([1.0, 1.0, *sides])


OLD = {
    "upsample": (7, lambda n, x: n.Upsample(x, scales=[1.0, 1.0, 2.0, 2.0], mode="linear")),
    "enlarge": (10, lambda n, x: n.Resize(x, scales(2, 1.5))),
    "shrink": (10, lambda n, x: n.Resize(x, scales(0.6, 0.7))),
    "pad and clip": (9, lambda n, x: n.Clip(n.Pad(x, pads=[0, 0, 1, 1] * 2, value=2.0), min=0.5)),
    "slice": (9, lambda n, x: n.Slice(x, starts=[1], ends=[3], axes=[1])),
    "split": (9, lambda n, x: n.Mul(*n.Split(x, axis=1, outputs=2))),
    "softmax": (11, lambda n, x: n.Add(n.Softmax(x), n.Softmax(x, axis=3))),
    "reduce": (11, lambda n, x: n.ReduceMean(n.ReduceSum(x, axes=[2]), axes=[1])),
    "if": (11, choice),
}


@pytest.mark.parametrize("opset", [14, 21])
@pytest.mark.parametrize(("old", "make"), OLD.values(), ids=OLD)
def test_operators_keep_their_meaning(old, make, opset):
    model = build(lambda n: make(n, n.Tanh(n.bn(n.conv(n.image())))), opset=old, ir_version=3)
    for output in model.graph.output:
        output.CopyFrom(Net().info(output.name, [None] * 4))
    folded = bnfold.fold(model, opset=opset).model
    onnx.checker.check_model(folded, full_check=True)
    assert_same(model, folded)
    assert folded.opset_import[0].version == opset
    assert [value.name for value in folded.graph.input] == ["x"]
    assert "BatchNormalization" not in ops(folded)


def test_all_else_stays_and_external_data_is_followed(cli):
    model = build(lambda n: n.ReduceSum(n.Relu(n.conv(n.image(16), 16, 16)), axes=[2]), opset=11)
    helper.set_model_props(model, {"labels": "a, b"})
    model.graph.node[1].doc_string = "kept"
    onnx.save(model, "m.onnx", save_as_external_data=True)
    cli("fold", "m.onnx", "--opset", 14)
    model, raised = onnx.load("m.onnx"), onnx.load("m.folded.onnx")
    assert_same(model, raised)
    assert raised.graph.node[:2] == model.graph.node[:2]
    assert raised.graph.node[-1].name == model.graph.node[-1].name
    assert (raised.metadata_props, raised.graph.input) == (model.metadata_props, model.graph.input)


def test_the_result_is_checked_against_the_file_as_it_came(monkeypatch):
    monkeypatch.setattr("bnfold.onnx_model.passes.upgrading._Upgrader.upgrade", lambda *_: None)
    with pytest.raises(bnfold.NotEquivalentError):
        bnfold.fold(build(lambda n: n.Softmax(n.conv(n.image())), opset=11), opset=14)


def test_an_opset_that_cannot_be_reached_is_an_error():
    with pytest.raises(bnfold.BnfoldError, match="cannot be written"):
        bnfold.fold(block(), opset=999)


def test_a_file_that_is_no_onnx_has_no_opset(cli):
    arguments = "fold", "tests.modules:network", "--shape", "2x3x8x8", "--opset", 14
    assert "--opset is for ONNX" in cli(*arguments, status=2).stderr


def from_mxnet(spatial):
    return build(lambda n: n.Relu(n.bn(n.conv(n.image()), spatial=spatial)), opset=8, ir_version=3)


@pytest.mark.parametrize("options", [{}, {"opset": 14}])
def test_spatial_zero_with_one_parameter_for_each_channel_is_read_as_meant(options):
    result = bnfold.fold(from_mxnet(0), **options)
    assert_same(from_mxnet(1), result.model)
    assert ops(result.model) == {"Conv": 1, "Relu": 1}
    assert ["spatial=0" in warning for warning in result.report.warnings] == [True]


def test_verify_reads_it_so_too_and_says_so(tmp_path):
    onnx.save(from_mxnet(0), tmp_path / "m.onnx")
    check = bnfold.verify(tmp_path / "m.onnx", from_mxnet(1))
    assert (check.verdict, ["spatial=0" in note for note in check.notes]) == ("equivalent", [True])


def test_parameters_for_each_pixel_stay():
    def make(n):
        parameters = [np.resize(values, (4, 8, 8)) for values in n.statistics(7)]
        return n.BatchNormalization(n.conv(n.image()), *parameters, spatial=0)

    result = bnfold.fold(model := build(make, opset=8))
    assert (result.model, result.report.warnings) == (model, ())


def test_a_softmax_over_the_last_axis_gets_no_reshapes_around_it():
    def make(n):
        x = n.image()
        return n.Softmax(n.Reshape(x, n.Shape(n.Transpose(x))), axis=3)

    model = build(make, opset=11)
    assert ops(bnfold.fold(model, opset=14).model) == ops(model)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_attributes_become_operands_of_the_right_type(dtype, mode):
    def make(n):
        return n.Clip(n.Pad(n.image(), pads=[0, 0, 1, 1] * 2, value=2.0, mode=mode), min=0.5)

    result = bnfold.fold(build(make, opset=9, dtype=dtype), opset=14, verify=False)
    onnx.checker.check_model(result.model, full_check=True)


def test_a_group_norm_gets_parameters_for_each_channel():
    def make(n):
        y = n.GroupNormalization(n.image(), n.signed(2), n.signed(2), num_groups=2)
        return [n.info(n.bn(y), ["n", 4, 8, 8])]

    model = build(make, opset=18)
    folded = bnfold.fold(model, opset=21).model
    assert_same(model, folded)
    assert "BatchNormalization" not in ops(folded)


def test_a_resize_that_no_newer_one_equals_is_refused():
    with pytest.raises(bnfold.BnfoldError, match="shrinks one axis"):
        bnfold.fold(build(lambda n: n.Resize(n.image(), scales(0.7, 1.5)), opset=10), opset=11)
    model = build(lambda n: n.Resize(n.image(), n.input(4)), opset=10)
    with pytest.raises(bnfold.BnfoldError, match="scales that it gets at run time"):
        bnfold.fold(model, opset=11, verify=False)
