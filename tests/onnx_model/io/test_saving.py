"""No file of the user's is ever lost."""

import errno
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import bnfold
from bnfold.onnx_model import model as model_module
from bnfold.onnx_model.io import loading
from bnfold.onnx_model.model import OnnxModel
from tests.nets import assert_same, block, build, ops
from tests.onnx_model.files import python, save_external, snapshot, wide


def test_paths_that_cannot_be_used(cli):
    onnx.save(block(), "m.onnx")
    Path("folder").mkdir()
    assert "absent.onnx: No such file" in cli("fold", "absent.onnx", status=2).stderr
    assert "folder: Is a directory" in cli("fold", "folder", status=2).stderr
    assert "does not exist" in cli("fold", "m.onnx", "-o", "no/out.onnx", status=2).stderr
    Path("m.folded.onnx").mkdir()
    assert "not a regular file" in cli("fold", "m.onnx", status=2).stderr
    assert (
        "another format"
        in cli("fold", "m.onnx", "-o", "a.json", "--report", "a.json", status=2).stderr
    )
    assert "too long" in cli("fold", "m.onnx", "-o", "x" * 300, status=2).stderr


@pytest.mark.parametrize("mode", [0o555, 0o000], ids=["read-only", "closed"])
def test_a_folder_that_cannot_be_written(tmp_path, monkeypatch, mode):
    result, user = bnfold.fold(block()), os.geteuid()
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    Path("folder").mkdir(mode)
    os.seteuid(user or 1)  # No mode stops root.
    try:
        with pytest.raises(bnfold.BnfoldError, match=r"cannot write folder/m.onnx: Permission"):
            result.save("folder/m.onnx")
    finally:
        os.seteuid(user)
        Path("folder").rmdir()


def test_a_temporary_folder_that_cannot_be_written(cli, monkeypatch):
    save_external(wide(), "m.onnx")
    monkeypatch.setattr(tempfile, "tempdir", "absent")
    with pytest.raises(bnfold.BnfoldError, match="TMPDIR"):
        bnfold.fold("m.onnx")
    # The command checks the file beside its destination.
    assert "wrote" in cli("fold", "m.onnx").stdout


def test_neither_a_report_nor_the_default_output_replaces_the_source(cli):
    save_external(wide(), "m.folded.onnx", "weights.json")
    Path("m.onnx").symlink_to("m.folded.onnx")
    before = snapshot()
    assert "also uses it" in cli("inspect", "m.onnx", "--report", "weights.json", status=2).stderr
    assert "by a link" in cli("fold", "m.onnx", status=2).stderr
    assert snapshot() == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names of any bytes")
def test_a_path_that_is_no_utf8(cli):
    save_external(wide(), "in/m.onnx")
    folder = Path("in").rename(os.fsdecode(b"caf\xe9"))
    cli("fold", folder / "m.onnx", "-o", folder / os.fsdecode(b"\xe9.onnx"))
    folder.rename("out")
    assert_same(wide(), Path("out", os.fsdecode(b"\xe9.onnx")).rename("out/e.onnx"))


def test_spaces_other_scripts_and_capitals(cli):
    save_external(wide(), "模型 é/my model.onnx", "重み 1.bin")
    Path("模型 é/my model.onnx").rename("模型 é/my model.ONNX")
    cli("fold", "模型 é/my model.ONNX")
    assert_same(wide(), "模型 é/my model.folded.onnx")


def test_the_file_is_what_protobuf_would_write_and_a_second_fold_keeps_it(cli):
    onnx.save(wide(), "m.onnx")
    result = bnfold.fold("m.onnx")
    result.save("a.onnx")
    cli("fold", "a.onnx", "-o", "b.onnx")
    content = Path("a.onnx").read_bytes()
    assert content == result.model.SerializeToString() == Path("b.onnx").read_bytes()
    assert result.report.after.bytes == len(content)


def test_changes_to_the_model_are_saved(tmp_path):
    result = bnfold.fold(block())
    result.model.doc_string = "edited"
    result.save(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").doc_string == "edited"


def test_external_data_gives_a_model_that_stands_alone(cli):
    save_external(wide(), "in/m.onnx")
    source = snapshot()
    cli("fold", "in/m.onnx", "-o", "out.onnx")
    assert source.items() <= snapshot().items()
    assert_same(wide(), bnfold.fold("in/m.onnx").model)
    shutil.rmtree("in")
    assert len(list(Path().glob("out.onnx.*.data"))) == 1
    assert_same(wide(), "out.onnx")


@pytest.mark.parametrize("count", [7, 4099], ids=["embedded", "streamed"])
@pytest.mark.parametrize("name", sorted({*TensorProto.DataType.keys()} - {"UNDEFINED", "STRING"}))
def test_external_tensors_of_every_type_are_copied_whole(cli, name, count):
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name))
    values = (np.arange(count) % 3 > 0).astype(dtype)
    model, table = wide(), numpy_helper.from_array(values, "table")
    model.graph.initializer.append(table)
    save_external(model, "m.onnx")
    cli("fold", "m.onnx", "-o", "out.onnx", "--no-verify")
    assert table.raw_data in [tensor.raw_data for tensor in onnx.load("out.onnx").graph.initializer]
    loaded = loading.load(Path("m.onnx"))
    assert loaded.array(loaded.proto.graph.initializer[-1]).tobytes() == values.tobytes()


def test_folding_in_place_and_never_over_a_data_file(cli):
    save_external(wide(), "m.onnx")
    assert "cannot write" in cli("fold", "m.onnx", "-o", "weights.bin", status=2).stderr
    cli("fold", "m.onnx", "-o", "m.onnx")
    assert "BatchNormalization" not in ops(onnx.load("m.onnx"))
    assert_same(wide(), "m.onnx")


def test_an_old_data_file_goes_unless_a_model_still_needs_it(cli):
    for seed in range(3):
        save_external(wide(seed), f"in{seed}/m.onnx")
        cli("fold", f"in{seed}/m.onnx", "-o", "out.onnx")
        if not seed:
            shutil.copy("out.onnx", "backup.onnx")
    assert len(list(Path().glob("*.data"))) == 2
    assert_same(wide(0), "backup.onnx")
    assert_same(wide(2), "out.onnx")
    onnx.save(wide(), "whole.onnx")
    cli("fold", "whole.onnx", "-o", "out.onnx")
    assert len(list(Path().glob("*.data"))) == 1


def test_a_model_over_the_protobuf_limit_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(model_module, "MAX_INLINE_BYTES", 1000)
    bnfold.fold(wide()).save(tmp_path / "m.onnx")
    assert len(list(tmp_path.glob("*.data"))) == 1
    assert_same(wide(), tmp_path / "m.onnx")


@pytest.mark.parametrize("save", [onnx.save, save_external])
@pytest.mark.parametrize(
    ("accident", "status"),
    [(OSError(errno.ENOSPC, "No space left on device"), 2), (KeyboardInterrupt(), 130)],
)
def test_an_accident_while_writing_leaves_the_earlier_output(
    cli, monkeypatch, save, accident, status
):
    for seed in range(2):
        Path(f"in{seed}").mkdir()
        save(wide(seed), f"in{seed}/m.onnx")
    cli("fold", "in0/m.onnx", "-o", "out.onnx")
    before, chunks = snapshot(), OnnxModel.chunks

    def failing_after_a_folded_weight(model, tensor):
        yield from chunks(model, tensor)
        if tensor.name in model.pending:
            raise accident

    monkeypatch.setattr(OnnxModel, "chunks", failing_after_a_folded_weight)
    cli("fold", "in1/m.onnx", "-o", "out.onnx", "--no-verify", status=status)
    assert snapshot() == before


def test_a_kill_before_the_last_rename_leaves_the_earlier_output(cli):
    for seed in range(2):
        save_external(wide(seed), f"in{seed}/m.onnx")
    cli("fold", "in0/m.onnx", "-o", "out.onnx")
    code = """if True:
        import os, sys, bnfold
        def kill(event, args):
            if event == "os.rename" and str(args[1]) == "out.onnx":
                os._exit(9)
        sys.addaudithook(kill)
        bnfold.fold("in1/m.onnx", verify=False).save("out.onnx")"""
    assert python(code).returncode == 9
    assert_same(wide(0), "out.onnx")


def test_two_writers_leave_one_whole_model(cli):
    for seed in range(2):
        save_external(wide(seed), f"in{seed}/m.onnx")
    results = [bnfold.fold(f"in{seed}/m.onnx", verify=False) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(150):
            list(pool.map(lambda result: result.save("out.onnx"), results))
            assert len(onnx.load("out.onnx").graph.node) == 3


@pytest.mark.parametrize("name", ["o.json", "o.textproto", "o.onnxtxt", "o.ORT"])
def test_a_suffix_of_another_format_gets_no_binary_onnx(tmp_path, name):
    with pytest.raises(bnfold.BnfoldError, match="another format"):
        bnfold.fold(block()).save(tmp_path / name)


def test_a_backup_under_any_name_keeps_its_data_file(tmp_path):
    def save(seed):
        model = build(lambda n: n.bn(n.conv(n.image(16), 16, 16), 16), seed=seed)
        onnx.save(model, tmp_path / f"{seed}.onnx", save_as_external_data=True, location=f"{seed}")
        bnfold.fold(tmp_path / f"{seed}.onnx").save(tmp_path / "out.onnx")

    save(0)
    (tmp_path / "out.onnx.bak").write_bytes((tmp_path / "out.onnx").read_bytes())
    save(1)
    save(2)
    assert bnfold.verify(tmp_path / "0.onnx", tmp_path / "out.onnx.bak")
    assert len(list(tmp_path.glob("*.data"))) == 2
