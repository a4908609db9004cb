"""Models on disk, for the tests of loading and saving."""

import subprocess
import sys
from pathlib import Path

import onnx

from tests.nets import build


def wide(seed=0):
    return build(lambda n: n.conv(n.Tanh(n.bn(n.conv(n.image(8), 8, 8), 8)), 8, 8), seed=seed)


def save_external(model, path, location="weights.bin"):
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=60
    )
