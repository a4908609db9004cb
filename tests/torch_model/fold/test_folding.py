"""What folds in a PyTorch module, and what stays."""

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import bnfold
from tests.modules import Custom, bn, conv, fold, image, kept, trained
from tests.torch_model.examples import NORMS, both_modes, of


@both_modes
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_every_kind_of_norm_folds(norm, keep_class):
    result = fold(trained(nn.Sequential(conv(), norm())), keep_class=keep_class)
    assert [(layer.name, layer.status) for layer in result.report.layers] == [("1", "folded")]
    assert not [key for key in result.model.state_dict() if "var" in key]


@both_modes
@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Linear(3, 4), nn.BatchNorm1d(4), (2, 3)),
        (nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), (2, 3, 7)),
        (nn.Conv3d(3, 4, 2), nn.BatchNorm3d(4), (2, 3, 4, 4, 4)),
        (nn.ConvTranspose2d(4, 4, 3, 2, groups=2), bn(), (2, 4, 5, 5)),
        (nn.Conv2d(4, 4, 2, padding="same", bias=False), bn(), (2, 4, 5, 5)),
        (conv(padding_mode="circular"), bn(), (2, 4, 5, 5)),
        (timm.layers.Conv2dSame(4, 4, 3, 2, bias=False), bn(), (2, 4, 6, 6)),
    ],
)
def test_every_kind_of_layer_absorbs(layer, norm, shape, keep_class):
    assert not kept(
        fold(trained(nn.Sequential(layer, norm)), torch.randn(shape), keep_class=keep_class)
    )


def hooked(layer):
    layer.register_forward_hook(lambda module, args, output: output.sin())
    return layer


def tied():
    first, second = conv(), conv()
    second.weight = first.weight
    return Custom(lambda m, x: m.bn(m.a(x)).tanh() + m.b(x), a=first, b=second, bn=bn())


def write_through_view(m, x):
    y = m.conv(x)
    view = y[:, :2]
    z = m.bn(y)
    view.mul_(3)
    return z.tanh() + y


def in_place_after_shared_input(m, x):
    y = m.conv(x)
    return m.bn(y).relu_() + m.other(y)


def residual(m, x):
    y = m.bn(m.conv(x))
    y += x
    return y.relu_()


def changes_its_input(m, x):
    return m.bn(m.conv(x.sub_(0.5))).tanh() + x


def under_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return m.bn(m.conv(x))


# For each: what the reason says in a graph and with keep_class, or None if it folds.
AWKWARD = {
    "conv called twice": (
        lambda: of(lambda m, x: m.bn(m.conv(m.conv(x).tanh()))),
        None,
        "more than once",
    ),
    "bn called twice": (
        lambda: of(lambda m, x: m.bn(m.other(m.bn(m.conv(x)).tanh()))),
        None,
        "more than once",
    ),
    "tied weights": (tied, None, "shared or computed"),
    "functional relu between": (
        lambda: of(lambda m, x: m.bn(F.relu(m.conv(x)))),
        "not linear",
        "not linear",
    ),
    "hook on conv": (lambda: nn.Sequential(hooked(conv()), bn()), "sin", "sin"),
    "hook on bn": (lambda: nn.Sequential(conv(), hooked(bn())), "hooks", "hooks"),
    "weight norm": (
        lambda: nn.Sequential(parametrizations.weight_norm(conv()), bn()),
        None,
        "computed",
    ),
    "old weight norm": (lambda: nn.Sequential(nn.utils.weight_norm(conv()), bn()), None, "hooks"),
    "standardized conv": (
        lambda: nn.Sequential(timm.layers.StdConv2d(4, 4, 3), bn()),
        None,
        "computed",
    ),
    "write through view": (lambda: of(write_through_view), "in place", "in place"),
    "in place, shared input": (lambda: of(in_place_after_shared_input), None, None),
    "residual in place": (lambda: of(residual), None, None),
    "changes its input": (lambda: of(changes_its_input), None, None),
    "batch statistics": (
        lambda: nn.Sequential(conv(), bn(track_running_stats=False)),
        "run time",
        "run time",
    ),
    "same padding ahead": (lambda: nn.Sequential(bn(), conv(padding="same")), "zeros", "zeros"),
    "reflection ahead": (lambda: nn.Sequential(bn(), conv(padding_mode="reflect")), None, None),
    "two in a row": (lambda: nn.Sequential(conv(), bn(), bn()), None, None),
    "group norm": (lambda: nn.Sequential(conv(), nn.GroupNorm(2, 4)), "run time", "run time"),
    "autocast off": (lambda: of(under_autocast), None, None),
}


@both_modes
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("make", "in_graph", "in_class"), AWKWARD.values(), ids=AWKWARD)
def test_awkward_code_is_right_or_kept_with_a_reason(make, in_graph, in_class, keep_class):
    reasons = list(kept(fold(trained(make()), keep_class=keep_class, fold_all=True)).values())
    expected = in_class if keep_class else in_graph
    assert [expected in reason for reason in reasons] == [True] if expected else not reasons


@both_modes
def test_linear_then_batch_norm_on_another_axis_is_kept(keep_class):
    model = trained(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    assert "another axis" in kept(fold(model, torch.randn(2, 4, 4), keep_class=keep_class))["1"]


@both_modes
def test_a_second_norm_on_the_tensor_makes_up_for_the_fold(keep_class):
    model = Custom(
        lambda m, x: m.a(y := m.conv(x)).relu() * m.b(y).relu(), conv=conv(), a=bn(), b=bn()
    )
    assert list(kept(fold(trained(model), keep_class=keep_class, fold_all=True))) == ["b"]


def test_pass_through_ops_of_every_kind():
    def forward(m, x):
        y = F.interpolate(F.avg_pool2d(torch.cat([m.a(x), m.b(x)], 1), 2), scale_factor=2.0)
        y = y.view(y.shape[0], 2, 4, 8, 8).transpose(1, 2).reshape(-1, 8, 8, 8)
        left, right = F.dropout(y, 0.5, m.training).chunk(2, 1)
        return m.left(left).sin(), m.right(right[:, 1:].mean((2, 3))).sin()

    model = Custom(forward, a=conv(), b=conv(), left=bn(), right=nn.BatchNorm1d(3))
    assert not kept(fold(trained(model)))


MOVES = {
    "shuffle": (lambda y: F.pixel_shuffle(-y, 2), 2),
    "unshuffle": (lambda y: F.pixel_shuffle(F.pixel_unshuffle(y, 2), 2), 8),
    "movedim": (lambda y: y.movedim(1, -1).moveaxis((3, 1), (1, 2)), 8),
    "swaps": (lambda y: y.swapaxes(1, 3).mT.swapdims(1, 2), 8),
    "matrix": (lambda y: y.mean((2, 3)).T.t()[:, :, None, None], 8),
}


@both_modes
@pytest.mark.parametrize(("move", "channels"), MOVES.values(), ids=MOVES)
def test_channels_are_followed_wherever_they_move(move, channels, keep_class):
    model = Custom(lambda m, x: m.bn(move(m.conv(x))), conv=conv(4, 8), bn=bn(channels))
    assert not kept(fold(trained(model), keep_class=keep_class, fold_all=keep_class))


def test_a_sum_carries_a_scale_and_no_shift():
    model = Custom(lambda m, x: m.bn(m.conv(x).sum((2, 3))), conv=conv(), bn=nn.BatchNorm1d(4))
    assert "add up a shift" in kept(fold(trained(model)))["bn"]
    scaled = Custom(lambda m, x: m.conv(x).sum((2, 3)) * torch.arange(-1.5, 2), conv=conv())
    assert [layer.status for layer in fold(scaled).report.arithmetic] == ["folded"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.bn(x @ m.weight),
        lambda m, x: torch.mm(m.bn(x), m.weight.T) + m.weight[0],
        lambda m, x: (m.bn(x)[:, None] @ m.weight).sin() @ m.weight,
    ],
    ids=["behind", "ahead", "shared"],
)
def test_a_plain_product_absorbs(forward):
    model = trained(Custom(forward, weight=nn.Parameter(torch.randn(4, 4)), bn=nn.BatchNorm1d(4)))
    assert not kept(fold(model, torch.randn(2, 4)))
    assert "written out" in kept(fold(model, torch.randn(2, 4), keep_class=True))["bn"]


@pytest.mark.parametrize("kernel", [3, 2])
def test_branches_merge(kernel):
    model = Custom(
        lambda m, x: (m.wide(x) + m.narrow(x) - m.skip(x) + x.sin()).relu(),
        wide=nn.Sequential(conv(kernel=kernel, padding="same"), bn()),
        narrow=nn.Sequential(conv(kernel=1), bn()),
        skip=bn(),
    )
    result = fold(trained(model))
    assert (result.report.after.convolutions, kept(result)) == (1, {})


def test_untrained_statistics_are_warned_of():
    (warning,) = bnfold.fold(nn.Sequential(conv(), bn()), image()).report.warnings
    assert "statistics of 1 were never trained" in warning


@both_modes
def test_keep_takes_module_paths(keep_class):
    model = trained(nn.Sequential(nn.Sequential(conv(), bn()), nn.Tanh(), conv(), bn()))
    assert kept(fold(model, keep="0", keep_class=keep_class)) == {"0.1": "keep= names it"}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_absorbs_at_its_input(kind):
    rnn = kind(4, 3, num_layers=2, bidirectional=True, batch_first=True)
    model = Custom(lambda m, x: m.rnn(m.bn(x).transpose(1, 2))[0], rnn=rnn, bn=nn.BatchNorm1d(4))
    x = torch.randn(2, 4, 5)
    assert not kept(fold(trained(model), x))
    assert "recurrent" in kept(fold(model, x, keep_class=True))["bn"]


@pytest.mark.parametrize(
    "pick",
    [lambda y: y[:, :, 0, 1], lambda y: y.max(2)[0], lambda y: F.adaptive_max_pool2d(y, 1)[..., 0]],
)
def test_picking_values_carries_a_positive_scale(pick):
    model = trained(Custom(lambda m, x: m.bn(pick(m.conv(x))), conv=conv(), bn=nn.BatchNorm1d(4)))
    model.bn.weight.data.abs_()
    assert not kept(fold(model))
