"""The command checks the very file that it then renames."""

from pathlib import Path

import onnx
import pytest

import bnfold
from bnfold.onnx_model.io import staging
from tests.api.test_deploying import spoiled
from tests.nets import assert_same, build
from tests.onnx_model.files import save_external


def large():
    """Its weights are large enough to be read from the file where they lie."""
    return build(lambda n: n.bn(n.conv(n.image(64), 64, 64), 64))


def names():
    return {path.name for path in Path().iterdir()}


@pytest.mark.parametrize("save", [onnx.save, save_external])
def test_the_file_is_written_once(save, cli, monkeypatch):
    save(large(), "m.onnx")
    written, real = [], staging.save

    def saving(model, path):
        real(model, path)
        written.extend(file.stat().st_ino for file in path.parent.iterdir())

    monkeypatch.setattr(staging, "save", saving)
    before = names()
    cli("fold", "m.onnx", "-o", "out.onnx")
    assert sorted(Path(name).stat().st_ino for name in names() - before) == sorted(written)
    assert_same(large(), onnx.load("out.onnx"))
    bnfold.fold("m.onnx").save("other.onnx")
    assert onnx.load("out.onnx") == onnx.load("other.onnx")


def test_a_fault_in_writing_is_caught_and_leaves_nothing(cli, monkeypatch):
    onnx.save(large(), "m.onnx")
    Path("out.onnx").write_text("earlier")
    monkeypatch.setattr(
        staging, "save", lambda model, path: onnx.save(spoiled(model.copy().native()), path)
    )
    cli("fold", "m.onnx", "-o", "out.onnx", status=1)
    assert (names(), Path("out.onnx").read_text()) == ({"m.onnx", "out.onnx"}, "earlier")
