"""What the source says of a pair: always together, or possibly apart."""

from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models._utils import IntermediateLayerGetter

from bnfold.torch_model.source.pairs import Source
from tests.modules import bn, conv


def tap(block, x):
    return block.conv(x)


def run_each(layers, x):
    return [x := layer(x) for layer in layers]


def in_two_statements(m, x):
    x = m.conv(x)
    x = F.relu(m.bn(x))
    return F.dropout(x.reshape(x.size(0), -1), m.rate, m.training) if m.flag else x


def with_an_optional_norm(m, x):
    x = m.conv(x)
    if m.bn is not None:
        x = m.bn(x)
    return x


def initializes(m):
    for inner in m.modules():
        if isinstance(inner, nn.Conv2d) and inner.bias is not None:
            nn.init.normal_(inner.weight, std=inner.weight.shape[0])
            inner.bias.data.zero_()


def by_names(m, x):
    for name in ("block", "head"):
        x = getattr(m, name)(x)
    return getattr(m, f"layer{m.index}")(x)


def behind_a_flag(m, x):
    x = m.conv(x)
    if m.flag:
        x = m.bn(x)
    return x


def read_again(m, x):
    y = m.conv(x)
    z = m.bn(y)
    return z + y


def by_an_alias(m, x):
    layer = m.conv if m.flag else m.head
    return layer(x).relu()


def stores_the_layer(m):
    m.active = m.conv


def unpacks(m, x):
    for first, _ in m.stages:
        x = first(x)


def taps_each_stage(m, x):
    for _, stage in enumerate(m.stages[:1]):
        x = stage[0](x)


def freezes_and_counts(m, x):
    for name, weight in m.named_parameters():
        weight.requires_grad = name.startswith("head")
    torch.save(m.state_dict(), x)
    return torch.optim.SGD(m.parameters()), sum(p.numel() + p.norm() for p in m.parameters())


def imitates(m, x):
    weight = next(m.parameters())
    state = weight.data.new_zeros(2) + torch.ones_like(weight)
    return x.to(weight.device).type_as(weight) @ state


def convolve(x, weights):
    return F.conv2d(x, weights["conv.weight"])


def collects_a_list(m, x):
    weights = []
    for weight in m.conv.parameters():
        weights.append(weight.detach())
    return F.conv2d(x, weights[0])


def collects_a_dict(m, x):
    weights = {}
    for name, weight in m.named_parameters():
        weights[name] = weight.detach()
    return torch.tensordot(x, weights["conv.weight"])


PLAIN, INDEXED = ("conv", "bn"), ("stages.0.0", "stages.0.1")
TOGETHER = {
    "nested": lambda m, x: m.bn(m.conv(x.to(m.conv.weight.dtype))) * m.conv.out_channels,
    "two statements": in_two_statements,
    "optional norm": with_an_optional_norm,
    "initialization": initializes,
    "other names": by_names,
    "whole stages": lambda m, x: [checkpoint(stage, x) for _, stage in enumerate(m.stages[:1])],
    "a helper that runs stages": lambda m, x: run_each(m.stages, x),
    "another path": lambda m, x: m.get_submodule("stages.0")(x),
    "all weights, as in training": freezes_and_counts,
    "the type of a weight": imitates,
    "the weights of another layer": lambda m, x: x @ next(m.head.parameters()),
    "another weight by its key": lambda m, x: F.linear(x, m.state_dict()["head.weight"]),
    "another weight by its name": lambda m, x: x @ m.get_parameter("head.weight"),
    "the device of a weight": lambda m, x: x.cuda(next(m.parameters()).get_device()) @ x,
    "a fusion": lambda m: m.conv.weight * m.bn.running_var,
}
APART = {
    "a flag": (PLAIN, behind_a_flag),
    "read again": (PLAIN, read_again),
    "another norm": (PLAIN, lambda m, x: m.norms[m.index](m.conv(x))),
    "another layer": (PLAIN, lambda m, x: m.bn(m.head(x))),
    "an alias": (PLAIN, by_an_alias),
    "stored": (PLAIN, stores_the_layer),
    "a plain list": (PLAIN, lambda m, x: m.taps[0](x)),
    "any name": (PLAIN, lambda m, x: getattr(m, m.name)(x)),
    "a name that is passed": (PLAIN, lambda m, x, name: getattr(m, name if x else "head")(x)),
    "all children": (PLAIN, lambda m, x: [child(x) for _, child in m.named_children()]),
    "a helper": (PLAIN, lambda m, x: tap(x=x, block=m)),
    "torch's helper": (PLAIN, lambda m, x: checkpoint(m.conv, x)),
    "the weight": (PLAIN, lambda m, x: x @ m.conv.weight.data.T),
    "a path": (INDEXED, lambda m, x: m.get_submodule("stages.0.0")(x)),
    "a hook": (PLAIN, lambda m, hook: m.conv.register_forward_hook(hook)),
    "a stored forward": (PLAIN, lambda m, x: m.project(x)),
    "a class that takes it apart": (PLAIN, lambda m, x: IntermediateLayerGetter(m, x)),
    "an index": (INDEXED, lambda m, x: m.stages[-1][0](x)),
    "a slice": (INDEXED, lambda m, x: m.stages[0][:1](x)),
    "a loop": (INDEXED, taps_each_stage),
    "unpacking": (INDEXED, unpacks),
    "a helper's loop": (INDEXED, lambda m, x: run_each(m.stages[0], x)),
    "a new sequence": (INDEXED, lambda m: nn.Sequential(*list(m.stages[0].children())[:-1])),
}


def source_with(method):
    model = nn.Module()
    model.conv, model.bn, model.head = conv(), bn(), conv()
    model.norms, model.taps = nn.ModuleList([bn(), bn()]), [model.conv]
    model.stages = nn.ModuleList([nn.Sequential(conv(), bn())])
    model.project = model.conv.forward
    model.method = MethodType(method, model)
    return Source(model)


@pytest.mark.parametrize("method", TOGETHER.values(), ids=TOGETHER)
@pytest.mark.parametrize("pair", [PLAIN, INDEXED])
def test_together(method, pair):
    assert not source_with(method).apart(pair)


@pytest.mark.parametrize(("pair", "method"), APART.values(), ids=APART)
def test_apart(pair, method):
    assert source_with(method).apart(pair)


@pytest.mark.parametrize(
    "method",
    [
        lambda m, x: F.conv2d(x, m.state_dict()["conv.weight"]),
        lambda m, x: x @ F.normalize(next(m.conv.parameters()).flatten(1)).T,
        lambda m, x: [p.to(x.device).matmul(x) for _, p in m.conv.named_parameters()],
        lambda m, x: F.conv2d(x, m.get_parameter("conv.weight")),
        lambda m, x: torch.mv(x.new_tensor(m.state_dict()["conv.weight"]), x),
        collects_a_list,
        collects_a_dict,
        lambda m, x: convolve(x, dict(m.named_parameters())),
    ],
)
def test_a_product_with_weights_that_pass_any_seal_keeps_the_norm(method):
    assert source_with(method).apart(PLAIN).stays == "listed"


def test_a_method_that_a_library_adds_to_every_module_is_not_the_models(monkeypatch):
    monkeypatch.setattr(nn.Module, "visit", taps_each_stage, raising=False)
    assert not source_with(lambda m: None).apart(INDEXED)


def test_code_without_source_may_do_anything_also_in_a_package_named_like_torch():
    file = f"{torch.__path__[0]}reid/net.py"
    method = eval(compile("lambda m, x: m.bn(m.conv(x))", file, "eval"))
    assert "has no source" in source_with(method).apart(INDEXED).function
