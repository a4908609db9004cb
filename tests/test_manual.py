"""The guides' commands run, and the reference covers the code."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import bnfold
from bnfold.cli import main
from bnfold.report.messages import Refuse, Undecided
from tests.modules import trained
from tests.test_readme import ROOT, blocks

GUIDES = ["onnx-files", "exporting", "float16", "int8", "runtimes", "verification", "training"]
NET = """
from tests.modules import network, nn
def build(num_classes=3): return network().append(nn.Linear(4, num_classes))
"""


def page(name):
    return (ROOT / f"docs/{name}.md").read_text()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Those that the guides speak of."""
    folder = tmp_path_factory.mktemp("guides")
    (folder / "net.py").write_text(NET)
    build = runpy.run_path(folder / "net.py")["build"]
    model, x = trained(build()), torch.rand(1, 3, 32, 32)
    torch.save(model.state_dict(), folder / "model.pt")
    bnfold.export(model, x, folder / "model.onnx", fold=False)
    for name in ("optimized.onnx", "other.onnx"):
        bnfold.fold(folder / "model.onnx").save(folder / name)
    raw, averaged = (trained(build(7), seed).state_dict() for seed in range(2))
    torch.save({"state_dict": raw, "state_dict_ema": averaged}, folder / "last.pt")
    (folder / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"images/{index}.png")
    return folder


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_runs(guide, files, cli, monkeypatch):
    monkeypatch.chdir(files)
    commands = "".join(blocks("sh", page(guide))).replace("\\\n", "").splitlines()
    examples, found = blocks("python", page(guide)), {}
    assert commands or examples
    for command in commands:
        cli(*shlex.split(command, comments=True)[1:])
    for example in examples:
        exec(example, found)
    if "frames" in found:
        model = runpy.run_path("net.py")["build"](7).eval()
        model.load_state_dict(torch.load("last.pt")["state_dict_ema"])
        x = (found["frames"][..., ::-1] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        want = model(torch.tensor(x).permute(0, 3, 1, 2).float())
        torch.testing.assert_close(torch.tensor(found["logits"]), want, rtol=1e-4, atol=1e-4)


def test_the_reference_has_every_flag_and_the_manual_no_other():
    options = (option for command in main.commands.values() for option in command.params)
    flags = {flag for option in options for flag in option.opts if flag.startswith("--")}
    assert set(re.findall(r"--[a-z][a-z-]+", page("cli"))) == flags
    for name in [*GUIDES, "refusals", "guards", "folding"]:
        assert set(re.findall(r"--[a-z][a-z-]+", page(name))) <= {*flags, "--plot"}


@pytest.mark.parametrize(("module", "name"), [(bnfold, "python"), (bnfold.nn, "training")])
def test_the_reference_has_every_public_name_and_keyword(module, name):
    words = set(re.findall(r"\w+", " ".join(page(name).split("`")[1::2])))
    assert words >= set(module.__all__)
    for function in filter(inspect.isfunction, (getattr(module, n) for n in module.__all__)):
        assert words >= set(inspect.signature(function).parameters), function.__name__


def test_every_refusal_has_its_row_and_every_row_is_said():
    phrases = re.findall(r'"([^"]+)"', page("refusals"))
    for message in [*Refuse, *Undecided]:
        assert any(phrase in message.value for phrase in phrases), message
    source = "".join(path.read_text() for path in (ROOT / "bnfold").rglob("*.py"))
    joined = re.sub(r'"\s+f?"', "", source)
    assert [phrase for phrase in phrases if phrase not in joined] == []


def test_links_lead_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", path.read_text()):
            target = path.parent / Path(file or path.name)
            assert target.exists(), f"{path.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{path.name}: {file}#{anchor}"
