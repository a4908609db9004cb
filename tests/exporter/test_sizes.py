"""An export is right at all sizes that it declares, or raises for them."""

import pytest
import torch
import torch.nn.functional as F

import bnfold
from tests.modules import Custom, image, needs_newer_torch, trained
from tests.nets import run
from tests.torch_model.examples import of


@pytest.fixture
def export(tmp_path):
    def export(forward, x=None, **options):
        model = trained(of(lambda m, x: forward(lambda y: m.bn(m.conv(y)), x)))
        report = bnfold.export(model, image() if x is None else x, tmp_path / "m.onnx", **options)
        return model, report

    return export


@pytest.mark.parametrize(
    ("forward", "dynamic", "words"),
    [
        pytest.param(
            lambda f, x: torch.cat([f(p).cumsum(0) for p in x.split(256)]),
            "batch",
            "a batch of 256 or less",
            marks=needs_newer_torch,
        ),
        (lambda f, x: f(x) * (2 if x.shape[-1] < 20 else 1), "all", "a width of 20 or more"),
        (
            lambda f, x: f(x[..., ::2, :] if x.shape[2] > 1024 else x),
            "all",
            "a height of 1024 or less",
        ),
        (
            lambda f, x: f(x) + (1 if x.shape[2] * x.shape[3] > 9000 else 0),
            "all",
            "sizes with height*width <= 9000",
        ),
    ],
)
def test_a_bound_gets_a_guard(export, forward, dynamic, words):
    _, report = export(forward, image(size=32), dynamic=dynamic)
    (holds_for,) = report.check.holds_for
    assert sorted(holds_for) == sorted(words)
    assert (report.guards, report.warnings) == ((holds_for,), ())


@pytest.mark.parametrize("width", [20, 500])
def test_a_branch_on_two_sizes_is_found(export, width):
    _, report = export(
        lambda f, x: f(x) * (2 if x.shape[2] > 20 and x.shape[3] > width else 1), dynamic="all"
    )
    assert report.check.holds_for == ("a height of 20 or less",)


def test_a_condition_that_does_no_harm_gets_no_guard(export):
    _, report = export(lambda f, x: f(x) * 2 if x.shape[-1] < 20 else f(x) + f(x), dynamic="all")
    assert not report.guards
    assert {"2x4x8x19", "2x4x8x20"} <= {label.split()[-1] for label in report.check.inputs}


def test_a_size_too_large_to_run_gets_a_guard(export):
    _, report = export(lambda f, x: f(x) * (2 if x.shape[0] > 50_000 else 1))
    assert report.check.holds_for == ("a batch of 50000 or less",)


def test_a_size_that_the_user_asks_for_must_be_right(export):
    with pytest.raises(bnfold.NotEquivalentError):
        export(lambda f, x: f(x) * (2 if x.shape[-1] > 20 else 1), dynamic="all", shape="1x4x8x30")


def test_adaptive_pooling_is_refused_and_the_export_is_blamed(export):
    with pytest.raises(bnfold.NotEquivalentError, match="fewer axes") as error:
        export(lambda f, x: F.adaptive_avg_pool2d(f(x), 3), image(size=10), dynamic="all")
    assert "reference" not in str(error.value)


def cached_by_width():
    def forward(m, x):
        if m.table is None or m.table.shape[-1] != x.shape[-1]:
            m.table = torch.arange(x.shape[-1]).float().cos()
        return m.bn(m.conv(x)) + m.table

    model = trained(of(forward))
    model.table = None
    return model


def test_a_table_cached_by_size_follows_the_size(tmp_path):
    model, x = cached_by_width(), image(3, 11)
    assert not bnfold.export(model, image(), tmp_path / "m.onnx", dynamic="all").warnings
    assert model.table is None
    (got,) = run(tmp_path / "m.onnx", {"x": x.numpy()})
    torch.testing.assert_close(torch.tensor(got), model(x))


def test_all_axes_that_come_out_fixed_are_warned_of(tmp_path):
    model = cached_by_width()
    model(image())
    (warning,) = bnfold.export(model, image(), tmp_path / "m.onnx", dynamic="all").warnings
    assert "fixes its shape at ?x4x?x8" in warning


def test_a_guard_on_a_remainder_is_put_in_words(tmp_path):
    def forward(m, x):
        return x.sin() if x.shape[3] % 4 else x.cos()

    report = bnfold.export(Custom(forward), image(), tmp_path / "m.onnx", dynamic="all")
    assert report.guards == ("a width that is a multiple of 4",)


@pytest.mark.parametrize(
    ("is_usual", "words"),
    [(lambda n: n > 4, "a height of 5 or more"), (lambda n: n != 3, "sizes with height != 3")],
)
def test_without_the_check_a_small_size_gets_a_guard_too(export, is_usual, words):
    def forward(f, x):
        return f(x) if is_usual(x.shape[2]) else -f(x)

    assert export(forward, dynamic="all", verify=False)[1].guards == (words,)


@pytest.mark.parametrize(
    ("is_usual", "words"),
    [
        (lambda n: n // 14 == 4, "a width from 56 to 69"),
        (lambda n: n // 14 != 7, "sizes with (width // 14) != 7"),
    ],
)
def test_the_words_of_a_guard_are_its_whole_condition(export, is_usual, words):
    def forward(f, x):
        return f(x) if is_usual(x.shape[3]) else -f(x)

    assert export(forward, image(size=60), dynamic="all", verify=False)[1].guards == (words,)


@needs_newer_torch
def test_a_short_cut_at_the_examples_size_does_not_pin_the_file(export, tmp_path):
    positions = torch.randn(1, 4, 4, 4)

    def forward(f, x):
        y = f(F.avg_pool2d(x, 4))
        if y.shape[2] * y.shape[3] == 16 and x.shape[2] == x.shape[3]:
            return y + positions
        return y + F.interpolate(positions, y.shape[2:], mode="bilinear")

    model, report = export(forward, image(size=16), dynamic="all")
    assert not report.guards
    for x in image(size=16), torch.randn(1, 4, 28, 44):
        (got,) = run(tmp_path / "m.onnx", {"x": x.numpy()})
        torch.testing.assert_close(torch.tensor(got), model(x), atol=1e-4, rtol=0)


def test_a_file_stays_pinned_if_the_examples_size_is_special(export):
    _, report = export(
        lambda f, x: f(x) * (2 if x.shape[3] // 4 == 4 else 1), image(size=16), dynamic="all"
    )
    assert report.guards == ("a width from 16 to 19",)


class WithState(torch.nn.Module):
    def __init__(self, layers, asserts):
        super().__init__()
        self.rnn, self.asserts = torch.nn.LSTM(4, 5, layers, batch_first=True), asserts

    def forward(self, x, h, c):
        assert not self.asserts or x.isfinite().all()
        return self.rnn(x, (h, c))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("asserts", [False, True], ids=["dynamo", "TorchScript"])
@pytest.mark.parametrize(("batch", "layers"), [(1, 1), (2, 1), (2, 2)])
def test_a_recurrent_state_has_its_batch_on_the_second_axis(tmp_path, batch, layers, asserts):
    def inputs(n):
        return {
            "x": torch.randn(n, 3, 4),
            "h": torch.randn(layers, n, 5),
            "c": torch.randn(layers, n, 5),
        }

    model, path, other = WithState(layers, asserts), tmp_path / "m.onnx", inputs(7)
    assert not bnfold.export(model, inputs(batch), path).warnings
    got = run(path, {name: x.numpy() for name, x in other.items()})[0]
    torch.testing.assert_close(torch.tensor(got), model(**other)[0], atol=1e-5, rtol=0)
