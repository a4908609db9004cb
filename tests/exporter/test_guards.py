"""An exported file is right, or raises and names the condition that does not hold."""

import ast
import math
import types

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import bnfold
from bnfold.guards.assumptions import Assumption
from bnfold.guards.onnx import with_guards
from tests.modules import image, needs_newer_torch, trained
from tests.nets import build, ops, run
from tests.torch_model.examples import of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def model_of(forward):
    """`forward(f, x)`, where `f` is a layer and its BN."""
    return trained(of(lambda m, x: forward(lambda y: m.bn(m.conv(y)), x)))


def assert_right(path, model, x):
    (got,) = run(path, {"x": x.numpy()})
    torch.testing.assert_close(torch.tensor(got), model(x), rtol=1e-3, atol=1e-3)


def assert_guarded(path, x, words="bnfold guard"):
    with pytest.raises(Exception, match=words):
        run(path, {"x": x.numpy()})


def rescales(f, x):
    if x.max() > 10:
        x = x / 255
    return f(x)


def halves(f, x):
    y = f(x)
    while y.abs().max() > 100:
        y = y / 2
    return y


def changes_what_it_tested(f, x):
    is_large = x.max() > 10
    if is_large:
        x = x / 255
    is_large.logical_not_()
    return f(x)


ON_VALUES = {
    "branch": (rescales, 100),
    "loop": (halves, 1000),
    "in place": (changes_what_it_tested, 100),
    "item": (lambda f, x: -f(x) if (x > 10).any().item() else f(x), 100),
    "equal": (lambda f, x: 0 * f(x) if torch.equal(x, 0 * x) else f(x), 0),
    "allclose": (lambda f, x: 0 * f(x) if torch.allclose(x, 0 * x, atol=1e-3) else f(x), 1e-5),
    "in": (lambda f, x: -f(x) if 0 in x else f(x), 0),
    "len": (lambda f, x: f(x) if len(x[x.abs() < 1]) else -f(x), 1e6),
    "rows": (lambda f, x: f(x) + sum(x[x > 50]), 100),
    "and": (lambda f, x: -f(x) if x.max() > 10 and x.min() < -100 else f(x), 100),
}


@pytest.mark.parametrize(("forward", "factor"), ON_VALUES.values(), ids=ON_VALUES)
def test_a_decision_on_values_gets_a_guard_whose_line_is_in_the_report_alone(path, forward, factor):
    report = bnfold.export(model := model_of(forward), image(), path)
    assert [guard.split(":")[0].split()[-1] for guard in report.guards] == ["test_guards.py"]
    assert [layer.status for layer in report.layers] == ["folded"]
    assert_right(path, model, image(3))
    assert_guarded(path, factor * image(), "guard 1: this model holds only for inputs")
    source = report.guards[0].rpartition(": ")[2]
    assert not any(text.encode() in path.read_bytes() for text in ("test_guards", source))


def test_a_fold_that_is_saved_as_onnx_gets_the_guard_too(path):
    assert bnfold.fold(model_of(rescales), image()).save(path).guards
    assert_guarded(path, 100 * image())


def test_constant_outputs_beside_a_guard_need_not_respond(path):
    model = trained(of(lambda m, x: (rescales(m.conv, x), m.conv.weight, torch.arange(3))))
    assert bnfold.export(model, image(), path).guards
    assert bnfold.verify(model, path, image())


def test_an_input_that_the_user_gives_must_pass_the_guard(path):
    with pytest.raises(bnfold.NotEquivalentError, match=r"x.max\(\) > 10"):
        bnfold.export(model_of(rescales), image(), path, inputs=[image(), 100 * image()])


def asserts(f, x):
    assert torch.isfinite(x).all()
    if x.isnan().any() or x.shape[1] != 4:
        raise ValueError(f"not {x.shape}")
    return f(x)


def asserts_what_has_no_operator(f, x):
    assert torch.count_nonzero(x)
    return f(x)


def logs(f, x):
    assert x.isfinite().all()
    str(x.mean().item())
    return f(x)


def decides_on_what_is_fixed(f, x):
    assert x.isfinite().all()
    return f(x) / int(x.shape[1]) if x.shape[-1] % 2 == 0 else -f(x)


@pytest.mark.parametrize(
    "forward", [asserts, asserts_what_has_no_operator, logs, decides_on_what_is_fixed]
)
def test_a_harmless_decision_gets_none(path, forward):
    report = bnfold.export(model := model_of(forward), image(), path)
    assert (report.exporter, report.guards) == ("TorchScript", ())
    assert_right(path, model, 100 * image(5))


LIMITS = types.SimpleNamespace(window=(2000, 2001))

FROZEN = {
    "numpy": lambda f, x: f(x) / float(max(np.abs(x.numpy()).max(), 100)),
    "tolist": lambda f, x: f(x) * sorted(x[0, 0, 0].tolist())[0],
    "range": lambda f, x: f(x) + sum(1 for _ in range((x > 1e6).sum())),
    "index": lambda f, x: f(x) * [1, 2][(x.max() > 1e6).long()],
    "window": lambda f, x: f(x) * (2 if 2000 < x.max().item() < 3000 else 1),
    "global": lambda f, x: f(x) * (LIMITS.window[0] < x.max().item() < 1.5 * LIMITS.window[1] or 2),
}
FREE = {
    "item": lambda f, x: f(x) / (int(x.abs().max().item() // 100) + 1),
    "len": lambda f, x: f(x) / max(len(x[x > 1]), 1),
    "float": lambda f, x: f(x) * float(x[0, 0, 0, 0]),
}


@pytest.mark.parametrize("guards", [True, False])
@pytest.mark.parametrize("forward", FREE.values(), ids=FREE)
@needs_newer_torch
def test_a_number_stays_free_where_torch_can_keep_it_so(path, forward, guards):
    report = bnfold.export(model := model_of(forward), image(), path, guards=guards)
    assert (report.guards, report.warnings) == ((), ())
    assert_right(path, model, 100 * image(3))


@pytest.mark.parametrize("forward", FROZEN.values(), ids=FROZEN)
def test_a_frozen_number_is_refused_by_its_line_unless_guards_are_off(path, forward):
    with pytest.raises(bnfold.BnfoldError, match=r"freeze a number.*test_guards.py:\d+"):
        bnfold.export(model := model_of(forward), image(), path)
    assert not path.exists()
    assert "only right for" in bnfold.export(model, image(), path, guards=False).warnings[-1]
    assert_right(path, model, image())


def traced_by_torchscript(forward):
    def with_assert(f, x):
        assert x.isfinite().all()
        return forward(f, x)

    return model_of(with_assert)


ON_SIZES = {
    "bound": (lambda f, x: f(x) * (2 if x.shape[0] > 4 else 1), (4, 4, 8, 8), (5, 4, 8, 8)),
    "parity": (lambda f, x: f(x) + (1 if x.shape[3] % 2 else 0), (3, 4, 9, 12), (2, 4, 8, 9)),
    "crop": (
        lambda f, x: f(x[..., :32]) if x.shape[3] > 32 else f(x),
        (2, 4, 8, 32),
        (2, 4, 8, 99),
    ),
}


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("make", [model_of, traced_by_torchscript])
@pytest.mark.parametrize(("forward", "inside", "outside"), ON_SIZES.values(), ids=ON_SIZES)
def test_a_condition_on_sizes_gets_a_guard(path, forward, inside, outside, make, verify):
    model = make(forward)
    assert bnfold.export(model, image(), path, dynamic="all", verify=verify).guards
    assert_right(path, model, torch.randn(inside))
    assert_guarded(path, torch.randn(outside))


@pytest.mark.parametrize("make", [model_of, traced_by_torchscript])
def test_a_split_loses_no_rows(path, make):
    model = make(lambda f, x: torch.cat([f(piece) for piece in x.split(2)]))
    bnfold.export(model, image(4), path, verify=False)
    assert_right(path, model, image(4))
    assert_guarded(path, image(5), "guard|Split")


def test_a_slice_that_only_crops_wider_inputs_gets_a_guard(path):
    report = bnfold.export(model_of(lambda f, x: f(x[..., :32])), image(), path, dynamic="all")
    assert report.guards == ("a width of 32 or less",)


@needs_newer_torch
def test_a_size_that_torch_traces_as_a_constant_gets_a_guard(path):
    model = traced_by_torchscript(lambda f, x: F.avg_pool2d(f(x), 1 + x.shape[3] // 100))
    bnfold.export(model, image(), path, dynamic="all")
    assert_right(path, model, image(size=99))
    assert_guarded(path, image(size=100))


def test_a_frozen_batch_is_declared_fixed_also_beside_given_inputs(path):
    model = traced_by_torchscript(lambda f, x: torch.cat([f(x[i : i + 1]) for i in range(len(x))]))
    report = bnfold.export(model, image(), path, inputs=image())
    assert ("batch is fixed" in report.warnings[-1], report.guards) == (True, ())


def test_given_inputs_do_not_leave_the_batch_unchecked(path):
    model = model_of(lambda f, x: f(x) * (2 if x.shape[0] == 1 else 1))
    report = bnfold.export(model, image(), path, inputs=image())
    assert report.guards or "batch is fixed" in report.warnings[-1]
    assert_guarded(path, image(1), "guard|invalid dimensions")


def test_a_guard_finds_the_sizes_of_a_raw_frame(path):
    model = model_of(lambda f, x: f(x) * (2 if x.shape[3] > 20 else 1))
    bnfold.export(model, image(), path, dynamic="all", raw_input="uint8,nhwc")
    assert run(path, {"x": np.zeros((1, 30, 20, 4), np.uint8)})[0].shape == (1, 4, 30, 20)
    assert_guarded(path, torch.zeros(1, 20, 30, 4, dtype=torch.uint8), "width of 20 or less")


@pytest.mark.parametrize("forward", [rescales, ON_SIZES["bound"][0]])
def test_without_guards_the_file_is_the_trace(cli, forward):
    report = bnfold.export(model_of(forward), image(), "m.onnx", guards=False, opset=9)
    assert (report.guards, "guards=False" in report.warnings[-1]) == ((), True)
    assert ops(onnx.load("m.onnx")).keys() <= {"Conv", "Constant", "Mul"}
    with pytest.raises(bnfold.BnfoldError, match="a guard needs opset=11"):
        bnfold.export(model_of(forward), image(), "m.onnx", opset=9)


def sums(how):
    index = torch.tensor([0, 0, 1, 2])

    def forward(f, x):
        assert x.isfinite().all()
        y, zeros = f(x), torch.zeros_like(x)
        if how == "scatter_add":
            return zeros.scatter_add(1, index.view(1, 4, 1, 1).expand_as(y), y)
        if how == "index_add":
            return zeros.index_add_(1, index, y, alpha=2)
        return zeros.transpose(0, 1).index_put((index,), y.transpose(0, 1), accumulate=True)

    return model_of(forward)


@pytest.mark.parametrize("how", ["scatter_add", "index_add"])
def test_a_sum_over_repeated_indices_needs_opset_16(path, how):
    with pytest.raises(bnfold.BnfoldError, match="needs opset=16"):
        bnfold.export(sums(how), image(), path, opset=13, verify=False)
    bnfold.export(model := sums(how), image(), path, opset=16)
    assert_right(path, model, image(3))


def test_a_sum_that_the_torchscript_exporter_cannot_write_is_refused(path):
    with pytest.raises(bnfold.BnfoldError, match="index_put as an overwrite"):
        bnfold.export(sums("index_put"), image(), path, verify=False)


def guarded(source):
    def make(n):
        x = n.input("a", "b")
        return n.Neg(x), n.ArgMax(x), n.Greater(x, np.array(0.0))

    model = build(make, opset=11)
    with_guards(model, [Assumption("size", "some", expression=source)], is_channels_last=False)
    return model


@pytest.mark.parametrize(
    "source",
    [
        "a % 3 == 1 or not b >= 4",
        "2 <= (a - 4) // 2 + 3 < 4 and a != b",
        "max(a, 3) * torch.sym_min(b, 2) > 7",
        "math.ceil(a / 4) == math.trunc(torch.sym_float(b) / 2)",
        "(-a) % 4 + b ** 2 <= 10",
    ],
)
def test_a_guard_tests_what_python_would(source):
    class Sizes(ast.NodeTransformer):
        def visit_Name(self, node):
            return ast.parse(f"shapes[0][{'ab'.index(node.id)}]") if node.id in "ab" else node

    model = guarded(ast.unparse(Sizes().visit(ast.parse(source))).replace("\n", ""))
    outcomes = set()
    for a, b in np.ndindex(6, 6):
        x = np.ones((a + 1, b + 1), np.float32)
        holds = eval(source, {"a": a + 1, "b": b + 1, "math": math, "torch": torch})
        outcomes.add(holds)
        if holds:
            np.testing.assert_equal(run(model, {"x": x}), [-x, 0 * x[:1], x > 0])
        else:
            assert_guarded(model, torch.tensor(x))
    assert outcomes == {True, False}


def test_a_runtime_that_does_not_raise_gives_nan():
    model = guarded("shapes[0][0] < 3")
    del model.graph.output[2], model.graph.node[-1]
    # As in OpenVINO, the index is then no longer out of range.
    (table,) = (n.input[0] for n in model.graph.node if n.name.startswith("bnfold guard"))
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == table)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.zeros(2, np.float32), table))
    floats, integers = run(model, {"x": np.ones((3, 2), np.float32)})
    assert (np.isnan(floats).all(), integers.max() < -(2**30)) == (True, True)


def test_a_buffer_that_only_counts_is_no_state(path):
    def forward(m, x):
        m.calls += 1
        return m.bn(m.conv(x))

    model = trained(of(forward))
    model.register_buffer("calls", torch.zeros(()))
    assert not bnfold.export(model, image(), path).warnings


@needs_newer_torch
def test_an_ordinary_model_gets_no_guard(path):
    model = model_of(lambda f, x: F.interpolate(F.max_pool2d(f(x), 2), scale_factor=2))
    for verify in True, False:
        assert not bnfold.export(model, image(), path, dynamic="all", verify=verify).guards


def test_a_guarded_float64_file_is_judged_as_the_float32_copy_that_runs(path):
    model, x = model_of(rescales).double(), image().double()
    assert bnfold.export(model, x, path).guards
    assert bnfold.verify(model, path, x)
