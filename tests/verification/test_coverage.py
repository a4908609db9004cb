"""What no generated input reaches is exercised in another way, or else undecided."""

import numpy as np
import pytest
import torch
from onnx import helper

import bnfold
from tests import modules
from tests.modules import is_exported
from tests.nets import block, build
from tests.verification.pairs import by_regions, end_to_end, model_of

BOTH_WAYS = pytest.mark.parametrize("compare", [by_regions, end_to_end])


@BOTH_WAYS
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_relu_is_not_relu6(compare, dtype):
    def make(n, activation):
        y = n.Conv(n.Tanh(n.image()), 0.1 * n.weight(4, 4, 1, 1))
        y = n.Add(y, n.Mul("x", np.array(0.01)))
        if activation == "Relu":
            return n.Relu(y)
        return n.Clip(y, np.array(0.0), *[np.array(6.0)][: activation == "Relu6"])

    assert not compare(make, "Relu6", "Relu", dtype=dtype)
    assert compare(make, "Clip", "Relu", dtype=dtype)


@BOTH_WAYS
@pytest.mark.parametrize("bound", [200.0, 1e6])
def test_the_rare_side_of_a_where(compare, bound):
    def make(n, factor):
        x = n.image()
        return n.Where(n.Greater(x, np.array(bound)), n.Mul(x, np.array(factor)), x)

    assert not compare(make, 2.0, 3.0)
    assert compare(make, 2.0, 2.0)


@BOTH_WAYS
def test_one_wrong_integer_where_nothing_can_tie(compare):
    def make(n, error):
        offsets = np.zeros((1, 20000), np.int64)
        offsets[0, 7] = error
        return n.Add(n.input(1, 20000, dtype=np.int64), offsets)

    assert compare(make, 0, 1).verdict == "different"


@BOTH_WAYS
@pytest.mark.parametrize("row", [0, 4000, 4999])
def test_one_wrong_row_of_a_table(compare, row):
    def make(n, setting):
        factor, error = setting
        table = factor * n.weight(5000, 4)
        table[row] += error
        rows = n.Gather(table, n.input(1, 8, dtype=np.int64))
        return n.Tanh(n.Mul(rows, np.array(2 / factor)))

    assert compare(make, (1, 0), (2, 0))
    assert compare(make, (1, 0), (2, 0.1)).verdict == "different"


@pytest.mark.parametrize(("batch", "verdict"), [("n", "undecided"), (2, "equivalent")])
def test_a_removed_if_on_the_batch(batch, verdict):
    def make(n, has_branch):
        x = n.input(batch, 4)
        if not has_branch:
            return n.Tanh(x)
        branches = {}
        for key, op in ("then_branch", n.Neg), ("else_branch", n.Tanh):
            with n.body() as nodes:
                y = op(x)
            branches[key] = helper.make_graph(nodes, key, [], [n.info(y, [batch, 4])])
        return n.If(n.Greater(n.Gather(n.Shape(x), np.int64(0)), np.int64(4)), **branches)

    assert end_to_end(make, True, False).verdict == verdict


def test_an_empty_batch_exercises_nothing():
    def make(n, factor):
        return n.Tanh(n.Mul(n.Sin(n.image()), np.array(factor)))

    empty = np.zeros((0, 4, 8, 8), np.float32)
    assert by_regions(make, 1.0, 1.5, empty).verdict == "different"
    assert end_to_end(make, 1.0, 1.001, empty).verdict == "undecided"
    assert bnfold.fold(block(), empty).report.check.regions.run == 2


def exporting(code):
    """`code(y, is_exported)` follows a layer and its BN."""

    def forward(m, x):
        return code(m.bn(m.conv(x)), is_exported())

    return modules.trained(modules.Custom(forward, conv=modules.conv(), bn=modules.bn()))


@pytest.mark.parametrize("factor", [1.2, 100])
def test_a_quantized_export_of_another_scale(tmp_path, factor):
    def export(factor):
        def code(y, is_exported):
            y = torch.fake_quantize_per_tensor_affine(y, 0.05, 0, -128, 127)
            return y * (factor if is_exported else 1)

        return bnfold.export(exporting(code), modules.image(), tmp_path / "m.onnx")

    assert export(1).check
    with pytest.raises(bnfold.NotEquivalentError):
        export(factor)


def test_an_export_whose_output_is_dead_on_usual_inputs(tmp_path):
    def export(factor, threshold=1e3):
        def code(y, is_exported):
            return (y - threshold).relu() * (factor if is_exported else 1)

        return bnfold.export(exporting(code), modules.image(), tmp_path / "m.onnx")

    assert export(1).check
    with pytest.raises(bnfold.NotEquivalentError):
        export(2)
    with pytest.raises(bnfold.UndecidedError, match="does not respond"):
        export(2, threshold=1e30)


@pytest.mark.parametrize("seed", range(6))
def test_a_gate_with_one_channel_is_exercised(seed):
    """DyHead's scale attention, whose single value is often clipped."""

    def make(n):
        features = n.Relu(n.bn(n.conv(n.image())))
        score = n.Conv(n.GlobalAveragePool(features), 8 * n.weight(1, 4, 1, 1))
        gate = n.Clip(n.Add(score, np.array(3.0)), np.array(0.0), np.array(6.0))
        return n.Mul(features, n.Div(gate, np.array(6.0)))

    assert bnfold.fold(build(make, seed=seed)).report.check


def test_a_wide_tensor_that_is_an_output_is_no_cut_for_a_fold_across_casts():
    def make(n, _):
        features = n.Cast(n.Tanh(n.Cast(n.image(), to=10)), to=1)
        y = n.Conv(n.Cast(n.bn(features), to=10), np.float16(n.weight(4, 4, 1, 1)))
        return n.Cast(n.Relu(y), to=1), features

    report = bnfold.fold(model_of(make, None)).report
    assert ([layer.status for layer in report.layers], bool(report.check)) == (["folded"], True)


@pytest.mark.parametrize("job", ["graph", "class", "export"])
def test_float16_activations_set_the_precision_of_a_float32_module(tmp_path, job):
    def code(m, x):
        return m.last(m.bn(m.conv(x).half()).float().relu())

    layers = {"conv": modules.conv(), "bn": modules.bn(), "last": modules.conv()}
    model = modules.trained(modules.Custom(code, **layers))
    if job == "export":
        assert bnfold.export(model, modules.image(), tmp_path / "m.onnx").check
    else:
        assert bnfold.fold(model, modules.image(), keep_class=job == "class").report.check


def test_a_near_miss_in_a_region_is_followed_to_the_outputs():
    def make(n, factor):
        y = n.Mul(n.Sin(n.image()), np.array(factor))
        return n.Sin(n.Mul(y, np.array(4.0)))

    assert len(by_regions(make, 1.0, 1 + 2e-6).inputs) == 2
    assert "large noise 1x4x8x8" in by_regions(make, 1.0, 1 + 8e-6).inputs
