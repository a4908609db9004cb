"""The README's examples run, and the output that it shows is the demo's."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import torch

from tests.modules import trained

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()


def blocks(language, page=README):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_commands_run(cli):
    shutil.copytree(ROOT / "models", "models")
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    # The one that downloads weights has a test of its own.
    commands = [line for line in lines if line.startswith("bnfold ") and "timm:" not in line]
    assert commands
    for command in commands:
        cli(*shlex.split(command, comments=True)[1:])


def test_the_python_examples_run(cli):
    shutil.copytree(ROOT / "models", "models")
    (example,) = blocks("python")
    exec(example, {})
    assert list(Path().glob("*.onnx"))


def test_the_demo_prints_what_is_shown(cli):
    def steady(text):
        """Rounding errors differ from one processor to the next."""
        return re.sub(r"\d\.\de-\d\d|\(\d+\)", "#", text)

    shutil.copytree(ROOT / "models", "models")
    Path("build").mkdir()
    (command,) = re.findall(r"bin/bnfold (.*)", (ROOT / "Makefile").read_text())
    assert steady(cli(*command.split()).stdout) in steady(blocks("console")[0])


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_recipe_for_deployment_runs(cli):
    page = (ROOT / "docs/deploying.md").read_text()
    Path("net.py").write_text(
        "from tests.modules import network, nn\n"
        "def build(num_classes): return network().append(nn.Linear(4, num_classes))"
    )
    raw, averaged = (trained(runpy.run_path("net.py")["build"](7), seed) for seed in range(2))
    torch.save({"state_dict": raw.state_dict(), "state_dict_ema": averaged.state_dict()}, "last.pt")
    cli(*shlex.split(blocks("sh", page)[0].replace("\\\n", ""))[1:])
    exec(blocks("python", page)[0], found := {})
    x = (found["frames"][..., ::-1] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    want = averaged(torch.tensor(x).permute(0, 3, 1, 2).float())
    torch.testing.assert_close(torch.tensor(found["logits"]), want, rtol=1e-4, atol=1e-4)
