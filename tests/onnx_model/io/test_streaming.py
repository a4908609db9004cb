import numpy as np
import onnx
import pytest

import bnfold
from bnfold.engine.ops.linear import Linear
from bnfold.onnx_model.io.loading import load
from tests.nets import build


def wide(n):
    return n.Relu(n.bn(n.conv(n.Tanh(n.conv(n.image(64), 64, 64)), 64, 64), 64))


def test_a_snapshot_reads_large_weights_from_the_file_itself(tmp_path):
    onnx.save(model := build(wide), path := tmp_path / "m.onnx")
    snapshot = load(path).snapshot(may_point_to_file=True)
    assert snapshot.proto.ByteSize() < model.ByteSize() / 10
    assert snapshot.native() == model


@pytest.mark.parametrize("name", ["m.onnx", "modèle.onnx"])
def test_the_check_of_such_a_file_passes_a_right_fold_alone(tmp_path, monkeypatch, name):
    onnx.save(build(wide), tmp_path / name)
    (path := tmp_path / "elsewhere").mkdir()
    (path := path / "m.onnx").symlink_to(tmp_path / name)
    assert bnfold.fold(path).report.check.regions.changed == 1
    monkeypatch.setattr(Linear, "folded_bias", lambda self: np.zeros(64, np.float32))
    with pytest.raises(bnfold.NotEquivalentError):
        bnfold.fold(path)
