"""Folding for a later quantization, of quantized layers, and for targets without a BN."""

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.ao import quantization

import bnfold
from tests import modules
from tests.nets import assert_same, build, fold, ops, reasons, run

UNEVEN = [0.01, 1.7, -0.9, 1.3]


def large_mean(n):
    gamma, beta, _, var = n.statistics(4)
    return n.pointwise(n.BatchNormalization(n.image(), gamma, beta, np.full(4, 60.0), var))


@pytest.mark.parametrize(
    ("make", "part"),
    [(lambda n: n.pointwise(n.bn(n.image(), gamma=UNEVEN)), "scale"), (large_mean, "shift")],
)
def test_a_fold_that_would_spoil_int8_needs_the_flag(make, part):
    (reason,) = reasons(fold(build(make)))
    assert f"uneven {part} would spoil a later quantization; fold_all=True" in reason
    assert not reasons(fold(build(make), fold_all=True))


def test_the_adjacent_fold_is_always_made_and_the_flag_only_named_where_it_helps():
    assert not reasons(fold(build(lambda n: n.bn(n.conv(n.image()), gamma=UNEVEN))))
    assert (
        "--fold-all" not in reasons(fold(build(lambda n: n.conv(n.bn(n.image(), gamma=UNEVEN)))))[0]
    )


def quantized(n, shape, axis, *, as_floats=False, dtype=np.int8, zeros=0, lowest=None, each=True):
    limits, count = ml_dtypes.iinfo(dtype), (shape[axis],) if each else ()
    steps, zeros = n.rng.uniform(0.002, 0.004, count), np.resize(zeros, count).astype(dtype)
    codes = n.rng.integers(limits.min + 1, limits.max + 1, shape)
    codes[..., 0] = limits.min + 1 if lowest is None else lowest
    parameters = n.constant(steps), n.constant(zeros)
    weight = codes.astype(dtype)
    if as_floats:
        along = [-1 if at == axis else 1 for at in range(len(shape))]
        near = codes - zeros.astype(int).reshape(along) + n.rng.uniform(-0.5, 0.5, shape)
        weight = n.QuantizeLinear(near * steps.reshape(along), *parameters, axis=axis)
    return n.DequantizeLinear(weight, *parameters, axis=axis)


def conv(n, axis=0, **parameters):
    return n.Conv(n.image(), quantized(n, (4, 4, 3, 3), axis, **parameters))


def with_integer_bias(n, **parameters):
    bias = n.DequantizeLinear(np.int32([900, -70, 5, 0]), np.full(4, 1e-3), axis=0)
    return n.bn(n.Conv(n.image(), quantized(n, (4, 4, 1, 1), 0, **parameters), bias))


def scale_and_inverse(n, **parameters):
    gamma, beta, mean, var = (x.astype(np.float32) for x in n.statistics(4))
    scale = gamma / np.sqrt(var + np.float32(1e-5))
    y = n.Div(conv(n, each=False, lowest=-128, **parameters), scale.reshape(4, 1, 1))
    return n.BatchNormalization(y, gamma, beta, mean, var)


FOLDS = {
    "conv": lambda n, **g: n.bn(conv(n, **g)),
    "zero gamma": lambda n, **g: n.bn(conv(n, **g), gamma=[0, -1, 2, 0.5]),
    "-128, positive gammas": lambda n, **g: n.bn(conv(n, lowest=-128, **g), gamma=[1, 2, 3, 4]),
    "zero points": lambda n, **g: n.bn(conv(n, dtype=np.uint8, zeros=[3, 99, 128, 250], **g)),
    "four bits": lambda n, **g: n.bn(conv(n, dtype=ml_dtypes.int4, **g)),
    "one step, signs alone": lambda n, **g: n.Mul(
        conv(n, each=False, **g), np.reshape([2.0, -2, 2, 0], (4, 1, 1))
    ),
    "integer bias": with_integer_bias,
    "scale and inverse": scale_and_inverse,
    "transposed": lambda n, **g: n.bn(
        n.ConvTranspose(n.image(3), quantized(n, (3, 4, 2, 2), 1, **g))
    ),
    "gemm": lambda n, **g: n.bn(
        n.Gemm(n.input("n", 3), quantized(n, (4, 3), 0, **g), transB=1, alpha=0.5)
    ),
    "matmul": lambda n, **g: n.bn(n.MatMul(n.input("n", 3), quantized(n, (3, 4), 1, **g))),
}


def steps_of(model):
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    (layer,) = (
        node
        for node in model.graph.node
        if len(node.input) > 1 and "Linear" not in node.op_type and node.input[1] not in stored
    )
    return stored[next(node for node in model.graph.node if layer.input[1] in node.output).input[1]]


@pytest.mark.parametrize("as_floats", [False, True])
@pytest.mark.parametrize("make", FOLDS.values(), ids=FOLDS)
def test_a_scale_goes_into_the_steps(make, as_floats):
    model = build(lambda n: make(n, as_floats=as_floats), opset=21, ir_version=10)
    result = fold(model)
    assert {x.status for x in result.report.layers + result.report.arithmetic} == {"folded"}
    assert ops(result.model)["QuantizeLinear"] == as_floats
    assert steps_of(result.model).shape == steps_of(model).shape
    assert (steps_of(result.model) > 0).all()


def requantized(n, x):
    parameters = np.array(0.03), np.int8(0)
    return n.DequantizeLinear(n.QuantizeLinear(x, *parameters), *parameters)


KEPT = {
    "-128": (lambda n: n.bn(conv(n, lowest=-128)), "cannot flip"),
    "one step": (lambda n: n.bn(conv(n, each=False)), "scales that cannot take"),
    "another axis": (lambda n: n.bn(conv(n, axis=1)), "scales that cannot take"),
    "groups share steps": (
        lambda n: n.bn(n.ConvTranspose(n.image(), quantized(n, (4, 2, 2, 2), 1), group=2)),
        "scales that cannot take",
    ),
    "ahead": (
        lambda n: n.Conv(n.bn(n.image()), quantized(n, (4, 4, 1, 1), 0)),
        "scales that cannot take",
    ),
    "quantized output": (lambda n: n.bn(requantized(n, conv(n))), "tensor is quantized"),
}


@pytest.mark.parametrize(("make", "reason"), KEPT.values(), ids=KEPT)
def test_what_quantization_parameters_cannot_take_stays(make, reason):
    result = fold(model := build(make))
    assert (reason in reasons(result)[0], result.model) == (True, model)


class Rounded(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, (self.weight * 50).round() / 50)


def prepared_for_qat(backend):
    layers = quantization.QuantStub(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
    model = modules.trained(nn.Sequential(*layers)).train()
    quantization.fuse_modules_qat(model, [["1", "2", "3"]], inplace=True)
    model.qconfig = quantization.get_default_qat_qconfig(backend)
    quantization.prepare_qat(model, inplace=True)(modules.image())
    return model.eval()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_fake_quantizer_is_not_folded_away():
    frozen = prepared_for_qat("qnnpack").apply(quantization.disable_observer)
    for model in frozen, modules.trained(nn.Sequential(Rounded(4, 4, 3), modules.bn())):
        (reason,) = modules.kept(bnfold.fold(model, modules.image())).values()
        assert "quantized" in reason


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("backend", ["qnnpack", "x86"])
def test_a_model_prepared_for_qat_exports_as_qdq(backend, tmp_path):
    model, x = prepared_for_qat(backend), modules.image()
    report = bnfold.export(model, x, path := tmp_path / "m.onnx")
    assert "still observed" in report.warnings[-1]
    assert [layer.status for layer in report.layers] == ["folded"]
    assert ops(bnfold.fold(path).model)["DequantizeLinear"] == 3
    want = model.apply(quantization.disable_observer)(x)
    torch.testing.assert_close(
        torch.tensor(run(path, {"input": x.numpy()})[0]),
        want,
        rtol=0,
        atol=0.02 * want.max().item(),
    )


def lopsided(n):
    rows = np.reshape([0.03, 1, 4, 0.2], (4, 1, 1, 1))
    y = n.Relu(n.Conv(n.image(), rows * n.signed(4, 4, 1, 1), n.signed(4) / 9))
    y = n.MaxPool(n.Relu(n.Conv(y, n.signed(4, 1, 3, 3) / rows, group=4)), kernel_shape=[2, 2])
    return n.pointwise(y)


def test_equalizing_evens_out_ranges_and_says_so():
    result = fold(build(lopsided), equalize=True)
    assert max(layer.ratio_before for layer in result.report.equalized) > 50
    assert max(layer.ratio_after for layer in result.report.equalized) < 3
    assert "equalized  3 layers" in str(result.report)
    assert not fold(
        build(lambda n: n.conv(n.Tanh(n.conv(n.image())))), equalize=True
    ).report.equalized


@pytest.mark.parametrize("keep_class", [False, True])
def test_a_module_is_equalized(keep_class):
    model = nn.Sequential(modules.conv(), nn.ReLU(), modules.conv())
    model[0].weight.data[0] *= 30
    first, _ = modules.fold(model, equalize=True, keep_class=keep_class).report.equalized
    assert first.ratio_after < first.ratio_before / 3


def test_a_merge_that_widens_a_range_hints_at_equalizing():
    def make(n):
        return n.conv(n.Relu(n.Add(n.conv(x := n.image()), n.bn(x, gamma=[90, 1, -1, 1]))))

    assert "equalize=True" in fold(build(make)).report.warnings[0]
    assert not bnfold.fold(build(make), equalize=True).report.warnings


@pytest.mark.parametrize(
    ("shape", "form", "left"),
    [
        ((2, 4), "conv", {"Mul": 1, "Add": 1}),
        ((2, 4, 5), "conv", {"Conv": 1}),
        ((2, 4, 3, 3, 3), "conv", {"Conv": 1}),
        ((2, 4, 5, 5), "arithmetic", {"Mul": 1, "Add": 1}),
    ],
)
def test_a_bn_that_stays_takes_another_form(shape, form, left):
    model = build(lambda n: n.Tanh(n.bn(n.input(*shape))))
    result = bnfold.fold(model, kept_as=form)
    (layer,) = result.report.layers
    assert ops(result.model) == {"Tanh": 1} | left
    assert (layer.status, layer.form) == ("kept", "conv" if "Conv" in left else "arithmetic")
    assert "it stays as" in layer.reason


def test_a_module_takes_another_form_unless_it_keeps_its_class():
    model = modules.trained(nn.Sequential(modules.bn(), nn.Tanh()))
    assert "conv2d" in modules.fold(model, kept_as="conv").model.folded.code
    with pytest.raises(bnfold.BnfoldError, match="kept_as= needs a graph"):
        bnfold.fold(model, modules.image(), kept_as="conv", keep_class=True)


def test_a_product_that_gains_a_bias_before_a_flatten_becomes_a_gemm():
    def make(n):
        y = n.MatMul(n.input("n", "t", 3), n.weight(3, 4))
        return n.Reshape(n.bn(n.Flatten(y, axis=2)), n.Shape(y))

    result = bnfold.fold(model := build(make))
    assert ops(result.model) == {"Flatten": 1, "Gemm": 1, "Shape": 1, "Add": 1, "Reshape": 1}
    assert_same(model, result.model)


@pytest.mark.parametrize(
    ("options", "left"),
    [({}, 0), ({"fold_all": True}, 1), ({"adjacent_only": True}, 1), ({"keep": "lookup"}, 1)],
)
def test_a_constant_lookup_is_stored(options, left):
    def make(n):
        indices = n.Constant(value=numpy_helper.from_array(np.int64([[2], [-1], [0], [2]])))
        bias = n.Gather(n.weight(5, 1), indices, name="lookup")
        return n.Add(n.Tanh(n.bn(n.conv(n.image()))), bias)

    counts = ops(fold(build(make), **options).model)
    assert (counts["Gather"], counts["Constant"]) == (left, left)


def test_a_float64_bn_stays_as_arithmetic_since_no_convolution_would_load():
    result = bnfold.fold(build(lambda n: n.Tanh(n.bn(n.image())), dtype=np.float64), kept_as="conv")
    assert (result.report.layers[0].form, result.report.check.notes) == ("arithmetic", ())
