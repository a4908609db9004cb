"""A frozen model has the gradients of the plain one in eval mode."""

import copy
import io

import pytest
import timm.layers
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import bnfold
from bnfold.nn import BatchNorm2d, freeze, unfreeze
from tests.modules import Custom, bn, conv, image, kept, trained
from tests.torch_model.examples import WithTanh, both_modes, of


def network():
    torch.manual_seed(0)
    return trained(nn.Sequential(conv(), bn(), nn.ReLU(), conv(bias=True), bn(), conv()))


def fused(model):
    return [path for path, module in model.named_modules() if "forward" in vars(module)]


def assert_same_step(plain, frozen, x, run=lambda model, x: model(x), tolerance=1e-4):
    results = []
    for model in plain, frozen:
        model.zero_grad()
        (y := run(model, x)).square().mean().backward()
        results.append([y, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(*(list(m.buffers()) for m in (plain, frozen)), rtol=0, atol=0)


PAIRS = {
    "grouped": (lambda: [conv(groups=2, bias=True, padding_mode="reflect"), bn()], image()),
    "transposed": (lambda: [nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), bn(6)], image()),
    "1d": (lambda: [nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)], image()[..., 0]),
    "dense": (lambda: [nn.Linear(4, 3), nn.BatchNorm1d(3, affine=False)], image()[..., 0, 0]),
    "ours": (lambda: [conv(), BatchNorm2d(4)], image()),
    "sync": (lambda: [conv(), nn.SyncBatchNorm(4)], image()),
    "timm": (lambda: [conv(), timm.layers.BatchNormAct2d(4)], image()),
    "subclass": (lambda: [conv(), WithTanh(4)], image()),
}


@pytest.mark.parametrize(("layers", "x"), PAIRS.values(), ids=PAIRS)
def test_a_pair_is_one_layer_with_the_same_gradients(layers, x):
    plain = trained(nn.Sequential(*layers())).double()
    frozen = freeze(copy.deepcopy(plain), x.double()).train()
    assert fused(frozen) == ["0"]
    assert_same_step(plain, frozen, x.double(), tolerance=1e-10)


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(2 * x)


APART = {
    "another reader": lambda: of(lambda m, x: m.bn(y := m.conv(x)) * y),
    "a second call": lambda: of(lambda m, x: m.bn(m.conv(x)) + m.conv(-x)),
    "two norms": lambda: Custom(
        lambda m, x: m.a(m.conv(x)) + m.b(m.conv(-x)), conv=conv(), a=bn(), b=bn()
    ),
    "a norm that does more": lambda: nn.Sequential(conv(), Doubling(4)),
}


@pytest.mark.parametrize("build", APART.values(), ids=APART)
def test_what_is_no_safe_pair_is_only_frozen(build):
    frozen = freeze(copy.deepcopy(plain := trained(build())), image()).train()
    assert fused(frozen) == []
    assert_same_step(plain, frozen, image())


def test_a_dense_layer_over_the_last_axis_is_not_fused_with_a_norm_over_the_second():
    plain, x = trained(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.randn(2, 4, 4)
    assert_same_step(plain, freeze(copy.deepcopy(plain), x), x)


def test_a_model_that_branches_is_right_or_loud():
    def forward(m, x):
        if x.max() > 100:
            return m.conv(x)
        return m.bn(m.other(x) if x.max() > 10 else m.conv(x))

    frozen = freeze(copy.deepcopy(plain := trained(of(forward))), image())
    assert fused(frozen) == ["conv"]
    assert_same_step(plain, frozen, 10 * image())
    with pytest.raises(bnfold.BnfoldError, match="conv and bn are computed as one"):
        frozen(1000 * image())


def test_it_saves_the_layers_result():
    def saved(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            model(image(8, 32))
        return sum(sizes) // image(8, 32).numel()

    assert (saved(network()), saved(freeze(network(), image()))) == (6, 4)


def test_a_hook_that_comes_later_sees_the_layers_own_result():
    plain, frozen, seen = network(), freeze(network(), image()), []
    frozen.load_state_dict(plain.state_dict())
    frozen[0].register_forward_hook(lambda module, args, y: seen.append(y))
    assert_same_step(plain, frozen, image())
    torch.testing.assert_close(seen[0], plain[0](image()))


def pickled(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float()


@pytest.mark.parametrize(
    ("change", "run", "tolerance"),
    [
        (copy.deepcopy, None, 1e-4),
        (pickled, None, 1e-4),
        (lambda m: m.to(memory_format=torch.channels_last), None, 1e-4),
        (lambda m: torch.compile(m, backend="aot_eager", fullgraph=True), None, 1e-4),
        (None, under_autocast, 5e-2),
        (None, lambda m, x: checkpoint_sequential(m, 6, x, use_reentrant=False), 1e-4),
        (None, lambda m, x: checkpoint_sequential(m, 6, x, use_reentrant=True), 1e-4),
    ],
    ids=["copy", "pickle", "channels last", "compile", "autocast", "checkpoint", "reentrant"],
)
def test_it_works_with(change, run, tolerance):
    frozen = freeze(copy.deepcopy(plain := network()), image())
    frozen = change(frozen) if change else frozen
    options = {"run": run} if run else {}
    assert_same_step(
        plain, frozen.train(), image().requires_grad_(), tolerance=tolerance, **options
    )


def test_it_works_inside_distributed_data_parallel(request):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(plain := network()))
    assert fused(freeze(wrapped, image())) == ["module.0", "module.3"]
    for _ in range(2):
        assert_same_step(plain, wrapped.train(), image())


@both_modes
def test_fold_and_export_take_it(keep_class, tmp_path):
    frozen = freeze(network(), image()).train()
    result = bnfold.fold(frozen, image(), keep_class=keep_class)
    assert (kept(result), result.report.warnings) == ({}, ())
    torch.testing.assert_close(result.model(image()), frozen(image()), rtol=1e-4, atol=1e-4)
    assert bnfold.export(frozen, image(), tmp_path / "m.onnx").after.nodes < 5


def test_unfreeze_puts_all_back():
    model = network().train()
    before, parameters = (
        {path: set(vars(m)) for path, m in model.named_modules()},
        [*model.parameters()],
    )
    assert freeze(freeze(model, image()), image()) is model
    assert [m.training for m in model.train()] == [True, False, True, True, False, True]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert all(m.training for m in unfreeze(model))
    assert {path: set(vars(m)) for path, m in model.named_modules()} == before
    assert not model._forward_hooks


def test_a_spectral_norm_takes_one_step_in_each_of_ours():
    layer = nn.utils.parametrizations.spectral_norm(conv(bias=True))
    layer.parametrizations.weight.original.data += 0.05 * torch.randn(4, 4, 3, 3)
    plain = trained(nn.Sequential(layer, bn()))
    frozen = freeze(copy.deepcopy(plain), image()).train()
    plain.train()[1].eval()
    assert fused(frozen) == ["0"]
    assert_same_step(plain, frozen, image())


def through_sync_batch_norm(model):
    return nn.SyncBatchNorm.convert_sync_batchnorm(model).double().train().float()


def through_update_bn(model):
    torch.optim.swa_utils.update_bn([3 + image()], model)
    return model


@pytest.mark.parametrize("example", [None, image()])
@pytest.mark.parametrize(
    "tool",
    [
        through_sync_batch_norm,
        through_update_bn,
        lambda m: through_update_bn(through_sync_batch_norm(m)),
    ],
)
def test_torchs_tools_leave_the_statistics_frozen(tool, example):
    frozen = tool(copy.deepcopy(freeze(network(), example))).train()
    assert_same_step(network(), frozen, image())
    assert unfreeze(frozen)[1].training
    assert not any({"train", "reset_running_stats"} & vars(m).keys() for m in frozen.modules())


def test_scripting_is_refused_until_it_is_unfrozen():
    with pytest.raises(bnfold.BnfoldError, match="unfreeze"):
        torch.jit.script(model := freeze(network()))
    torch.testing.assert_close(torch.jit.script(unfreeze(model))(image()), network()(image()))
