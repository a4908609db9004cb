"""The README's examples run, and the output that it shows is the demo's."""

import re
import shlex
import shutil
from pathlib import Path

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
