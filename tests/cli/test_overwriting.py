"""No output or report replaces a file that the command reads, wherever it was found."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

from tests.modules import network, trained
from tests.nets import block
from tests.onnx_model.files import snapshot

FACTORY = """
import json
from safetensors.torch import load_file
from tests.modules import network
def build():
    json.load(open("config.json"))
    model = network()
    model.load_state_dict(load_file("ckpt/model.safetensors"))
    return model
"""
NETWORK = "tests.modules:network --shape 1x3x8x8"


@pytest.fixture(autouse=True)
def files(cli):
    state = trained(network()).state_dict()
    for folder in "ckpt", "shards", "data":
        Path(folder).mkdir()
    save_file(state, "ckpt/model.safetensors")
    torch.save(state, "shards/one.onnx")
    index = {"weight_map": dict.fromkeys(state, "one.onnx")}
    Path("shards/model.index.json").write_text(json.dumps(index))
    Path("config.json").write_text("{}")
    Path("net.py").write_text(FACTORY)
    torch.save(trained(network()), "m.pt")
    onnx.save(block(), "m.onnx")
    np.save("data/x.npy", np.ones((1, 4, 8, 8), np.float32))


@pytest.mark.parametrize(
    "command",
    [
        f"fold {NETWORK} --weights ckpt -o ckpt/model.safetensors",
        f"inspect {NETWORK} --weights shards --report shards/model.index.json",
        f"export {NETWORK} --weights shards -o shards/one.onnx",
        "inspect net.py:build --shape 1x3x8x8 --report config.json",
        "fold net.py:build --shape 1x3x8x8 -o ckpt/model.safetensors",
        "export m.pt --trust --shape 1x3x8x8 -o m.pt",
        "fold m.onnx --inputs data -o data/x.npy",
    ],
)
def test_a_file_that_is_read_is_not_replaced(cli, command):
    before = snapshot()
    assert "cannot write" in cli(*command.split(), status=2).stderr
    assert {name: x for name, x in snapshot().items() if "pycache" not in str(name)} == before


def test_earlier_outputs_are_replaced_even_beside_what_is_read(cli):
    command = f"fold {NETWORK} --weights ckpt/model.safetensors -o ckpt/f.safetensors"
    cli(*command.split(), "--report", "ckpt/r.json")
    Path("ckpt/r.json").write_text("old")
    cli(*command.split(), "--report", "ckpt/r.json")
    assert json.loads(Path("ckpt/r.json").read_text())["check"]
