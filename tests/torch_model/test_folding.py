import copy
import dataclasses
import io

import pytest
import timm.layers
import torch
import torch.nn.functional as F
import torchvision.ops
from torch import nn
from torch.nn.utils import parametrizations

import bnfold
from tests.modules import Custom, bn, conv, fold, image, kept, trained

both_modes = pytest.mark.parametrize("keep_class", [False, True], ids=["graph", "class"])


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.ones(1, 4, 1, 1)) for _ in range(2))
        self.register_buffer("moving_mean", torch.zeros(1, 4, 1, 1))
        self.register_buffer("moving_var", torch.ones(1, 4, 1, 1))

    def forward(self, x):
        mean, var = self.moving_mean.to(x.device), self.moving_var
        y = self.gamma * ((x - mean) / torch.sqrt(var + 1e-5)) + self.beta
        self.moving_mean, self.moving_var = mean.data, var.data
        return y


class Functional(HandWritten):
    def forward(self, x):
        tensors = self.moving_mean, self.moving_var, self.gamma, self.beta
        return F.batch_norm(x, *(tensor.flatten() for tensor in tensors))


class WithTanh(nn.BatchNorm2d):
    def forward(self, x):
        return torch.tanh(super().forward(x))


NORMS = {
    "plain": bn,
    "sync": lambda: nn.SyncBatchNorm(4),
    "no affine": lambda: bn(affine=False),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "frozen": lambda: torchvision.ops.FrozenBatchNorm2d(4),
    "timm": lambda: timm.layers.BatchNormAct2d(4, act_layer=nn.SiLU),
    "ours": lambda: bnfold.nn.BatchNorm2d(4),
    "hand-written": HandWritten,
    "functional": Functional,
    "subclass": lambda: WithTanh(4),
}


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


def of(function):
    return Custom(function, conv=conv(), other=conv(kernel=1), bn=bn())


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
    "hook on bn": (lambda: nn.Sequential(conv(), hooked(bn())), None, "hooks"),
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
    "autocast": (lambda: of(under_autocast), "autocast", "autocast"),
}


@both_modes
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("make", "in_graph", "in_class"), AWKWARD.values(), ids=AWKWARD)
def test_awkward_code_is_right_or_kept_with_a_reason(make, in_graph, in_class, keep_class):
    reasons = list(kept(fold(trained(make()), keep_class=keep_class)).values())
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
    assert list(kept(fold(trained(model), keep_class=keep_class))) == ["b"]


def test_carriers_of_every_kind():
    def forward(m, x):
        y = F.interpolate(F.avg_pool2d(torch.cat([m.a(x), m.b(x)], 1), 2), scale_factor=2.0)
        y = y.view(y.shape[0], 2, 4, 8, 8).transpose(1, 2).reshape(-1, 8, 8, 8)
        left, right = F.dropout(y, 0.5, m.training).chunk(2, 1)
        return m.left(left).sin(), m.right(right[:, 1:].mean((2, 3))).sin()

    model = Custom(forward, a=conv(), b=conv(), left=bn(), right=nn.BatchNorm1d(3))
    assert not kept(fold(trained(model)))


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


@both_modes
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_dtype_and_memory_format_are_the_originals(dtype, keep_class):
    model = trained(nn.Sequential(conv(), bn())).to(dtype, memory_format=torch.channels_last)
    result = fold(model, image().to(dtype), tolerance=0.1, keep_class=keep_class)
    weight, bias = sorted(result.model.parameters(), key=torch.numel, reverse=True)
    assert (weight.dtype, bias.dtype) == (dtype, dtype)
    assert weight.is_contiguous(memory_format=torch.channels_last)


@both_modes
@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, torch.compile, lambda m: nn.Sequential(torch.compile(m))]
)
def test_wrappers_are_removed(wrap, keep_class):
    model = trained(nn.Sequential(conv(), bn()))
    result = bnfold.fold(wrap(model), image(), keep_class=keep_class)
    assert [(x.name.removeprefix("0."), x.status) for x in result.report.layers] == [
        ("1", "folded")
    ]
    torch.testing.assert_close(result.model(image()), model(image()))


def test_distributed_data_parallel_is_removed(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(trained(nn.Sequential(conv(), bn())))
        assert type(bnfold.fold(wrapped, image(), keep_class=True).model) is nn.Sequential
    finally:
        torch.distributed.destroy_process_group()


def test_keep_class_gives_the_users_class_which_pickles():
    model = trained(
        nn.Sequential(conv(), bn(), conv(), timm.layers.BatchNormAct2d(4), conv(), WithTanh(4))
    )
    folded = fold(model, keep_class=True).model
    assert (type(folded), type(folded[1]), type(folded[3].act)) == (
        nn.Sequential,
        nn.Identity,
        nn.ReLU,
    )
    torch.save(folded, stream := io.BytesIO())
    reloaded = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    torch.testing.assert_close(reloaded(image()), model(image()))


def test_a_model_in_train_mode_is_folded_as_in_eval_mode_and_left_alone():
    model = trained(nn.Sequential(conv(), bn(), nn.Dropout())).train()
    folded = bnfold.fold(model, image()).model
    assert all(layer.training for layer in model.modules())
    torch.testing.assert_close(folded(image()), model.eval()(image()))


@pytest.fixture(scope="module")
def pair():
    def forward(m, x):
        return m.bn(m.conv(x.to(m.bn.weight.dtype))) + torch.ones(
            x.shape[-1], dtype=x.dtype, device=x.device
        )

    model = trained(of(forward))
    return model, bnfold.fold(model, image(batch=1))


def test_batch_and_size_are_dynamic_from_a_batch_of_one(pair):
    model, result = pair
    for x in image(1), image(3, 11):
        torch.testing.assert_close(result.model(x), model(x))
    torch.testing.assert_close(result.model(x=image()), model(image()))


def test_the_result_behaves_like_a_module(pair):
    model, result = pair
    outer = copy.deepcopy(nn.Sequential(result.model)).train().eval().to(torch.double)
    outer.load_state_dict(outer.state_dict())
    torch.testing.assert_close(
        outer(image().double()), model(image()).double(), rtol=1e-4, atol=1e-4
    )
    assert outer.to("meta")(image().double().to("meta")).is_meta
    compiled = torch.compile(nn.Sequential(result.model), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(image()), model(image()))
    assert bnfold.fold(result.model, image()).report.layers == ()


def test_the_result_saves_as_pt2_and_as_onnx(pair, tmp_path):
    model, result = pair
    result.save(tmp_path / "m.pt2")
    loaded = torch.export.load(tmp_path / "m.pt2").module()
    for x in image(1), image(3, 11):
        torch.testing.assert_close(loaded(x), model(x))
    result.save(tmp_path / "m.onnx")
    assert bnfold.verify(model, tmp_path / "m.onnx")


def test_a_shape_that_was_not_captured_raises():
    model = trained(of(lambda m, x: m.bn(m.conv(x)) * (2 if x.shape[-1] % 2 else 3)))
    folded = fold(model).model
    for x in image(size=9), image()[0]:
        with pytest.raises(bnfold.BnfoldError, match="not captured"):
            folded(x)


def test_code_that_treats_a_batch_of_one_differently_is_traced_with_one():
    model = trained(of(lambda m, x: m.bn(m.conv(x)) + (5 if x.shape[0] == 1 else 0)))
    result = bnfold.fold(model, image(1))
    torch.testing.assert_close(result.model(image(1)), model(image(1)))
    assert "batch is fixed at 1" in result.report.warnings[0]


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: dict


class Rich(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.bn = nn.Embedding(3, 4), conv(), bn()

    def forward(self, x, ids, mask=None, scale=1, unused=None):
        y = self.bn(self.conv(x)) + self.embed(ids)[:, :, None, None]
        return Scores(y.masked_fill(mask, 0) * scale, {"best": [y.argmax(1), None], "tag": "a"})


def test_keyword_integer_and_plain_arguments_and_nested_outputs():
    model = trained(Rich())
    example = {"x": image(), "ids": torch.tensor([2, 0]), "mask": image() > 1, "scale": 2}
    folded = bnfold.fold(model, example).model
    got, want = folded(*example.values(), unused=None), model(**example)
    assert (type(got), got.extra["tag"], got.extra["best"][1]) == (Scores, "a", None)
    torch.testing.assert_close(got.logits, want.logits)
    for change in {"scale": 3}, {"unused": image()}:
        with pytest.raises(bnfold.BnfoldError, match="was captured with"):
            folded(**example | change)


def test_untrained_statistics_are_warned_of():
    (warning,) = bnfold.fold(nn.Sequential(conv(), bn()), image()).report.warnings
    assert "statistics of 1 were never trained" in warning


def branches_on_data(m, x):
    return m.conv(x) if x.sum() > 0 else x


def test_a_model_that_cannot_be_captured_points_at_the_users_line(capfd):
    with pytest.raises(
        bnfold.BnfoldError, match=r"(?s)values in a tensor.*test_folding.py:\d+: .*x.sum"
    ) as error:
        bnfold.fold(of(branches_on_data), image())
    assert len(str(error.value).splitlines()) == 2
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (None, "needs an example"),
        (torch.ones(2, 5, 8, 8), "fails on the example"),
        (object(), "is a object"),
    ],
)
def test_a_bad_example_is_named(example, message):
    with pytest.raises(bnfold.BnfoldError, match=message):
        bnfold.fold(nn.Sequential(conv(), bn()), example)


@both_modes
def test_keep_takes_module_paths(keep_class):
    model = trained(nn.Sequential(nn.Sequential(conv(), bn()), nn.Tanh(), conv(), bn()))
    assert kept(fold(model, keep="0", keep_class=keep_class)) == {"0.1": "--keep names it"}


def streaming(m, x):
    y = m.bn(m.conv(x)) + 0.5 * m.state
    m.state.copy_(y)
    return y


@both_modes
def test_state_that_forward_changes_is_handed_on_as_it_was(keep_class):
    model = trained(of(streaming))
    model.register_buffer("state", torch.zeros(2, 4, 8, 8))
    folded = bnfold.fold(model, image(), keep_class=keep_class).model
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(folded(image()), model(image()))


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


def test_keep_class_warns_of_sizes_that_take_another_path():
    model = trained(of(lambda m, x: m.bn(m.conv(x)) if x.shape[-1] < 12 else m.conv(x)))
    assert "such as 2x4x8x12" in bnfold.fold(model, image(), keep_class=True).report.warnings[0]


@pytest.mark.parametrize("blank", [torch.zeros, torch.ones])
def test_a_blank_integer_example_is_enough(blank):
    model = trained(nn.Sequential(nn.Embedding(5, 3), nn.Conv1d(6, 4, 1), nn.BatchNorm1d(4)))
    assert bnfold.fold(model, blank(1, 6, dtype=torch.long)).report.check


def test_a_random_model_keeps_a_dynamic_batch():
    model = trained(of(lambda m, x: m.bn(m.conv(x)) + torch.rand(1)))
    assert not bnfold.fold(model, image(1)).report.warnings


def test_what_cannot_be_folded_or_pickled_says_so(pair):
    for model in nn.LazyConv2d(4, 1), conv(device="meta"):
        with pytest.raises(bnfold.BnfoldError, match="weight has no values"):
            bnfold.fold(model, image())
    with pytest.raises(bnfold.BnfoldError, match=r"model\.pt2"):
        torch.save(pair[1].model, io.BytesIO())
