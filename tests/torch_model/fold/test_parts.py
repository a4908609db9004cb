"""Models that cannot be traced whole, and folded checkpoints."""

import json

import onnx
import pytest
import torch
import torchvision
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import bnfold
from bnfold.engine.ops.linear import Linear
from tests.modules import Custom, bn, conv, image, kept, network, trained
from tests.nets import ops, run
from tests.torch_model.examples import NORMS, both_modes, of


def block():
    return nn.Sequential(conv(), bn(), nn.Tanh())


def gate(m, x):
    return (m.bright if x.mean() > 0 else m.dark)(m.stem(x))


def gated():
    return trained(Custom(gate, stem=block(), bright=block(), dark=block()))


def assert_same_both_ways(model, folded):
    for x in image(3, 11) + 1, image(3, 11) - 1:
        torch.testing.assert_close(folded(x), model(x), rtol=1e-4, atol=1e-4)


@both_modes
def test_a_branch_on_values_is_folded_in_parts(keep_class):
    result = bnfold.fold(model := gated(), image() + 1, keep_class=keep_class)
    assert type(result.model) is Custom
    assert (result.report.parts, kept(result)) == (
        ("stem", "bright"),
        {"dark.1": "the example never reached it"},
    )
    assert result.report.check.regions.run == 2
    assert "in parts   stem, bright" in str(result.report)
    assert_same_both_ways(model, result.model)


def test_a_wrong_part_is_found_though_nothing_reaches_the_output(monkeypatch):
    model = trained(Custom(lambda m, x: x + 1 if m.stem(x).mean() < 9 else x, stem=block()))
    monkeypatch.setattr(Linear, "folded_bias", lambda self: torch.zeros(4).numpy())
    with pytest.raises(bnfold.NotEquivalentError, match="in stem"):
        bnfold.fold(model, image())


def pair_then_branch(m, x):
    y = m.conv(x)
    y = m.bn(y)
    return y.tanh() if x.mean() > 0 else -y


def test_a_pair_in_untraceable_code_folds():
    result = bnfold.fold(model := trained(of(pair_then_branch)), image() + 1)
    assert not kept(result)
    assert_same_both_ways(model, result.model)


def test_a_part_whose_layers_are_also_called_from_outside_is_left():
    def forward(m, x):
        return m.stem(x) + m.stem[0](x) * (1 if x.mean() > 0 else 2)

    result = bnfold.fold(model := trained(Custom(forward, stem=block())), image())
    assert list(kept(result)) == ["stem.1"]
    assert_same_both_ways(model, result.model)


def detect(m, pictures):
    found = []
    for y in m.body(torch.stack(pictures)).flatten(2):
        corners = 9 * y[:2].T
        boxes, scores = torch.cat([corners, corners + 1], 1), (1e-3 * y[2]).sigmoid()
        chosen = torchvision.ops.nms(boxes, scores, 0.5)
        found.append({"boxes": boxes[chosen], "scores": scores[chosen]} if scores.max() > 0 else {})
    return found


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_detector_whose_scores_tie_folds_and_exports(tmp_path):
    model, example = trained(Custom(detect, body=block())), ([image(size=32)[0]],)
    assert not kept(bnfold.fold(model, example))
    report = bnfold.export(model, example, tmp_path / "m.onnx", dynamic="none")
    assert (report.exporter, [(x.name, x.status) for x in report.layers]) == (
        "TorchScript",
        [("body.1", "folded")],
    )


@pytest.mark.parametrize("dynamic", [[0, 2], "all"], ids=str)
def test_a_recurrent_layer_takes_any_length(dynamic, tmp_path):
    front = nn.Sequential(nn.Conv1d(4, 6, 1), nn.BatchNorm1d(6))
    model = Custom(
        lambda m, x: m.gru(m.front(x).transpose(1, 2))[0],
        front=front,
        gru=nn.GRU(6, 5, batch_first=True),
    )
    report = bnfold.export(
        trained(model), torch.randn(2, 4, 9), tmp_path / "m.onnx", dynamic=dynamic
    )
    assert report.warnings == ()
    (got,) = run(tmp_path / "m.onnx", {"x": (x := torch.randn(3, 4, 17)).numpy()})
    torch.testing.assert_close(torch.tensor(got), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_file_exports(cli):
    torch.jit.script(trained(network())).save("m.pt")
    report = json.loads(cli("export", "m.pt", "--trust", "--shape=1x3x8x8", "--json").stdout)
    assert [(x["name"], x["status"]) for x in report["layers"]] == [
        ("1", "folded"),
        ("4", "folded"),
    ]
    assert "BatchNormalization" not in ops(onnx.load("m.folded.onnx"))


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_folded_checkpoint_loads_into_a_fresh_instance(norm, tmp_path):
    def make():
        return nn.Sequential(conv(), norm(), nn.Tanh(), bn(), conv())

    model, fresh = trained(make()), make()
    bnfold.fold(model, image(), keep_class=True).save(tmp_path / "m.safetensors")
    assert bnfold.load(fresh, tmp_path / "m.safetensors") is fresh
    assert "0.bias" in fresh.state_dict()
    torch.testing.assert_close(fresh(image()), model(image()))


def test_a_model_in_parts_is_saved_as_a_checkpoint(cli):
    torch.save(gated(), "m.pt")
    command = "fold", "m.pt", "--trust", "--shape=2x4x8x8"
    assert "save it as .safetensors" in cli(*command, status=2).stderr
    cli(*command, "-o", "m.safetensors")
    assert_same_both_ways(
        torch.load("m.pt", weights_only=False), bnfold.load(gated(), "m.safetensors")
    )


def rewritten(path, change):
    with safe_open(path, "pt") as file:
        described = json.loads(file.metadata()["bnfold"])
    change(described)
    save_file(
        {key: x.clone() for key, x in load_file(path).items()},
        path,
        {"bnfold": json.dumps(described)},
    )


BAD_LOADS = {
    "other layers": (
        lambda: nn.Sequential(conv(), bn(), nn.ReLU()),
        None,
        "Tanh at 2, and this one has ReLU",
    ),
    "other sizes": (lambda: nn.Sequential(conv(3), bn(), nn.Tanh()), None, "size mismatch"),
    "later format": (block, lambda d: d.update(format=2), "later release"),
    "damaged": (block, lambda d: d.pop("classes"), "damaged"),
    "code": (
        block,
        lambda d: d["stand_ins"]["1"].update(tail=[["aten.from_file.default", ["x"], {}]]),
        "no activation",
    ),
}


@pytest.mark.parametrize(("make", "change", "message"), BAD_LOADS.values(), ids=BAD_LOADS)
def test_a_failed_load_leaves_the_instance_as_it_was(make, change, message, tmp_path):
    bnfold.fold(trained(block()), image(), keep_class=True).save(path := tmp_path / "m.safetensors")
    if change:
        rewritten(path, change)
    before = str(model := make()), {key: x.clone() for key, x in model.state_dict().items()}
    with pytest.raises(bnfold.BnfoldError, match=message):
        bnfold.load(model, path)
    assert (str(model), model.training) == (before[0], True)
    torch.testing.assert_close(model.state_dict(), before[1])


def test_a_graph_has_no_class_to_load_into(tmp_path):
    with pytest.raises(bnfold.BnfoldError, match="keep_class"):
        bnfold.fold(trained(block()), image()).save(tmp_path / "m.safetensors")
