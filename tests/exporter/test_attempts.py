"""Whatever either of torch's exporters can write rightly is written, and a failure says where."""

import math

import numpy as np
import onnx
import onnxscript
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnfold
from bnfold.exporter import decompositions, dynamo
from tests.modules import Custom, bn, conv, image, needs_newer_torch, trained
from tests.nets import ops, run
from tests.torch_model.examples import of

pytestmark = pytest.mark.filterwarnings("ignore")


class Two(Custom):
    def forward(self, x, y):
        return self.function(self, x, y)


def both(m, x):
    return m.bn(m.conv(x))


def assert_right(path, model, *tensors):
    names = [value.name for value in onnx.load(path).graph.input]
    arrays = (torch.view_as_real(x) if x.is_complex() else x for x in tensors)
    got = run(path, {name: x.numpy() for name, x in zip(names, arrays, strict=True)})
    want = torch.utils._pytree.tree_leaves(model(*tensors))
    torch.testing.assert_close(list(map(torch.tensor, got)), want, rtol=1e-3, atol=1e-4)


def with_assert(forward):
    def asserting(m, x, *others):
        assert x.isfinite().all()
        return forward(m, x, *others)

    return asserting


either_exporter = pytest.mark.parametrize(
    "way", [lambda forward: forward, with_assert], ids=["dynamo", "TorchScript"]
)


@either_exporter
def test_returned_inputs_repeated_outputs_and_unused_inputs_keep_their_names(path, way):
    def forward(m, x, y):
        features = both(m, x)
        return features, {"again": features}, x

    model = trained(Two(way(forward), conv=conv(), bn=bn()))
    bnfold.export(model, (image(), torch.ones(2)), path, input_names=["image", "unused"])
    graph = onnx.load(path).graph
    names = [value.name for value in (*graph.input, *graph.output)]
    assert names == ["image", "unused", "output_0", "output_1.again", "output_2"]
    assert_right(path, model, image(3), torch.ones(3))


@either_exporter
def test_a_parameter_may_be_returned(path, way):
    model = trained(of(way(lambda m, x: (both(m, x), m.conv.weight, m.bn.bias))))
    bnfold.export(model, image(), path)
    assert_right(path, model, image(3))


PIECES = {
    "Siamese": lambda m, x: torch.mul(*both(m, torch.cat([x, -x])).chunk(2)),
    "sizes": lambda m, x: both(m, torch.cat([x, x[:1]])).split([x.shape[0], 1])[0],
    "ghost": lambda m, x: torch.cat(list(map(m.bn, m.conv(x).chunk(math.ceil(x.shape[0] / 16))))),
}


@pytest.mark.parametrize("forward", PIECES.values(), ids=PIECES)
@needs_newer_torch
def test_pieces_of_a_run_time_size(path, forward):
    report = bnfold.export(model := trained(of(forward)), image(4), path)
    assert (report.exporter, report.layers[0].status) == ("torch.export", "folded")
    assert "SplitToSequence" not in ops(onnx.load(path))
    assert_right(path, model, image(7))


def test_two_images_that_share_an_encoder_may_come_one_by_one(path):
    model = Two(lambda m, x, y: (torch.sub(*m.conv(torch.cat([x, y])).chunk(2))).abs(), conv=conv())
    bnfold.export(model, (image(), -image()), path)
    assert_right(path, model, image(1), -image(1))


@pytest.mark.parametrize("include_self", [False, True])
@needs_newer_torch
def test_a_mean_over_groups(path, include_self):
    def forward(m, x, y):
        index = y[:, None].expand_as(x)
        return x[:3].scatter_reduce(0, index, x, "mean", include_self=include_self)

    bnfold.export(model := Two(forward), (torch.randn(8, 4), torch.arange(8) // 4), path)
    assert_right(path, model, torch.randn(5, 4), torch.tensor([2, 0, 2, 2, 0]))


WRITTEN_WRONGLY = {
    "divisor": lambda m, x: F.avg_pool2d(x, (3, 2), divisor_override=1),
    "divisor, rounded up": lambda m, x: F.avg_pool2d(x, 3, (2, 3), 1, True, divisor_override=5),
    "divisor in 3D": lambda m, x: F.avg_pool3d(x[:, None], 2, divisor_override=3),
    "one size for a pooling": lambda m, x: F.max_pool2d(x, [3], [2], [1]) + F.avg_pool2d(x, [2]),
    "one size for a Conv": lambda m, x: F.conv2d(x, m.other.weight, None, [2], [1], [1]),
    "mean of all": lambda m, x: x.mean(dim=None, keepdim=True),
}


@pytest.mark.parametrize("last", WRITTEN_WRONGLY.values(), ids=WRITTEN_WRONGLY)
def test_forms_that_torch_writes_wrongly_are_right_without_the_check(path, last):
    model = trained(of(lambda m, x: last(m, both(m, x))))
    assert bnfold.export(model, image(), path, verify=False).exporter == "torch.export"
    assert_right(path, model, image(3))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU()], ids=["plain", "traced twice"])
@pytest.mark.parametrize("pool", [nn.Identity(), nn.AdaptiveAvgPool2d(1)], ids=["map", "pooled"])
def test_channels_last_adds_no_node(path, activation, pool):
    model = trained(nn.Sequential(conv(), bn(), activation, pool, nn.Flatten()))
    usual = bnfold.export(model, image(), path)
    report = bnfold.export(model.to(memory_format=torch.channels_last), image(), path)
    assert (report.exporter, report.after.nodes) == ("torch.export", usual.after.nodes)


def test_indices_of_32_bits(path):
    model = Two(lambda m, x, y: x.index_put((y,), x[y] + 1))
    bnfold.export(model, (torch.randn(4, 3), torch.tensor([2, 0], dtype=torch.int32)), path)
    assert_right(path, model, torch.randn(5, 3), torch.tensor([4], dtype=torch.int32))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"length": 250, "normalized": True},
        {"win_length": 21},
        pytest.param({"length": 300}, marks=needs_newer_torch),
        {"center": False},
        {"onesided": False},
    ],
)
def test_an_inverse_stft(path, settings):
    window = torch.hamming_window(settings.get("win_length", 32))
    model = Custom(lambda m, x: torch.istft(x, 32, 8, window=window, **settings))
    signals = torch.randn(2, 256), torch.randn(3, 256)
    forwards = {key: value for key, value in settings.items() if key != "length"}
    x, other = (
        torch.stft(s, 32, 8, window=window, return_complex=True, **forwards) for s in signals
    )
    bnfold.export(model, x, path, inputs=x)
    assert_right(path, model, other)
    assert bnfold.verify(model, path, other)


@needs_newer_torch
def test_a_length_that_is_read_as_a_number_stays_free(path):
    def forward(m, x, y):
        mask = torch.arange(int(y.max().item())) >= y[:, None]
        return m.attention(x, x, x, key_padding_mask=mask, need_weights=False)[0]

    model = Two(forward, attention=nn.MultiheadAttention(8, 2, batch_first=True)).eval()
    example = torch.randn(2, 20, 8), torch.tensor([20, 11])
    report = bnfold.export(model, example, path, dynamic={"x": [0, 1], "y": [0]})
    assert any("x52x8" in label for label in report.check.inputs)
    assert_right(path, model, torch.randn(3, 9, 8), torch.tensor([4, 9, 2]))


def test_attention_is_traced_without_its_fast_path(path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Custom(with_assert(lambda m, x: m.layer(x)), layer=layer).eval()
    assert bnfold.export(model, torch.randn(2, 5, 8), path).exporter == "TorchScript"
    assert_right(path, model, torch.randn(3, 5, 8))


def test_a_failure_of_the_optimizer_moves_on(path, monkeypatch):
    def fail(model):
        raise RuntimeError("no")

    monkeypatch.setattr(onnxscript.optimizer, "optimize_ir", fail)
    assert bnfold.export(trained(of(both)), image(), path).exporter == "TorchScript"
    # TorchScript has no complex numbers.
    model = trained(of(lambda m, x: torch.fft.rfft(both(m, x)).abs()))
    report = bnfold.export(model, image(), path)
    assert (report.exporter, report.layers[0].reason) == ("torch.export", None)
    assert_right(path, model, image(3))


def test_a_graph_that_the_fold_cannot_read_moves_on(path, monkeypatch):
    monkeypatch.setattr(dynamo, "PROGRAM_PASSES", ())
    model = trained(of(lambda m, x: both(m, x) - x.mean(dim=None)))
    assert bnfold.export(model, image(), path).exporter == "TorchScript"
    assert_right(path, model, image(3))


def test_what_one_exporter_writes_wrongly_the_other_may_not(path):
    model = trained(of(lambda m, x: both(m, x) + float(isinstance(x.shape[0], torch.SymInt))))
    assert bnfold.export(model, image(), path).exporter == "TorchScript"
    assert_right(path, model, image(3))


@either_exporter
def test_the_last_error_is_short_and_has_the_users_line(path, way, capfd):
    model = Custom(way(lambda m, x: torch.special.zeta(x, 2)))
    with pytest.raises(bnfold.BnfoldError, match=r"zeta.*\n.*torch.special.zeta") as error:
        bnfold.export(model, image(), path)
    assert len(str(error.value)) < 900
    assert capfd.readouterr() == ("", "")


@pytest.fixture
def unmended(monkeypatch):
    """torch then writes a pooling without its divisor."""
    monkeypatch.setattr(decompositions, "_MENDS", {})


@pytest.mark.usefixtures("unmended")
def test_the_first_module_that_differs_is_named_with_its_operator(path):
    pool = nn.AvgPool2d(2, divisor_override=3)
    model = trained(nn.Sequential(conv(), bn(), nn.Sequential(nn.ReLU(), pool), conv(), bn()))
    with pytest.raises(bnfold.NotEquivalentError, match=r"that of avg_pool2d in 2\.1$"):
        bnfold.export(model, image(), path)


@pytest.mark.usefixtures("unmended")
def test_an_operator_in_the_users_own_code_is_named_with_its_line(path):
    def forward(m, x):
        y = F.pad(both(m, x), [1] * 4) + torch.zeros_like(x).mean()
        return m.other(F.avg_pool2d(y, 2, divisor_override=3))

    with pytest.raises(bnfold.NotEquivalentError, match=r"avg_pool2d in forward\n.*divisor_over"):
        bnfold.export(trained(of(forward)), image(), path)


NOISES = {
    "normal": torch.randn_like,
    "uniform": lambda y: 2 * torch.rand(y.shape),
    "sampled": lambda y: torch.distributions.Normal(y, 0.5, validate_args=False).rsample(),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_a_model_that_draws_noise_is_checked_with_a_pattern_in_its_place(path, noise):
    model = trained(of(lambda m, x: m.other((y := both(m, x)) + noise(y))))
    assert "one fixed pattern" in bnfold.export(model, image(), path).check.notes[-1]
    assert any(op.startswith("Random") for op in ops(onnx.load(path)))


def test_a_model_with_other_randomness_is_told_so(path):
    model = trained(of(lambda m, x: F.dropout(both(m, x), training=True)))
    with pytest.raises(bnfold.UndecidedError, match="draws random numbers"):
        bnfold.export(model, image(), path)


def test_a_fake_quantizer_leaves_the_batch_free(path):
    model = trained(of(lambda m, x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127)))
    assert bnfold.export(model, image(), path).exporter == "torch.export"
    assert len(run(path, {"x": np.zeros((5, 4, 8, 8), np.float32)})[0]) == 5


def test_the_size_before_is_that_of_the_file_without_the_fold(path):
    bnfold.export(model := trained(of(both)), image(), path, fold=False)
    size = path.stat().st_size
    assert bnfold.export(model, image(), path).before.bytes == pytest.approx(size, rel=0.05)


def test_a_norm_under_autocast_is_listed_once(path):
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            return both(m, x)

    layers = bnfold.export(trained(of(forward)), image(), path).layers
    assert [(layer.name, layer.status) for layer in layers] == [("bn", "folded")]


def test_a_distribution_that_validates_its_arguments(path):
    model = Two(lambda m, x, a: torch.distributions.Normal(x, x.sigmoid() + 1).log_prob(a))
    bnfold.export(model, tuple(torch.randn(2, 2, 3)), path)
    assert_right(path, model, *torch.randn(2, 5, 3))


def branching(m, x):
    return x if x.max() < 1e6 else -x


@pytest.mark.parametrize("first", [lambda m, x: x, branching], ids=["dynamo", "TorchScript"])
def test_angles_on_the_axes_and_the_tail_of_log_sigmoid(path, first):
    model = Two(lambda m, x, y: (torch.atan2(y, first(m, x)), F.logsigmoid(40 * x)))
    bnfold.export(model, tuple(torch.randn(2, 4, 8)), path)
    values = torch.tensor([-2.0, -0.0, 0.0, 1.0])
    x, y = torch.cartesian_prod(values, values).T.reshape(2, 2, 8)
    assert_right(path, model, x.contiguous(), y.contiguous())


@either_exporter
def test_all_and_any_take_every_number_but_zero_for_true(path, way):
    model = Custom(way(lambda m, x: (x + 1, x.all(1), x.any(dim=1), torch.any(x))))
    bnfold.export(model, torch.randn(2, 2), path)
    assert_right(path, model, torch.tensor([[0.5, 0.25], [-1.0, 1.0], [0.0, -3.0], [0.0, 0.0]]))


@either_exporter
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32])
def test_positions_that_are_counted_along_a_mask(path, way, dtype):
    model = Custom(way(lambda m, x: (x + 1, (x > 0).to(dtype).cumsum(1))))
    bnfold.export(model, torch.randn(2, 300), path)
    assert_right(path, model, torch.ones(3, 300))
