"""A kept class is right on another branch, flag or size, or raises."""

import copy
import pickle
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import bnfold
from bnfold.torch_model.seals import sealed_pairs
from tests.modules import Custom, bn, conv, fold, image, kept, trained
from tests.torch_model.examples import of

LOUD = 1000 * image()


def is_loud(x):
    return x.abs().max() > 100


def reads_between(m, x):
    y = m.conv(x)
    z = m.bn(y)
    return z + y if is_loud(x) else z


def with_block(forward):
    model = of(forward)
    model.block = nn.Sequential(conv(), bn())
    return trained(model)


APART = {
    "layer alone": lambda m, x: m.conv(x) if is_loud(x) else m.bn(m.conv(x)),
    "norm alone": lambda m, x: m.bn(m.other(x) if is_loud(x) else m.conv(x)),
    "both, and the layer's result": reads_between,
    "a method of the result": lambda m, x: m.conv(x).relu() if is_loud(x) else m.bn(m.conv(x)),
    "into a block": lambda m, x: m.block[0](x) if is_loud(x) else m.block(x),
    "the weight": lambda m, x: F.conv2d(x, m.conv.weight) if is_loud(x) else m.bn(m.conv(x)),
    "the layer's forward": lambda m, x: m.conv.forward(x) if is_loud(x) else m.bn(m.conv(x)),
    "the norm's forward": lambda m, x: m.bn.forward(x) if is_loud(x) else m.bn(m.conv(x)),
}


@pytest.mark.parametrize("forward", APART.values(), ids=APART)
def test_a_pair_that_another_branch_uses_apart_raises(forward, tmp_path):
    result = bnfold.fold(model := with_block(forward), image())
    assert "folded" in [layer.status for layer in result.report.layers]
    result.save(path := tmp_path / "m.safetensors")
    for folded in result.model, copy.deepcopy(result.model), bnfold.load(with_block(forward), path):
        torch.testing.assert_close(folded(image(3)), model(image(3)), rtol=1e-4, atol=1e-4)
        with pytest.raises(bnfold.BnfoldError, match="uses them apart"):
            folded(LOUD)


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = conv(), bn()

    def forward(self, x, raw=False, twice=False):
        y = self.conv(x) if raw else self.bn(self.conv(x))
        return 2 * y if twice else y


@pytest.mark.parametrize("fold_all", [False, True])
def test_another_flag_is_right_or_raises_also_after_pickling(fold_all):
    result = fold(model := trained(Flagged()), keep_class=True, fold_all=fold_all)
    folded = pickle.loads(pickle.dumps(result.model))
    want = model(image(), twice=True)
    torch.testing.assert_close(folded(image(), twice=True), want, rtol=1e-4, atol=1e-4)
    with pytest.raises(bnfold.BnfoldError, match="conv and bn were folded together"):
        folded(image(), raw=True)


def test_a_sealed_class_can_be_traced_compiled_and_saved(tmp_path):
    result = fold(model := trained(Flagged()), keep_class=True)
    result.save(tmp_path / "m.pt2")
    for folded in (
        torch.jit.trace(result.model, image()),
        torch.compile(result.model, backend="eager", fullgraph=True),
        torch.export.load(tmp_path / "m.pt2").module(),
    ):
        torch.testing.assert_close(folded(image()), model(image()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("is_other", "other"),
    [
        (lambda x: x.shape[-1] > 64, image(size=80)),
        (lambda x: x.shape[-1] != 8, image(size=9)),
        (lambda x: x.dtype == torch.uint8, image().byte()),
    ],
)
def test_another_size_or_type_raises(is_other, other):
    model = of(lambda m, x: m.conv(x.float()) if is_other(x) else m.bn(m.conv(x)))
    folded = bnfold.fold(trained(model), image(), keep_class=True).model
    with pytest.raises(bnfold.BnfoldError, match="uses them apart"):
        folded(other)


def test_a_compiled_class_keeps_its_weights_sealed():
    model = of(lambda m, x: F.conv2d(x, m.conv.weight) if len(x) > 9 else m.bn(m.conv(x)))
    compiled = torch.compile(fold(trained(model), keep_class=True).model, backend="eager")
    torch.testing.assert_close(compiled(image()), model(image()), rtol=1e-4, atol=1e-4)
    with pytest.raises(bnfold.BnfoldError, match="uses them apart"):
        compiled(image(10))


RAW = False


class WithClassAttribute(Flagged):
    mode = None

    def forward(self, x):
        return super().forward(x, raw=self.mode == "raw")


def test_a_setting_that_is_changed_later_raises(monkeypatch):
    by_attribute = of(lambda m, x: m.conv(x) if m.raw else m.bn(m.conv(x)))
    by_attribute.raw = False
    by_global = of(lambda m, x: m.conv(x) if RAW else m.bn(m.conv(x)))
    models = by_attribute, WithClassAttribute(), by_global
    folded = [fold(trained(model), keep_class=True).model for model in models]
    folded[0].raw, folded[1].mode = True, "raw"
    monkeypatch.setitem(globals(), "RAW", True)
    for model in folded:
        with pytest.raises(bnfold.BnfoldError, match="uses them apart"):
            model(image())


def test_sealed_weights_show_their_type_to_the_model_and_their_values_to_its_user():
    def forward(m, x):
        weight = m.conv.weight
        x = x.to(weight.device, weight.dtype)
        return m.conv(x) if RAW else m.bn(m.conv(x))

    folded = fold(trained(of(forward)), keep_class=True).model
    assert sealed_pairs(folded) == [("conv", "bn")]
    assert isinstance(folded.conv.weight, nn.Parameter)
    assert folded.double()(image()).dtype == torch.float64


@pytest.mark.parametrize(
    "build", [torchvision.models.resnet18, partial(timm.create_model, "resnet18")]
)
def test_a_library_model_scripts_quantizes_and_pickles_without_bnfold(build):
    model, x = trained(build()), torch.randn(2, 3, 32, 32)
    result = bnfold.fold(model, x, keep_class=True)
    assert not kept(result)
    assert b"bnfold" not in pickle.dumps(result.model)
    torch.testing.assert_close(torch.jit.script(result.model)(x), model(x), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(torch.fx.symbolic_trace(result.model)(x), result.model(x))


class WithMethods(Flagged):
    def forward(self, x):
        return self.bn(self.conv(x))

    def normalized(self, x):
        return F.normalize(self.conv(x))

    def by_weight(self, x):
        return F.conv2d(x, self.conv.weight)

    def by_another_name(net, x):
        return net.conv.forward(x)


class WithEmbed(WithMethods):
    def embed(self, x):
        return self.conv(x)


@pytest.mark.parametrize("method", ["normalized", "by_weight", "by_another_name"])
def test_another_method_raises_and_the_report_names_one(method):
    result = fold(trained(WithMethods()), keep_class=True)
    assert "WithMethods.normalized could use conv apart" in result.report.warnings[0]
    with pytest.raises(bnfold.BnfoldError, match="uses them apart"):
        getattr(result.model, method)(image())


def test_a_function_that_is_named_like_one_of_torchs_methods_may_read_sealed_weights():
    def train(model):
        return model.conv.weight

    assert isinstance(train(fold(trained(WithMethods()), keep_class=True).model), nn.Parameter)


@pytest.mark.parametrize("fold_all", [False, True])
def test_a_norm_stays_if_a_method_returns_its_input(fold_all):
    result = fold(model := trained(WithEmbed()), keep_class=True, fold_all=fold_all)
    assert "WithEmbed.embed, which returns" in kept(result)["bn"]
    torch.testing.assert_close(result.model.embed(image()), model.embed(image()))


class WithListing(Flagged):
    def by_key(self, x):
        return F.conv2d(x, self.state_dict()["conv.weight"])


def test_a_norm_stays_if_a_method_computes_with_the_state_dict():
    result = fold(model := trained(WithListing()), keep_class=True)
    assert "WithListing.by_key, which computes with weights" in kept(result)["bn"]
    torch.testing.assert_close(result.model.by_key(image()), model.by_key(image()))


def test_a_submodules_method_raises_instead_of_returning_a_sealed_result(tmp_path):
    result = fold(trained(nn.Sequential(WithEmbed())), keep_class=True)
    assert not kept(result)
    result.save(path := tmp_path / "m.safetensors")
    for folded in (
        pickle.loads(pickle.dumps(result.model)),
        bnfold.load(nn.Sequential(WithEmbed()), path),
    ):
        with pytest.raises(bnfold.BnfoldError, match="uses them apart"):
            folded[0].embed(image())


def test_a_method_may_pass_a_sealed_result_on_to_forward():
    block = torchvision.models.densenet._DenseBlock(1, 4, 2, 4, 0.0)
    assert "denselayer1.norm2" not in kept(fold(trained(block), keep_class=True))


def test_a_model_may_call_a_shallow_copy_of_a_layer():
    assert not kept(fold(trained(of(lambda m, x: copy.copy(m.other)(m.bn(m.conv(x)))))))


def test_a_layers_own_padding_is_no_border():
    assert not kept(
        fold(trained(nn.Sequential(bn(), conv(padding_mode="reflect"))), keep_class=True)
    )


def test_a_model_without_conditions_is_plain_modules():
    folded = fold(trained(nn.Sequential(conv(), bn(), nn.ReLU())), keep_class=True).model
    assert isinstance(folded[0](image()), torch.Tensor)
    torch.testing.assert_close(torch.jit.script(folded)(image()), folded(image()))


def backbone_and_head():
    backbone = nn.Sequential(conv(), nn.Tanh(), bn())
    return trained(
        Custom(lambda m, x: m.head(m.backbone(x)), backbone=backbone, head=conv(kernel=1))
    )


def test_inner_modules_return_what_they_did_unless_fold_all():
    result = fold(model := backbone_and_head(), keep_class=True)
    torch.testing.assert_close(result.model.backbone(image()), model.backbone(image()))
    assert "fold_all=True folds it" in kept(result)["backbone.2"]
    assert not kept(fold(model, keep_class=True, fold_all=True))


def test_a_norm_goes_into_the_layer_after_it_in_the_same_module():
    assert not kept(fold(trained(nn.Sequential(nn.Tanh(), bn(), conv(kernel=1))), keep_class=True))


def test_a_feature_that_is_stored_stays_as_it_was():
    def forward(m, x):
        m.feature = m.conv(x)
        return m.bn(m.feature)

    folded = fold(model := trained(of(forward)), keep_class=True).model
    torch.testing.assert_close(folded.feature, model.feature)


class Collector:
    def __init__(self):
        self.seen = []

    def collect(self, module, args, result):
        self.seen.append(result)


@pytest.mark.parametrize(
    "hook_of",
    [
        lambda collector: collector.collect,
        lambda collector: partial(Collector.collect, collector),
        lambda collector: lambda *arguments: collector.collect(*arguments),
    ],
)
def test_a_hook_keeps_the_class_and_goes_on_collecting(hook_of):
    model, collector = backbone_and_head(), Collector()
    model.backbone.register_forward_hook(hook_of(collector))
    result = bnfold.fold(model, image())
    assert "hooks of backbone" in result.report.warnings[0]
    assert not collector.seen
    model(image()), result.model(image())
    torch.testing.assert_close(*collector.seen)


def test_hooks_that_collect_into_the_model_stay_with_its_copy():
    inner = nn.Sequential(conv(), bn(), nn.ReLU(), conv())
    inner.feature_info = [{"num_chs": 4, "reduction": 2, "module": "2"}]
    fold(trained(timm.models.FeatureHookNet(inner, out_indices=(0,))))

    model, stored = trained(of(lambda m, x: (m.other(m.bn(m.conv(x))), m.stored.pop()))), []
    model.stored = stored
    model.other.register_forward_pre_hook(lambda module, args: stored.append(args[0]))
    fold(model)
