"""A float16 result is folded first, rounded once, and right with float16's own arithmetic."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from torch import nn

import bnfold
from tests import modules
from tests.engine.foldable import FOLDS
from tests.nets import Net, block, build, noise, ops, run
from tests.verification.pairs import renamed

RNG = np.random.default_rng(0)


def in_true_float16(model, *arrays):
    """NumPy rounds and overflows, where onnxruntime's CPU computes in float32."""
    onnx.checker.check_model(model, full_check=True)
    types = (
        helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type) for v in model.graph.input
    )
    feed = {
        v.name: np.asarray(x, t) for v, x, t in zip(model.graph.input, arrays, types, strict=False)
    }
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


def converted(model, x, **options):
    result = bnfold.fold(model, x, dtype="float16", **options)
    (want,), (got,) = run(model, {"x": x}), in_true_float16(result.model, x)
    assert np.abs(got - want).max() < 1e-2 * np.abs(want).max()
    return result


def kept(result):
    return [(node.op, node.reason) for node in result.report.float16.kept_in_float32]


def fitted(model, x):
    for layer in model.modules():
        layer.momentum = None
    model.train()(x)
    return model.eval()


@pytest.mark.parametrize("make", list(FOLDS.values())[::3], ids=list(FOLDS)[::3])
def test_every_kind_of_model_converts(make):
    result = bnfold.fold(model := build(make), noise(model, 2), dtype="float16")
    assert result.report.check.verdict == "equivalent"
    assert TensorProto.FLOAT not in [
        v.type.tensor_type.elem_type for v in result.model.graph.output
    ]


def test_an_ordinary_model_is_all_float16_and_the_report_has_its_figures():
    x = noise(block(), 2)["x"]
    result = converted(block(), x)
    record = result.report.float16
    assert (kept(result), "Cast" in ops(result.model), result.report.warnings) == ([], False, ())
    assert 1e-5 < record.error < 1e-2
    assert 1 < record.share_of_range * 65504 < 100
    assert "error" in str(result.report).partition("float16 ")[2]


def test_a_variance_past_the_range_is_folded_away_first(cli):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), 2550 * torch.rand(4, 3, 8, 8)
    assert fitted(model, x)[1].running_var.max() > 65504
    bnfold.export(model, x, "exported.onnx", dtype=torch.half)
    bnfold.export(model, x, "m.onnx", fold=False)
    np.save("x.npy", x)
    cli("fold", "m.onnx", "--dtype", "float16", "--inputs", "x.npy", "-o", "folded.onnx")
    for path in "exported.onnx", "folded.onnx":
        half = onnx.load(path)
        assert ops(half) == {"Conv": 1}
        np.testing.assert_allclose(in_true_float16(half, x)[0], model(x).detach(), atol=2e-2)


def overflowing(dtype=np.float32, gain=15000):
    n = Net(dtype=dtype)
    wide = n.MatMul(n.Tanh(n.input("n", 16)), n.signed(16, 32) * gain, name="up")
    return n.model(n.Tanh(n.MatMul(n.Relu(wide), n.weight(32, 4) / gain / 8)))


def test_a_tensor_past_the_range_stays_in_float32_between_two_casts():
    result = converted(overflowing(), RNG.standard_normal((8, 16), "f"))
    assert [op for op, _ in kept(result)] == ["MatMul", "Relu", "MatMul"]
    assert ops(result.model)["Cast"] == 2


def test_a_model_that_would_stay_in_float32_is_refused_with_the_cause():
    x = np.random.default_rng(0).standard_normal((8, 16), "f")
    with pytest.raises(bnfold.BnfoldError, match=r"can go to float16, since matmul_4 reaches"):
        bnfold.fold(overflowing(), x, dtype="float16", keep_io_types=True)


def overflowing_on_pixels(dtype=np.float32):
    n = Net(dtype=dtype)
    wide = n.MatMul(n.input("n", 16), np.abs(n.signed(16, 32)) * 60)
    return n.model(n.Neg(n.MatMul(n.Abs(wide), np.abs(n.weight(32, 4)) / 900)))


def test_an_overflow_on_generated_pixels_leaves_the_verdict_open():
    single, half = overflowing_on_pixels(), overflowing_on_pixels(np.float16)
    check = bnfold.verify(single, half, dtype="float16")
    assert (check.verdict, "overflows float16" in check.reason) == ("undecided", True)
    x = RNG.random((8, 16), "f")
    assert bnfold.verify(single, half, x, dtype="float16")
    assert bnfold.verify(single, half, 255 * x, dtype="float16").verdict == "different"


@pytest.mark.parametrize("value", [1e9, 1e-12])
def test_no_constant_is_clipped_or_flushed(value):
    model = build(lambda n: n.Div(n.Abs(n.Mul(n.input("n", 8), np.array(value))), np.array(value)))
    result = converted(model, RNG.standard_normal((2, 8), "f"), verify=False)
    assert [op for op, _ in kept(result)] == ["Mul", "Abs", "Div"]


def test_a_kept_node_stays_in_float32_and_a_light_one_between_two_saves_its_casts():
    def make(n):
        y = n.Sigmoid(n.conv(n.conv(n.image()), name="head.0"))
        return n.conv(y, name="head.1")

    result = converted(model := build(make), noise(model, 2)["x"], keep="head", merge=False)
    named = ("Conv", "keep= names it")
    assert kept(result) == [named, ("Sigmoid", "that saves a cast"), named]


def test_a_test_for_nan_is_exercised(tmp_path):
    model, path = modules.Custom(lambda m, x: x.nan_to_num().sin()), tmp_path / "m.onnx"
    bnfold.export(model, torch.randn(8, 4), path, dtype="float16")
    (found,) = run(str(path), {"x": np.full((1, 4), np.nan, "e")})
    assert not found.any()


def test_sizes_are_computed_in_float32():
    def make(n):
        x = n.input("n", 1, "length")
        sizes = n.Cast(n.Mul(n.Cast(n.Shape(x), to=1), np.array([1.0, 1, 2])), to=7)
        return n.Resize(x, "", "", sizes)

    result = converted(build(make), RNG.standard_normal((1, 1, 8), "f"))
    assert run(result.model, {"x": np.ones((1, 1, 4099), "e")})[0].shape == (1, 1, 8198)


def with_an_offset(n, is_inside):
    x = n.input("n", 4)
    x = n.Add(n.Tanh(x), np.array([20, 1013, 47, 108.0])) if is_inside else x
    return n.Tanh(n.Sub(n.Abs(x), np.array([20, 1013, 47, 108.0])))


def test_a_small_signal_on_a_large_offset_stays_in_float32():
    result = converted(build(lambda n: with_an_offset(n, True)), RNG.standard_normal((99, 4), "f"))
    assert [op for op, _ in kept(result)] == ["Add", "Abs", "Sub"]


@pytest.mark.parametrize("verify", [True, False])
def test_an_input_that_float16_cannot_hold_needs_its_type_kept(verify):
    model = build(lambda n: n.MatMul(with_an_offset(n, False), n.weight(4, 4)))
    x = np.float32(RNG.standard_normal((99, 4)) + np.array([20, 1013, 47, 108]))
    for given, cause in (x, "too few digits"), (1e3 * x, "cannot hold"):
        with pytest.raises(bnfold.BnfoldError, match=f"{cause}.*keep_io_types=True"):
            bnfold.fold(model, given, dtype="float16", verify=verify)
    graph = converted(model, x, keep_io_types=True, verify=verify).model.graph
    assert {v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)} == {1}


def test_an_input_with_a_default_stays_in_float32():
    n = Net()
    y = n.conv(n.image())
    n.inputs.append(n.info(shift := n.constant([1.0]), [1]))
    model = n.model(n.Add(y, shift))
    assert converted(model, noise(model, 2)["x"]).model.graph.input[1] == model.graph.input[1]


def test_external_data_stays_external(tmp_path):
    model = build(lambda n: n.bn(n.conv(n.conv(n.image(32), 32, 32), 32, 32), 32))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    bnfold.fold(tmp_path / "m.onnx", noise(model, 2), dtype="float16").save(tmp_path / "half.onnx")
    (data,) = tmp_path.glob("half.onnx.*.data")
    assert data.stat().st_size == 2 * 2 * 32 * 32 * 9
    assert bnfold.verify(tmp_path / "m.onnx", tmp_path / "half.onnx", dtype="float16")


@pytest.mark.parametrize(
    ("raw_input", "dtype"), [("uint8,nhwc", "B"), ("float32", "f"), ("bgr", "e")]
)
def test_an_export_with_raw_frames_and_a_guard(tmp_path, raw_input, dtype):
    model = modules.Custom(lambda m, x: m.net(x) if x.max() < 9 else x, net=modules.network())
    path, x = tmp_path / "m.onnx", torch.rand(2, 3, 8, 8)
    assert bnfold.export(
        modules.trained(model), x, path, dtype="float16", raw_input=raw_input
    ).guards
    frames = np.ones((1, 8, 8, 3) if "nhwc" in raw_input else (1, 3, 8, 8), dtype)
    assert onnxruntime.InferenceSession(path).run(None, {"x": frames})[0].dtype == np.float16


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": "int8"}, "only be float16"), ({"keep_io_types": True}, "goes with dtype")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(bnfold.BnfoldError, match=message):
        bnfold.fold(block(), **options)


def test_another_tools_float16_file_is_judged_by_its_values():
    single, half = overflowing(gain=1), overflowing(np.float16, gain=1)
    check = bnfold.verify(single, half)
    assert (check.verdict, "dtype='float16'" in check.notes[-1]) == ("different", True)
    assert bnfold.verify(single, half, dtype="float16")
    assert bnfold.verify(single, half, rtol=1e-2)


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"rtol": 1e-2}])
def test_a_tensor_that_overflows_is_named(options):
    check = bnfold.verify(overflowing(), half := overflowing(np.float16), **options)
    (name,) = half.graph.node[1].output
    assert (check.first_divergence, f"{name} overflows float16" in check.reason) == (name, True)


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "equivalent"), (1.03, "different")])
def test_the_tolerance_for_float16_catches_one_wrong_channel(factor, verdict):
    def make(factor):
        return lambda n: n.Sigmoid(
            n.Mul(n.conv(n.image()), np.reshape([9, 9, 9 * factor, 9.0], (4, 1, 1)))
        )

    half = build(make(factor), dtype=np.float16)
    assert bnfold.verify(build(make(1)), half, dtype="float16").verdict == verdict


def test_rounding_that_every_region_allows_may_still_be_too_much():
    single, half = (build(lambda n: with_an_offset(n, True), dtype=t) for t in "fe")
    assert bnfold.verify(single, half, dtype="float16").verdict == "different"


@pytest.mark.parametrize(("steepness", "verdict"), [(30, "equivalent"), (3000, "different")])
def test_outliers_pass_only_while_they_are_rare(steepness, verdict):
    def make(n):
        shifted = n.Sub(n.Abs(n.Add(n.input(1, 4, 64, 64), np.array(20.0))), np.array(20.0))
        return n.Neg(
            n.Sin(n.Clip(n.Mul(shifted, np.array(30.0)), *np.array([-1, 1]) * steepness / 100))
        )

    single, half = (build(make, dtype=t) for t in "fe")
    x = 4 * RNG.standard_normal((1, 4, 64, 64), "f")
    check = bnfold.verify(single, half, x, dtype="float16")
    assert (check.verdict, "a few values" in str(check.notes)) == (verdict, bool(check))


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "equivalent"), (1.015, "different")])
@pytest.mark.parametrize("is_module", [False, True])
@pytest.mark.usefixtures("cli")
def test_without_shared_names_the_limit_follows_the_references_own_rounding(
    is_module, factor, verdict
):
    torch.manual_seed(0)
    module = modules.trained(nn.Sequential(modules.conv(), modules.bn(), nn.ReLU(), modules.conv()))
    bnfold.export(module, modules.image(), "m.onnx", verify=False, fold=False)
    module[0].weight.data *= factor
    bnfold.export(module, modules.image(), "half.onnx", dtype="float16", verify=False)
    module[0].weight.data /= factor
    reference, half = module if is_module else "m.onnx", renamed(onnx.load("half.onnx"))
    assert bnfold.verify(reference, half, modules.image(), dtype="float16").verdict == verdict


def test_a_result_never_replaces_its_source(cli):
    onnx.save(block(), "m.onnx")
    np.save("x.npy", x := noise(block(), 2)["x"])
    done = cli(
        "fold", "m.onnx", "--dtype", "float16", "--inputs", "x.npy", "-o", "./m.onnx", status=2
    )
    with pytest.raises(bnfold.BnfoldError, match="it is the source"):
        bnfold.fold("m.onnx", x, dtype="float16").save("m.onnx")
    assert ("it is the source" in done.stderr, onnx.load("m.onnx")) == (True, block())


def quantized(n):
    step, zero = np.array(0.05), np.int8(0)
    weight = n.DequantizeLinear(n.rng.integers(-99, 99, (8, 4)).astype(np.int8), step, zero)
    return n.MatMul(n.input("n", 8), weight)


@pytest.mark.parametrize(
    ("make", "options"),
    [(quantized, {}), (lambda n: n.conv(n.image()), {"keep": "*", "keep_io_types": True})],
)
def test_a_conversion_that_converts_nothing_is_refused(make, options):
    with pytest.raises(bnfold.BnfoldError, match="no weight of this model can go to float16"):
        bnfold.fold(model := build(make), noise(model, 2), dtype="float16", **options)
