"""`--save-test-data`: inputs and the original's outputs, for a check on another device."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import bnfold
from tests import modules
from tests.nets import block, noise, run


def read(folder):
    return [
        numpy_helper.to_array(onnx.load_tensor(folder / f"{n}_0.pb")) for n in ("input", "output")
    ]


def test_a_fold_saves_what_verify_reads_and_replaces_only_its_own(cli):
    onnx.save(block(), "m.onnx")
    cli("fold", "m.onnx", "--save-test-data", "data")
    sets = sorted(Path("data").iterdir())
    assert len(sets) == 3
    for x, y in map(read, sets):
        np.testing.assert_array_equal(run(block(), {"x": x})[0], y)
    cli("verify", "m.onnx", "m.folded.onnx", "--inputs", "data")

    Path("data/notes.txt").write_text("mine")
    bnfold.fold(block(), x := noise(block(), 2)["x"], save_test_data="data", verify=False)
    assert sorted(path.name for path in Path("data").iterdir()) == ["notes.txt", "test_data_set_0"]
    np.testing.assert_array_equal(read(sets[0])[0], x)

    onnx.save_tensor(numpy_helper.from_array(x), theirs := sets[0] / "input_0.pb")
    before = theirs.read_bytes()
    assert "did not write" in cli("fold", "m.onnx", "--save-test-data", "data", status=2).stderr
    assert theirs.read_bytes() == before


def test_a_full_disk_leaves_the_earlier_sets(tmp_path, monkeypatch):
    bnfold.fold(block(), save_test_data=tmp_path)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(Path, "write_bytes", Mock(side_effect=OSError("No space left on device")))
    with pytest.raises(bnfold.BnfoldError, match="No space"):
        bnfold.fold(block(), save_test_data=tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("options", [{"raw_input": "uint8,nhwc"}, {"dtype": "float16"}])
def test_an_exports_data_is_in_the_files_own_types(tmp_path, options):
    model, path = modules.trained(modules.network()), tmp_path / "m.onnx"
    bnfold.export(model, torch.rand(2, 3, 8, 8), path, save_test_data=tmp_path / "data", **options)
    sets = list((tmp_path / "data").iterdir())
    assert len(sets) == 3
    for x, y in map(read, sets):
        (found,) = run(str(path), {"input": x})
        assert (found.dtype, found.shape) == (y.dtype, y.shape)
        np.testing.assert_allclose(found, y, atol=5e-3)
