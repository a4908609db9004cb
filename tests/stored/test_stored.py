"""What a release stored still opens. Each folder is named after the commit that wrote it."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import bnfold


def each_stored(*patterns):
    paths = [path for pattern in patterns for path in Path(__file__).parent.glob(f"*/{pattern}")]
    assert {path.name for path in paths} >= set(patterns)
    return pytest.mark.parametrize("path", sorted(paths), ids=lambda p: f"{p.parent.name}/{p.name}")


def fresh():
    return nn.Sequential(nn.Conv2d(4, 4, 1), bnfold.nn.BatchNorm2d(4), nn.Tanh()).eval()


def unpickled(path):
    if path.name == "graph.pt" and torch.__version__ < "2.10":
        pytest.skip("it names parts of the newer torch that pickled it")
    return torch.load(path, weights_only=False)


def assert_computes_what_it_did(model, path):
    example = torch.load(path.with_name("example.pt"))
    torch.testing.assert_close(model(example["x"]), example["y"])
    torch.testing.assert_close(model(example["x"].repeat(2, 1, 1, 1))[2:], example["y"])


@each_stored("original.pt", "keep_class.pt", "copying.pt", "graph.pt", "sealed.pt", "frozen.pt")
def test_pickles(path):
    assert_computes_what_it_did(unpickled(path), path)


@each_stored("graph.pt")
def test_a_pickled_graph_keeps_its_shape_guards(path):
    model = unpickled(path)
    with pytest.raises(bnfold.BnfoldError, match="shape"):
        model(torch.ones(2, 5, 3, 3))


@each_stored("sealed.pt", "sealed.safetensors")
def test_a_sealed_pair_cannot_be_used_apart(path):
    model = unpickled(path) if path.suffix == ".pt" else bnfold.load(fresh(), path)
    with pytest.raises(bnfold.BnfoldError, match="uses them apart"):
        model[0](torch.ones(2, 4, 3, 3)).sum()


@each_stored("frozen.pt")
def test_a_frozen_pickle_trains_with_its_statistics_frozen(path):
    model = unpickled(path).train()
    assert_computes_what_it_did(model, path)
    model(torch.ones(2, 4, 3, 3)).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@each_stored("checkpoint.pt")
def test_checkpoints_of_the_layer(path):
    model = fresh()
    model.load_state_dict(torch.load(path))
    assert_computes_what_it_did(model, path)


@each_stored("original.pt")
def test_a_pickled_layer_has_torchs_names_in_the_order_that_an_optimizer_knows(path):
    assert list(unpickled(path).state_dict()) == list(fresh().state_dict())


@each_stored("folded.safetensors", "sealed.safetensors")
def test_folded_checkpoints(path):
    assert_computes_what_it_did(bnfold.load(fresh(), path), path)


@each_stored("folded.pt2")
def test_programs(path):
    assert_computes_what_it_did(torch.export.load(path).module(), path)


@each_stored("folded.onnx")
def test_onnx_files(path):
    original = torch.load(path.with_name("original.pt"), weights_only=False)
    assert bnfold.verify(original, path, torch.load(path.with_name("example.pt"))["x"])


def keys(value, path=""):
    items = value.items() if isinstance(value, dict) else [("", x) for x in value]
    nested = (keys(x, f"{path}/{key}") for key, x in items if isinstance(x, dict | list))
    return {f"{path}/{key}" for key, _ in items}.union(*nested)


@each_stored("report.json")
def test_a_report_has_every_key_that_it_had(path):
    stored, folder = json.loads(path.read_text()), path.parent
    model = torch.load(folder / "original.pt", weights_only=False)
    today = bnfold.fold(model, torch.load(folder / "example.pt")["x"]).report.to_dict()
    assert keys(stored) <= keys(today)
    assert today["format"] == stored["format"]
    assert stored["layers"][0].items() <= today["layers"][0].items()
