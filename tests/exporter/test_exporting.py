import onnx
import pytest
import torch
from torch import nn

import bnfold
from tests.modules import Custom, bn, conv, image, is_exported, network, trained
from tests.nets import ops, run
from tests.torch_model.examples import NORMS, Rich


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def dims(path):
    return [
        d.dim_param or d.dim_value
        for d in onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    ]


def test_export_folds_with_a_dynamic_batch_and_leaves_the_module_alone(path):
    model = trained(network()).train()
    report = bnfold.export(model, torch.randn(1, 3, 8, 8), path)
    assert [(layer.name, layer.status) for layer in report.layers] == [
        ("1", "folded"),
        ("4", "folded"),
    ]
    assert model.training
    assert model[1].num_batches_tracked == 0
    assert dims(path) == ["batch", 3, 8, 8]
    onnx.checker.check_model(path, full_check=True)
    x = torch.randn(3, 3, 8, 8)
    torch.testing.assert_close(torch.tensor(run(path, {"input": x.numpy()})[0]), model.eval()(x))
    assert b".py" not in path.read_bytes()


def test_no_more_nodes_than_torchs_default(path):
    def forward(m, x):
        tokens = m.bn(m.conv(x)).flatten(2).transpose(1, 2)
        return m.norm(m.head(tokens).reshape(x.shape[0], -1, 4)).softmax(-1)

    model = trained(
        Custom(forward, conv=conv(), bn=bn(), head=nn.Linear(4, 8), norm=nn.LayerNorm(4))
    )
    report = bnfold.export(model, image(), path)
    default = torch.onnx.export(model, (image(),), dynamic_shapes=({0: "n"},), verbose=False)
    assert ops(onnx.load(path)).total() <= ops(default.model_proto).total()
    assert [(x.name, x.kind) for x in report.layers] == [
        ("bn", "batch_norm"),
        ("norm", "run_time_norm"),
    ]


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_every_kind_of_norm_exports_folded(norm, path):
    report = bnfold.export(trained(nn.Sequential(conv(), norm())), image(), path)
    assert [(layer.name, layer.status) for layer in report.layers] == [("1", "folded")]
    assert set(ops(onnx.load(path))) <= {"Conv", "Tanh", "Sigmoid", "Mul"}


def test_batch_statistics_are_kept_and_reported(path):
    report = bnfold.export(nn.Sequential(conv(), bn(track_running_stats=False)), image(), path)
    assert [(x.name, "run time" in x.reason) for x in report.layers] == [("1", True)]


def test_the_folding_is_ours_and_can_be_switched_off(path):
    report = bnfold.export(trained(network()), torch.randn(1, 3, 8, 8), path, fold=False)
    assert ops(onnx.load(path))["BatchNormalization"] == 2
    assert [layer.status for layer in report.layers] == ["kept", "kept"]


@pytest.mark.parametrize("opset", [13, 17, 18, 21])
def test_the_opset_is_the_one_asked_for(opset, path):
    bnfold.export(trained(network()), torch.randn(1, 3, 8, 8), path, opset=opset)
    assert [(o.domain, o.version) for o in onnx.load(path).opset_import] == [("", opset)]
    onnx.checker.check_model(path, full_check=True)


@pytest.mark.parametrize("opset", [3, 9, 99])
def test_an_opset_that_cannot_be_written_is_an_error(opset, path):
    with pytest.raises(bnfold.BnfoldError, match=f"opset {opset} cannot be written"):
        bnfold.export(nn.LayerNorm(8), image(), path, opset=opset)
    assert not path.exists()


@pytest.mark.parametrize(
    ("dynamic", "expected"),
    [
        ("none", [2, 4, 8, 8]),
        ("all", ["batch", 4, "x_dim2", "x_dim3"]),
        ({"x": [3]}, [2, 4, 8, "x_dim3"]),
    ],
)
def test_dynamic_axes_and_names(dynamic, expected, path):
    model = trained(nn.Sequential(conv(), bn()))
    bnfold.export(model, image(), path, dynamic=dynamic, input_names=["x"], output_names=["y"])
    assert (dims(path), onnx.load(path).graph.output[0].name) == (expected, "y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": [1]}, "axis 1 of input cannot be dynamic"),
        ({"dynamic": {"z": [0]}}, "no input z"),
        ({"input_names": ["a", "b"]}, "2 input names"),
        ({"input_names": ["a"], "output_names": ["a"]}, "different names"),
    ],
)
def test_bad_options_are_named(options, message, path):
    with pytest.raises(bnfold.BnfoldError, match=message):
        bnfold.export(conv(), image(), path, **options)


def test_several_inputs_and_nested_outputs(path):
    model = trained(Rich())
    example = {"mask": image() > 1, "x": image(), "ids": torch.tensor([2, 0]), "scale": 2}
    bnfold.export(model, example, path)
    graph = onnx.load(path).graph
    assert [v.name for v in (*graph.input, *graph.output)] == [
        "mask",
        "x",
        "ids",
        "logits",
        "extra.best.0",
    ]
    assert bnfold.verify(model, path, example)
    with torch.no_grad():
        model.bn.bias[2] += 0.1
    assert "channel 2" in bnfold.verify(model, path, example).reason


def test_a_wrong_export_is_not_written(path):
    model = Custom(lambda m, x: m.conv(x) + float(is_exported()), conv=conv())
    with pytest.raises(bnfold.NotEquivalentError):
        bnfold.export(model, image(), path, dynamic="none")
    assert not path.exists()


def test_code_that_holds_for_one_batch_gets_a_fixed_one(path):
    model = Custom(
        lambda m, x: m.head(m.conv(x).mean((2, 3)).squeeze()), conv=conv(), head=nn.Linear(4, 3)
    )
    report = bnfold.export(model, image(), path)
    assert (dims(path)[0], "batch is fixed at 2" in report.warnings[0]) == (2, True)
