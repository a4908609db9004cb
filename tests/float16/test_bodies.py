"""The bodies of If and Loop are converted for the values that they get."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import bnfold
from bnfold.onnx_model import protos
from tests.float16.test_conversion import RNG, in_true_float16, kept
from tests.nets import Net, run


def weight_types(model):
    return sorted(t.data_type for t in protos.tensors(model) if len(t.dims) > 1)


def branching(gain=1.0):
    n = Net()
    x, is_wide, branches = n.Tanh(n.input("n", 32)), n.input(dtype=bool), {}
    for name, factor in ("then_branch", 1.0), ("else_branch", gain):
        with n.body() as nodes:
            inner = n.Relu(n.MatMul(x, factor * n.weight(32, 32)))
            result = n.MatMul(inner, n.weight(32, 32) / factor)
        branches[name] = helper.make_graph(nodes, name, [], [n.info(result)])
    return n.model(n.info(n.If(is_wide, **branches), ["n", 32]))


def inputs(*flags):
    return [(RNG.standard_normal((4, 32), "f"), np.array(flag)) for flag in flags]


def assert_right(model, half, arrays):
    (want,) = run(model, dict(zip(["x", "x1"], arrays, strict=False)))
    np.testing.assert_allclose(
        in_true_float16(half, *arrays)[0], want, atol=1e-2 * np.abs(want).max()
    )


@pytest.mark.parametrize(("gain", "halves"), [(1.0, 4), (5e4, 2)])
def test_each_branch_is_converted_as_far_as_its_own_values_allow(gain, halves):
    model = branching(gain)
    half = bnfold.fold(model, inputs(True, False), dtype="float16").model
    assert weight_types(half) == [TensorProto.FLOAT] * (4 - halves) + [TensorProto.FLOAT16] * halves
    for arrays in inputs(True, False):
        assert_right(model, half, arrays)


def test_a_branch_that_no_input_takes_stays_in_float32():
    result = bnfold.fold(branching(5e4), inputs(True), dtype="float16")
    assert ("If", "no input ran its else_branch") in kept(result)
    assert_right(branching(5e4), result.model, inputs(False)[0])


@pytest.mark.parametrize(("growth", "is_half"), [(1.0, True), (40.0, False)])
def test_a_loop_is_converted_for_all_of_its_steps(tmp_path, growth, is_half):
    n = Net()
    x = n.input("n", 32)
    with n.body() as nodes:
        state = n.MatMul("state", growth * np.linalg.qr(n.weight(32, 32))[0])
        goes_on = n.Identity("goes_on")
    given = [n.info("step", [], np.int64), n.info("goes_on", [], bool), n.info("state")]
    body = helper.make_graph(nodes, "body", given, [n.info(goes_on, [], bool), n.info(state)])
    last = n.Div(n.Loop(np.int64(4), "", x, body=body), np.array(growth**4))
    model, (array, _) = n.model(n.info(last, ["n", 32])), inputs(True)[0]
    onnx.save(
        onnx.ModelProto.FromString(model.SerializeToString()),
        tmp_path / "m.onnx",
        save_as_external_data=True,
    )
    half = bnfold.fold(tmp_path / "m.onnx", array, dtype="float16").model
    assert weight_types(half) == [TensorProto.FLOAT16 if is_half else TensorProto.FLOAT]
    (want,), (got,) = run(model, {"x": array}), run(half, {"x": array.astype("e")})
    np.testing.assert_allclose(got, want, atol=1e-2 * np.abs(want).max())
