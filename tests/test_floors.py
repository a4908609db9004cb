"""What pyproject.toml promises, the pinned run tests, and the manual installs."""

import re
from importlib.metadata import requires
from pathlib import Path

ROOT = Path(__file__).parent.parent


def floors(*extras):
    found = (re.match(r"([\w-]+)>=([\d.]+)(?:.*extra == .(\w+))?", r) for r in requires("bnfold"))
    return {match[1]: match[2] for match in found if match and match[3] in (None, *extras)}


def test_the_lowest_versions_are_the_floors():
    pins = re.findall(r"^(.+)==(.+?)(?:\.0)?$", (ROOT / "tests/lowest.txt").read_text(), re.M)
    assert dict(pins) == floors("torch", "hub")


def test_the_install_beside_the_gpu_wheel_names_every_other_dependency():
    manual = (ROOT / "docs/gpu.md").read_text()
    named = re.search(r"pip install --no-deps \.\npip install (.+)", manual)[1].split()
    assert set(named) == floors().keys() - {"onnxruntime"}
