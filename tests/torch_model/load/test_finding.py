import argparse
import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from timm.models._hub import save_for_hf

import bnfold
from bnfold.options import LoadOptions
from bnfold.torch_model.load import finding
from tests.modules import network, trained
from tests.nets import run

FACTORY, SHAPE = "tests.modules:network", "--shape=1x3x8x8"
STATE = trained(network()).state_dict()


def find(name, weights, **options):
    return finding.find(name, LoadOptions(weights=weights, **options))


def prefixed(prefix):
    return {prefix + key: tensor for key, tensor in STATE.items()}


CHECKPOINTS = {
    "bare": STATE,
    "nested": {"state_dict": STATE, "epoch": 3},
    "with arguments": {"model": STATE, "optimizer": {"lr": 0.1}, "args": argparse.Namespace(lr=1)},
    "with scores": {"model": STATE, "best": np.float64(0.9), "history": np.ones(3, "f")},
    "profiled by thop": STATE | dict.fromkeys(["total_ops", "1.total_params"], torch.zeros(1)),
    "lightning": {"state_dict": prefixed("net."), "pytorch-lightning_version": "2.0"},
    "parallel": prefixed("module."),
    "compiled and parallel": {"weights": prefixed("module._orig_mod.")},
}


@pytest.mark.parametrize("content", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_checkpoints_as_people_save_them(content, tmp_path):
    torch.save(content, tmp_path / "w.ckpt")
    torch.testing.assert_close(
        find(FACTORY, tmp_path / "w.ckpt", trust=False).module.state_dict(), STATE
    )


def test_a_file_factory_with_safetensors_exports_those_weights(cli):
    Path("my net.py").write_text("from tests.modules import network\nprint('hello')")
    save_file(STATE, "w.safetensors")
    result = cli("export", "my net.py:network", "--weights", "w.safetensors", SHAPE, "--json")
    assert json.loads(result.stdout)["check"]["verdict"] == "equivalent"
    x = torch.randn(2, 3, 8, 8)
    (got,) = run("network.folded.onnx", {"input": x.numpy()})
    torch.testing.assert_close(torch.tensor(got), trained(network())(x))
    cli("verify", FACTORY, "network.folded.onnx", "--weights", "w.safetensors")
    cli("verify", FACTORY, "network.folded.onnx", status=1)


def test_missing_and_unexpected_keys_are_named(cli):
    torch.save({key.replace("4.bias", "4.beta"): tensor for key, tensor in STATE.items()}, "w.pt")
    message = cli("inspect", FACTORY, "--weights", "w.pt", SHAPE, status=2).stderr
    assert "missing keys 4.bias; unexpected keys 4.beta" in message


@pytest.mark.parametrize("content", [network(), {"state_dict": STATE, "lr": Fraction(1, 3)}])
def test_pickled_weights_need_trust(cli, content):
    torch.save(content, "w.pt")
    assert "--trust" in cli("inspect", FACTORY, "--weights", "w.pt", SHAPE, status=2).stderr
    cli("inspect", FACTORY, "--weights", "w.pt", SHAPE, "--trust")


def test_pt2_and_pickled_modules_work_for_every_command_with_trust(cli):
    model, x = trained(network()), torch.randn(2, 3, 8, 8)
    torch.save(model, "whole.pt")
    torch.export.save(
        torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), "m.pt2"
    )
    np.save("x.npy", x.numpy())
    for name in "whole.pt", "m.pt2":
        assert "--trust" in cli("fold", name, status=2).stderr
    layers = json.loads(cli("fold", "m.pt2", "--trust", "--json").stdout)["layers"]
    assert [(layer["name"], layer["status"]) for layer in layers] == [
        ("1", "folded"),
        ("4", "folded"),
    ]
    cli("verify", "whole.pt", "m.folded.pt2", "--trust")
    cli("fold", "whole.pt", "--trust", "--inputs", "x.npy", "-o", "a.onnx")
    cli("export", "m.pt2", "--trust", "-o", "b.onnx")
    cli("verify", "a.onnx", "m.folded.pt2", "--trust")
    assert "PyTorch" in cli("bench", "m.pt2", "b.onnx", "--trust", "--runs", 2).stdout


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_is_no_model_gets_the_way_forward(cli):
    torch.jit.script(network()).save("script.pt")
    torch.save(STATE, "state.pth")
    Path("bad.py").write_text("def make():\n    return 1 / 0\n")
    for arguments, message in [
        (["script.pt"], "it is TorchScript, so opening it would run code"),
        (["script.pt", "--trust", SHAPE], "TorchScript cannot be captured. Pass the Python model"),
        (["state.pth"], "--weights state.pth"),
        (["bad.py:make"], "bad.py:2: return 1 / 0"),
        (["bad.py:other"], "defines no 'other'"),
        (["bad.py"], "name the function"),
        (["absent.py:make"], "absent.py: No such file"),
        (["no.such.package:make"], "No module named"),
        (["timm:no_such_model"], "no_such_model"),
        ([FACTORY], "--shape"),
        ([FACTORY, "--weights", "bad.py"], "neither safetensors nor a torch checkpoint"),
    ]:
        assert message in cli("inspect", *arguments, status=2).stderr


def test_hub_models_take_weights_and_bring_their_shape(tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=7).state_dict(), tmp_path / "a.pt")
    found = find("timm:test_resnet", tmp_path / "a.pt", trust=False)
    assert (found.module.num_classes, found.shape) == (7, (1, 3, 160, 160))
    torch.save(torchvision.models.squeezenet1_1().state_dict(), tmp_path / "b.pt")
    assert find("torchvision:squeezenet1_1", tmp_path / "b.pt", trust=False).shape == (
        1,
        3,
        224,
        224,
    )


def test_a_hugging_face_folder_keeps_its_output_class(cli):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    model = trained(transformers.ResNetForImageClassification(config))
    model.save_pretrained("tiny")
    cli("fold", "hf:tiny", "--shape", "1x3x32x32")
    x = torch.randn(3, 3, 32, 32)
    got, want = torch.export.load("tiny.folded.pt2").module()(x), model(x)
    assert type(got) is type(want)
    torch.testing.assert_close(got.logits, want.logits)


def export_json(cli, *arguments):
    return json.loads(cli("export", *arguments, "-o", "m.onnx", "--json").stdout)


def loaded(tmp_path, content, **options):
    torch.save(content, tmp_path / "w.pt")
    return find(FACTORY, tmp_path / "w.pt", trust=True, **options)


AVERAGE = trained(network(), 1)


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"state_dict": STATE, "state_dict_ema": AVERAGE.state_dict()}, "state_dict_ema"),
        ({"model": STATE, "ema": {"module": AVERAGE.state_dict(), "updates": 3}}, "ema.module"),
        ({"model": STATE, "ema": torch.optim.swa_utils.AveragedModel(AVERAGE).state_dict()}, "ema"),
        ({"model": trained(network()), "ema": AVERAGE}, "ema"),
    ],
)
def test_other_sets_of_weights_are_named_and_can_be_chosen(content, key, tmp_path):
    with pytest.raises(bnfold.BnfoldError, match=f"{key}: choose one with weights_key="):
        loaded(tmp_path, content)
    chosen = loaded(tmp_path, content, weights_key=key)
    torch.testing.assert_close(chosen.module.state_dict(), AVERAGE.state_dict())
    with pytest.raises(bnfold.BnfoldError, match=f"no weights under typo, only .*{key}"):
        loaded(tmp_path, content, weights_key="typo")


def test_an_optimizers_state_is_no_set_of_weights(tmp_path):
    optimizer = torch.optim.Adam((model := network()).parameters())
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    found = loaded(tmp_path, {"model": STATE, "optimizer": optimizer.state_dict()})
    torch.testing.assert_close(found.module.state_dict(), STATE)


def test_two_networks_in_one_flat_dict(tmp_path):
    averaged = {f"ema.{key}": tensor for key, tensor in AVERAGE.state_dict().items()}
    content = {"state_dict": prefixed("net.") | averaged}
    with pytest.raises(bnfold.BnfoldError, match="weights_key="):
        loaded(tmp_path, content)
    torch.testing.assert_close(
        loaded(tmp_path, content, weights_key="ema").module.state_dict(), AVERAGE.state_dict()
    )


def test_shards_by_their_index_or_their_folder(tmp_path):
    files = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(STATE)}
    for file in set(files.values()):
        save_file({key: STATE[key] for key in STATE if files[key] == file}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
    for path in index, tmp_path:
        torch.testing.assert_close(find(FACTORY, path, trust=False).module.state_dict(), STATE)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(bnfold.BnfoldError, match=r"part-1\.safetensors: No such file"):
        find(FACTORY, index, trust=False)


def test_a_half_precision_module_says_so_and_can_be_converted(cli):
    torch.save({"epoch": 3, "model": None, "ema": trained(network()).half()}, "last.pt")
    assert "float16" in export_json(cli, "last.pt", "--trust", SHAPE)["warnings"][0]
    assert not export_json(cli, "last.pt", "--trust", SHAPE, "--dtype", "float32")["warnings"]
    assert run("m.onnx", {"input": np.ones((1, 3, 8, 8), np.float32)})[0].dtype == np.float32
    assert (
        "not int8" in cli("export", "last.pt", "--trust", SHAPE, "--dtype", "int8", status=2).stderr
    )


def test_arguments_for_a_factory_are_literals_or_text(cli):
    Path("net.py").write_text(
        "import torch\ndef make(**a):\n    print(a)\n    return torch.nn.Tanh()"
    )
    arguments = "--model-arg", "sizes=(1, 2)", "--model-arg", "act=relu", "--model-arg", "a=b=c"
    printed = cli("inspect", "net.py:make", SHAPE, *arguments).stderr
    assert "{'sizes': (1, 2), 'act': 'relu', 'a': 'b=c'}" in printed
    assert "NAME=VALUE" in cli("inspect", "net.py:make", "--model-arg", "act", status=2).stderr


def test_an_argument_that_pretrained_weights_imply_is_asked_for(tmp_path):
    model = torchvision.models.googlenet(aux_logits=False, init_weights=False)
    torch.save(model.state_dict(), path := tmp_path / "w.pt")
    with pytest.raises(bnfold.BnfoldError, match="transform_input=True"):
        find("torchvision:googlenet", path)
    told = find("torchvision:googlenet", path, model_args={"transform_input": True})
    assert told.module.transform_input


@pytest.mark.parametrize(
    ("name", "epsilon"), [("timm:fbnetc_100", 1e-3), ("torchvision:retinanet_resnet50_fpn", 0)]
)
def test_an_epsilon_that_pretrained_weights_imply_is_asked_for(tmp_path, name, epsilon):
    hub, _, architecture = name.partition(":")
    if hub == "timm":
        model = timm.create_model(architecture)
    else:
        model = torchvision.models.get_model(architecture, weights_backbone=None)
    torch.save(model.state_dict(), path := tmp_path / "w.pt")
    with pytest.raises(bnfold.BnfoldError, match="else bn_eps=1e-5"):
        find(name, path)
    layers = find(name, path, model_args={"bn_eps": epsilon}).module.modules()
    epsilons = {layer.eps for layer in layers if isinstance(layer, torch.nn.BatchNorm2d)}
    assert list(epsilons) == [pytest.approx(epsilon)]


@pytest.mark.parametrize("text", ["false", "FALSE", "no", "none", "true"])
def test_a_word_that_python_would_take_for_text_is_asked_about(cli, text):
    words = "inspect", "tests.modules:network", SHAPE, "--model-arg", f"act={text}"
    assert f"act={text} would be text" in cli(*words, status=2).stderr


# transformers 5.0 has other defaults.
NO_TIMM = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}


def test_a_hugging_face_models_own_file_as_weights(tmp_path):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 2}
    model = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, **sizes | NO_TIMM)
    )
    trained(model).save_pretrained(tmp_path)
    found = find(f"hf:{tmp_path}", tmp_path / "model.safetensors", trust=False)
    torch.testing.assert_close(found.module.state_dict(), model.state_dict())
    torch.save({f"module.{key}": x for key, x in model.state_dict().items()}, tmp_path / "w.pt")
    found = find(f"hf:{tmp_path}", tmp_path / "w.pt", trust=False)
    torch.testing.assert_close(found.module.state_dict(), model.state_dict())


def test_a_timm_model_from_hugging_face_keeps_its_classifier(tmp_path):
    save_for_hf(model := timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    found, x = find(f"hf:{tmp_path}", None, trust=False), torch.randn(1, 3, 160, 160)
    assert found.shape == x.shape
    torch.testing.assert_close(found.module.eval()(x).logits, model.eval()(x))


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_a_checkpoint_keeps_the_versions_of_its_modules(name, tmp_path):
    wrapped = torch.nn.DataParallel(torchvision.models.mnasnet0_5()).state_dict()
    (torch.save if name == "w.pth" else save_file)(wrapped, tmp_path / name)
    found = find("torchvision:mnasnet0_5", tmp_path / name).module
    assert torch.equal(found.layers[0].weight, wrapped["module.layers.0.weight"])


def test_timm_with_two_heads_and_one_channel(tmp_path):
    state = timm.create_model("repvit_m0_9", num_classes=10, in_chans=1).state_dict()
    torch.save(state, tmp_path / "w.pth")
    found = find("timm:repvit_m0_9", tmp_path / "w.pth", model_args={"in_chans": 1})
    assert found.module.eval()(torch.zeros(found.shape)).shape == (1, 10)


class Speech(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.speakers, self.norm = torch.nn.Embedding(3, 6), torch.nn.BatchNorm1d(6)

    def forward(self, x, lengths, speaker):
        mask = torch.arange(lengths.max()) < lengths[:, None, None]
        return self.norm(x * mask) + self.speakers(speaker)[..., None]


@pytest.mark.parametrize("names", [("x=", "lengths=", "speaker="), ("", "", "")])
def test_a_shape_with_an_integer_type_gets_valid_values(cli, names):
    shapes = map("--shape={}{}".format, names, ["2x6x20", "2:int64", "2:int32"])
    cli("export", f"{__name__}:Speech", *shapes, "-o", "m.onnx")
    feed = {"x": np.ones((1, 6, 20), "f"), "lengths": [20], "speaker": np.int32([2])}
    assert run("m.onnx", feed)[0].shape == (1, 6, 20)
    refused = cli("verify", "m.onnx", "m.onnx", "--shape=lengths=2:int32", status=2)
    assert "takes int64, not int32" in refused.output


def test_torchscript_is_known_by_its_content(cli):
    torch.jit.script(trained(network())).save("vad.jit")
    assert "--trust" in cli("export", "vad.jit", SHAPE, status=2).stderr
    cli("export", "vad.jit", SHAPE, "--trust")
    with pytest.raises(bnfold.BnfoldError, match=r"torch\.jit\.load"):
        bnfold.export("vad.jit", None, "m.onnx")
