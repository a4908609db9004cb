"""For each tolerance of docs/verification.md: what it lets pass, and a fault that it catches."""

from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto

import bnfold
from bnfold.runtime.onnx_runner import OnnxRunner
from bnfold.verification.numerics import tolerances
from tests.modules import Custom, is_exported
from tests.nets import block, build, noise, ops
from tests.verification.pairs import by_regions, end_to_end, model_of, renamed


def verdicts(*checks):
    return [check.verdict for check in checks]


PASSES_AND_CATCHES = ["equivalent", "different"]


def scaled(n, factor):
    return n.Mul(n.Sin(n.image()), np.array(factor))


@pytest.mark.parametrize(
    ("compare", "dtype", "small", "large"),
    [
        (by_regions, np.float32, 5e-6, 5e-5),
        (end_to_end, np.float32, 5e-5, 5e-4),
        (by_regions, np.float16, 4e-3, 5e-2),
        (end_to_end, np.float16, 4e-3, 5e-2),
        (by_regions, np.float64, 5e-10, 5e-9),
        (end_to_end, np.float64, 5e-10, 5e-9),
    ],
)
def test_relative(compare, dtype, small, large):
    checks = (compare(scaled, 1.0, 1 + error, dtype=dtype) for error in (small, large))
    assert verdicts(*checks) == PASSES_AND_CATCHES


def test_relative_makes_no_room_for_a_shared_offset():
    def make(n, error):
        return n.Add(n.Sin(n.image()), np.array(1000.0 + error))

    assert verdicts(end_to_end(make, 0, 1e-3), end_to_end(make, 0, 5e-2)) == PASSES_AND_CATCHES


def test_largest_term(monkeypatch):
    """As in PP-OCRv5's detector, where a dead channel is 0.7035 * 0.1372 - 0.0966."""

    def make(n, error):
        weight = n.weight(4, 4, 3, 3) * np.reshape([1e-7, 1e-7, 1, 1], (4, 1, 1, 1))
        bias = 0.0966 / 0.7035 + 1e-6 * np.reshape([1.3, 1.7, 0, 0], (4, 1, 1))
        y = n.Mul(n.Add(n.Conv(n.Tanh(n.image()), weight), bias), np.array(0.7035))
        return n.Relu(n.Add(y, np.reshape([error, 0, 0, 0], (4, 1, 1)) - 0.0966))

    assert ops(bnfold.fold(model_of(make, 0)).model)["Mul"] == 0
    assert by_regions(make, 0, 1e-5).verdict == "different"
    monkeypatch.setattr(tolerances, "JITTER_RUNS", 0)
    with pytest.raises(bnfold.NotEquivalentError):
        bnfold.fold(model_of(make, 0))


def test_measured_noise():
    def chaotic(n, setting):
        """Each step doubles every error."""
        steps, factor = setting
        y = n.Tanh(n.bn(n.conv(n.image())))
        for _ in range(steps):
            y = n.Abs(n.Sub(n.Add(y := n.Clip(y, np.array(-2.0), np.array(2.0)), y), np.array(2.0)))
        return n.Mul(n.Sin(y), np.array(factor))

    def check(steps, factor=1.0):
        folded = renamed(bnfold.fold(model_of(chaotic, (steps, factor))).model)
        return bnfold.verify(model_of(chaotic, (steps, 1.0)), folded, noise(folded, 2))

    assert verdicts(noisy := check(9), check(9, 1.02)) == PASSES_AND_CATCHES
    assert noisy.tensors[0].max_abs_error > 1e-4
    assert "under rounding alone" in check(18).reason


def exported(tmp_path, forward, in_file, x, **options):
    """The check of an export whose file has a fault planted by `in_file`, if it passes."""
    model = Custom(lambda m, x: in_file(forward(x)) if is_exported() else forward(x))
    with suppress(bnfold.NotEquivalentError):
        return bnfold.export(model, x, tmp_path / "m.onnx", **options).check
    return None


@pytest.mark.parametrize(
    "activation",
    [F.silu, F.gelu, lambda y: 100 * y.sigmoid() * y.cos()],
    ids=["silu", "gelu", "gate"],
)
def test_largest_term_of_an_activation(tmp_path, activation):
    """The last channel lies far out in the tail, and the one before it is small by its weights."""
    shift = torch.tensor([0, 0, 0, -4.5 if activation is F.gelu else -15.0]).reshape(4, 1, 1)
    gain = torch.tensor([9, 9, 1e-5, 0.5]).reshape(4, 1, 1)

    def passes(factors):
        factors, x = torch.tensor(factors).reshape(4, 1, 1), torch.randn(2, 4, 8, 8)
        return exported(tmp_path, lambda x: activation(gain * x.sin() + shift), factors.mul, x)

    assert passes([1.0, 1, 1, 1])
    assert not passes([1, 1, 1.02, 1])
    assert not passes([1.0, 1, 1, 30])


@pytest.mark.parametrize(("factor", "passes"), [(1.0, True), (1.02, False)])
def test_measured_noise_against_float64(tmp_path, factor, passes):
    """No nudge moves integers, and the variance of values around 15 cancels two digits."""

    def forward(m, x):
        rows = m.table(x) + 15
        variance = (rows * rows).mean(-1) - rows.mean(-1) ** 2
        return factor * variance if is_exported() else variance

    torch.manual_seed(0)
    model = Custom(forward, table=torch.nn.Embedding(50, 256))
    with nullcontext() if passes else pytest.raises(bnfold.NotEquivalentError):
        assert bnfold.export(model, torch.arange(48).view(2, 24), tmp_path / "m.onnx").check


def test_small_channel(monkeypatch):
    """One logit is near zero by luck."""
    x = np.array([[1e-4, 1.0, -1.0, 2.0, 1.5, -2.0]], np.float32)

    def make(n, error):
        return n.Add(n.Sinh(n.input(1, 6)), np.array([error, 1, -1, 1, 1, -1]))

    checks = (end_to_end(make, 0.0, error, x) for error in (1e-5, 1e-3))
    assert verdicts(*checks) == PASSES_AND_CATCHES
    monkeypatch.setattr(tolerances, "RESPONSE_MULTIPLE", 0)
    assert end_to_end(make, 0.0, 1e-5, x).verdict == "different"


def test_largest_term_of_a_probability():
    def make(n, error):
        """Boxes in pixels beside scores near zero, as in YOLO."""
        x = n.Sin(n.input(1, 2, 64))
        scores = n.Sigmoid(n.Sub(x, np.array(11.0 + error)))
        return n.Concat(n.Mul(x, np.array(32.0)), scores, axis=1)

    assert verdicts(end_to_end(make, 0.0, 2e-3), end_to_end(make, 0.0, 0.1)) == PASSES_AND_CATCHES


def test_denormals():
    def make(n, small):
        return n.Mul(n.Sin(n.image()), np.reshape([small, 1, -2, 1], (4, 1, 1)))

    assert verdicts(by_regions(make, 1e-38, 0.0), by_regions(make, 1e-20, 0.0)) == (
        PASSES_AND_CATCHES
    )


def test_masked_logits():
    def make(n, depth):
        return n.Softmax(n.Add(n.input(2, 3), np.array([0, 0, depth])))

    assert verdicts(end_to_end(make, -1e4, -1e9), end_to_end(make, -1e4, -20.0)) == (
        PASSES_AND_CATCHES
    )


def rounded(n, offset):
    y = n.Mul(n.Tanh(n.bn(n.conv(n.input(1, 4, 128, 128)))), np.array(255.0))
    return n.Round(n.Add(y, np.array(offset)))


@pytest.mark.parametrize("seed", range(4))
def test_ties(seed):
    def check(offset):
        folded = bnfold.fold(model_of(rounded, offset, seed=seed), verify=False).model
        return bnfold.verify(model_of(rounded, 0.0, seed=seed), renamed(folded))

    assert verdicts(right := check(0.0), check(0.01)) == PASSES_AND_CATCHES
    assert right.tensors[0].max_abs_error in (0, 1)


def best_scores(n, setting):
    error, largest = setting
    scores = n.Flatten(n.Sin(n.Mul(n.input(1, 4, 64, 64), np.array(1.0 + error))))
    values, places = n.TopK(scores, [2000], largest=largest, outputs=2)
    return values, places


def test_tied_order():
    x = np.random.default_rng(0).normal(size=(1, 4, 64, 64)).astype(np.float32)
    right, wrong = (end_to_end(best_scores, (0, 1), other, x) for other in [(1e-5, 1), (0, 0)])
    assert verdicts(right, wrong) == PASSES_AND_CATCHES
    assert "in an order that ties decide" in right.notes[0]
    assert end_to_end(best_scores, (0, 1), (0.3, 1), x).verdict == "different"


def quantized(n, setting):
    error, factor, offset = setting
    y = n.Mul(n.input(1, 4, 32, 32), np.array(1.0 + error))
    for _ in range(6):
        step, zero = np.array(0.05), np.int8(0)
        y = n.conv(n.DequantizeLinear(n.QuantizeLinear(y, step, zero), step, zero), bias=False)
    return n.Add(n.Mul(y, np.array(factor)), np.array(offset))


@pytest.mark.parametrize("fault", [(100.0, 0.0), (1.1, 0.0), (1.0, 0.2), (-1.0, 0.0)])
def test_quantization_noise(fault):
    same = 0, 1.0, 0.0
    right = end_to_end(quantized, same, (1e-3, 1.0, 0.0))
    assert verdicts(right, end_to_end(quantized, same, (1e-3, *fault))) == PASSES_AND_CATCHES
    assert "within the quantization noise" in right.notes[0]


def test_amplified_rounding():
    def make(n, error):
        pixels = n.Div(n.Cast(n.input(1, 4, 160, 160, dtype=np.uint8), to=1), np.array(255.0))
        scores = n.Sigmoid(n.conv(n.Mul(pixels, np.array(1.0 + error))))
        return n.TopK(n.Flatten(scores), [4000], outputs=2)

    right = by_regions(make, 0.0, 5e-7)
    assert verdicts(right, by_regions(make, 0.0, 1e-3)) == PASSES_AND_CATCHES
    assert "every region agrees" in right.notes[0]


def test_steady_integers():
    def make(n, label):
        y = n.Sin(n.image())
        is_huge = n.Cast(n.Greater(n.ReduceMax(y, keepdims=0), np.array(2.0)), to=TensorProto.INT64)
        return n.Sub(y, np.array(1.0)), n.Add(
            n.Sub(is_huge, np.int64(label[0])), np.int64(label[1])
        )

    right = end_to_end(make, (0, 3), (1, 4))
    assert verdicts(right, end_to_end(make, (0, 3), (1, 5))) == PASSES_AND_CATCHES
    assert "same integers on every input" in right.notes[0]
    alone = end_to_end(lambda n, label: make(n, label)[1], (0, 3), (1, 4))
    assert alone.verdict == "undecided"


@pytest.mark.parametrize("compare", [by_regions, end_to_end])
@pytest.mark.parametrize("option", ["rtol", "atol"])
def test_the_users_own(compare, option):
    checks = (compare(scaled, 1.0, factor, **{option: 0.02}) for factor in (1.01, 1.03))
    assert verdicts(*checks) == PASSES_AND_CATCHES


def test_the_users_own_may_be_tighter():
    assert not end_to_end(scaled, 1.0, 1.00002, rtol=1e-6)


def test_equal_scores_hide_nothing_in_another_tools_model():
    def make(n, ceiling):
        clipped = n.Clip(n.input(1, 64), np.array(0.0), *map(np.array, ceiling))
        return n.TopK(clipped, [4], outputs=2)[0]

    assert end_to_end(make, [6.0], []).verdict == "different"


@pytest.mark.parametrize("saturated", [torch.tanh, F.hardtanh])
def test_ties_among_equal_scores(tmp_path, saturated):
    def check(score, in_file):
        def forward(m, x):
            x = in_file(x) if is_exported() else x
            return x.gather(1, score(x / 8).topk(4).indices)

        with suppress(bnfold.NotEquivalentError):
            return bnfold.export(Custom(forward), torch.randn(1, 256), tmp_path / "m.onnx").check
        return None

    # The scores are 1 on large inputs, and the order of equal scores is anyone's choice.
    assert "large noise 1x256" in check(saturated, lambda x: x.flip(1)).inputs
    # This fault shows only on large inputs, where no two scores are equal.
    assert not check(torch.neg, lambda x: x.clamp(min=-20))


@pytest.mark.parametrize("spoils_reference", [False, True])
def test_optimizers_fault(monkeypatch, spoils_reference):
    opened, real = [], OnnxRunner.open_optimized

    def open_optimized(self):
        run, factor = real(self), 2 if spoils_reference or not opened else 1
        opened.append(self)
        return lambda feed: {name: factor * y for name, y in run(feed).items()}

    monkeypatch.setattr(OnnxRunner, "open_optimized", open_optimized)
    check = bnfold.verify(block(), block())
    if spoils_reference:
        assert (check.verdict, "optimizer is at fault" in check.notes[0]) == ("equivalent", True)
        assert end_to_end(scaled, 1.0, 1.01).verdict == "different"
    else:
        assert (check.verdict, "optimizations on" in check.reason) == ("different", True)


def test_optimizers_fault_in_onnxruntime_itself():
    # Its own fold overflows here, and would make the reference infinite.
    def make(n):
        x = n.Tanh(n.Mul(n.Sin(n.image()), np.array(1e-3)))
        return n.bn(n.Conv(x, 300 * n.signed(4, 4, 1, 1)), gamma=10, var=2e-4)

    check = bnfold.fold(build(make, dtype=np.float16)).report.check
    assert "optimizer is at fault" in check.notes[0]


def test_widening():
    def make(n, setting):
        up, down = setting
        y = n.MaxPool(n.Relu(n.Conv(n.image(), up * n.weight(4, 4, 1, 1))), kernel_shape=[2, 2])
        return n.Tanh(n.conv(n.Tanh(n.Conv(y, n.weight(4, 4, 1, 1) / down))))

    right = by_regions(make, (1, 1), (3, 3))
    assert verdicts(right, by_regions(make, (1, 1), (3, 3.01))) == PASSES_AND_CATCHES
    assert right.regions.changed == 1
