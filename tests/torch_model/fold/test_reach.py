"""The layers, activations and merges beyond Conv and Linear, in PyTorch."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import DeformConv2d

import bnfold
from tests.modules import Custom, bn, conv, fold, image, kept, trained
from tests.nets import ops
from tests.torch_model.examples import both_modes, of


def calls(result):
    graph = next(m.graph for m in result.model.modules() if isinstance(m, torch.fx.GraphModule))
    return [str(n.target).split(".")[1] for n in graph.nodes if n.op == "call_function"]


def signed(layer):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_()
    return layer


def kept_batch_norms(result):
    return [x.name for x in result.report.layers if (x.kind, x.status) == ("batch_norm", "kept")]


def deformable(bias):
    layer = DeformConv2d(4, 4, 3, padding=1, bias=bias)
    return Custom(lambda m, x: m.layer(x, m.offsets(x)), layer=layer, offsets=conv(4, 18))


MODULES = {
    "deformable": lambda: deformable(bias=True),
    "deformable without a bias": lambda: deformable(bias=False),
    "embedding": lambda: Custom(
        lambda m, x: m.table(x.argmax(1)).movedim(-1, 1), table=nn.Embedding(4, 4, padding_idx=0)
    ),
    "layer norm": lambda: Custom(
        lambda m, x: m.norm(x.movedim(1, -1)).movedim(-1, 1),
        norm=signed(nn.LayerNorm(4, bias=False)),
    ),
    "group norm": lambda: signed(nn.GroupNorm(2, 4)),
    "instance norm": lambda: signed(nn.InstanceNorm2d(4, affine=True)),
}


@both_modes
@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_a_module_absorbs(make, keep_class):
    result = fold(trained(nn.Sequential(make(), bn())), keep_class=keep_class, fold_all=keep_class)
    assert not kept_batch_norms(result)


WRITTEN_OUT = {
    "from the left": lambda m, x: (m.weight @ x.flatten(2)).unflatten(2, x.shape[2:]),
    "einsum": lambda m, x: torch.einsum("nihw,io->nohw", x, m.weight),
    "einsum that moves axes": lambda m, x: torch.einsum("oi,nihw->nowh", m.weight, x),
    "addmm": lambda m, x: torch.addmm(m.weight[0], x.mean((2, 3)), m.weight)[..., None, None],
    "norm without parameters": lambda m, x: F.group_norm(F.conv2d(x, m.weight[..., None, None]), 2),
}


@pytest.mark.parametrize("function", WRITTEN_OUT.values(), ids=WRITTEN_OUT)
def test_what_is_written_out_absorbs_except_in_the_users_class(function):
    model = trained(nn.Sequential(Custom(function, weight=nn.Parameter(torch.randn(4, 4))), bn()))
    assert not kept_batch_norms(fold(model))
    assert kept_batch_norms(fold(model, keep_class=True)) == ["1"]


def test_a_bias_that_varies_by_row_absorbs():
    layer = nn.Linear(4, 4)
    layer.bias = nn.Parameter(torch.randn(3, 4))
    model = Custom(lambda m, x: m.bn(m.layer(x)), layer=layer, bn=nn.BatchNorm1d(4))
    result = bnfold.fold(trained(model), x := torch.randn(3, 4))
    torch.testing.assert_close(result.model(x), model(x))
    assert not kept(result)


def test_a_tied_embedding_is_not_stored_twice():
    table, head = nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)
    head.weight = table.weight
    model = Custom(lambda m, x: m.head((m.table(x.argmax(1)) * 2).tanh()), table=table, head=head)
    (layer,) = fold(model.eval()).report.arithmetic
    assert "stored twice" in layer.reason


@both_modes
def test_a_float32_bn_in_a_float16_model(keep_class):
    model = trained(of(lambda m, x: m.bn(m.conv(x).float()).half().relu()))
    model.conv.half()
    x = image().half()
    result = bnfold.fold(model, x, keep_class=keep_class, fold_all=keep_class)
    torch.testing.assert_close(result.model(x), model(x), rtol=1e-2, atol=1e-2)
    assert not kept(result)
    assert keep_class or calls(result) == ["conv2d", "relu"]


ACTIVATIONS = {
    "relu6": (lambda x: x * F.relu6(x + 3) / 6, "hardswish"),
    "in place": (lambda x: x.mul_(F.relu6(x + 3, inplace=True).div_(6)), "hardswish"),
    "clamp": (lambda x: (x / 6 + 0.5).clamp(0, 1) * x, "hardswish"),
    "with the gate": (lambda x: x * F.hardsigmoid(x), "hardswish"),
    "gate": (lambda x: F.hardtanh(x + 3, 0, 6) / 6, "hardsigmoid"),
    "another slope": (lambda x: (x * 0.2 + 0.5).clamp(0, 1), "clamp"),
}


@pytest.mark.parametrize(("function", "op"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_a_written_out_activation_becomes_the_operator(function, op):
    model = trained(of(lambda m, x: function(m.bn(m.conv(x)))))
    assert calls(fold(model)) == ["conv2d", op]
    assert not kept(fold(model, keep_class=True))


@pytest.mark.parametrize(("opset", "count"), [(None, 1), (14, 1), (13, 0)])
def test_an_export_has_hard_swish_where_its_opset_does(opset, count, tmp_path):
    model = trained(of(lambda m, x: m.other(ACTIVATIONS["relu6"][0](m.bn(m.conv(x))))))
    report = bnfold.export(model, image(), tmp_path / "m.onnx", opset=opset)
    found = ops(onnx.load(tmp_path / "m.onnx"))
    assert (found["HardSwish"], found["HardSigmoid"]) == (count, 0)
    assert len(report.warnings) == 1 - count


def diverse():
    def first():
        return conv(kernel=1, padding=1), bn()

    branches = nn.ModuleList(
        [
            nn.Sequential(conv(), bn()),
            nn.Sequential(*first(), conv(padding=0), bn()),
            nn.Sequential(*first(), nn.AvgPool2d(3, 1), bn()),
            nn.Sequential(nn.ZeroPad2d(1), conv(padding=0)),
        ]
    )
    return Custom(
        lambda m, x: sum((b(x) for b in m.branches[1:]), m.branches[0](x)), branches=branches
    )


MERGED = {
    "diverse": (diverse, "conv2d"),
    "expanded": (
        lambda: nn.Sequential(conv(4, 16, 1), conv(16, 16), bn(16), conv(16, 4, 1)),
        "conv2d",
    ),
    "dense": (lambda: nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8)), "linear"),
}


@pytest.mark.parametrize(("make", "op"), MERGED.values(), ids=MERGED)
def test_layers_in_a_row_become_one(make, op):
    assert calls(fold(trained(make()))) == [op]


def test_an_exported_group_norm_absorbs(tmp_path):
    model = trained(nn.Sequential(conv(), signed(nn.GroupNorm(2, 4)), bn(), nn.ReLU()))
    bnfold.export(model, image(), tmp_path / "m.onnx")
    assert "BatchNormalization" not in ops(onnx.load(tmp_path / "m.onnx"))
