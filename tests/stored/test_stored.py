"""What a release stored still opens. Each folder is named after the commit that wrote it."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import bnfold

pytestmark = pytest.mark.parametrize(
    "folder",
    [path.parent for path in Path(__file__).parent.glob("*/example.pt")],
    ids=lambda p: p.name,
)


def test_models_compute_what_they_did(folder):
    example = torch.load(folder / "example.pt")
    fresh = nn.Sequential(nn.Conv2d(4, 4, 1), bnfold.nn.BatchNorm2d(4), nn.Tanh()).eval()
    fresh.load_state_dict(torch.load(folder / "checkpoint.pt"))
    pickled = [torch.load(folder / f, weights_only=False) for f in ("original.pt", "keep_class.pt")]
    for model in fresh, *pickled, torch.export.load(folder / "folded.pt2").module():
        torch.testing.assert_close(model(example["x"]), example["y"])
    assert bnfold.verify(fresh, folder / "folded.onnx", example["x"])


def keys(value, path=""):
    items = value.items() if isinstance(value, dict) else [("", x) for x in value]
    nested = (keys(x, f"{path}/{key}") for key, x in items if isinstance(x, dict | list))
    return {f"{path}/{key}" for key, _ in items}.union(*nested)


def test_a_report_has_every_key_that_it_had(folder):
    stored = json.loads((folder / "report.json").read_text())
    model = torch.load(folder / "original.pt", weights_only=False)
    today = bnfold.fold(model, torch.load(folder / "example.pt")["x"]).report.to_dict()
    assert keys(stored) <= keys(today)
    assert today["format"] == stored["format"]
    assert stored["layers"][0].items() <= today["layers"][0].items()
