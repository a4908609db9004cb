"""Bad files get one message, and no file of the user's is ever lost."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import bnfold
from bnfold.onnx_model import model as model_module
from bnfold.onnx_model.model import OnnxModel
from tests.nets import Net, assert_same, block, build, ops


def wide(seed=0):
    return build(lambda n: n.conv(n.Tanh(n.bn(n.conv(n.image(8), 8, 8), 8)), 8, 8), seed=seed)


def save_external(model, path, location="weights.bin"):
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def edited(change):
    model = block()
    change(model.graph)
    return model.SerializeToString()


def gamma(values):
    def change(graph):
        tensor = next(t for t in graph.initializer if t.name == graph.node[1].input[1])
        tensor.CopyFrom(numpy_helper.from_array(np.float32(values), tensor.name))

    return edited(change)


def nested(depth):
    n = Net()
    inner = helper.make_graph([helper.make_node("Neg", ["x"], ["y0"])], "g", [], [n.info("y0")])
    other = helper.make_graph([helper.make_node("Neg", ["x"], ["z"])], "g", [], [n.info("z")])
    for level in range(1, depth):
        node = helper.make_node("If", ["c"], [f"y{level}"], then_branch=inner, else_branch=other)
        inner = helper.make_graph([node], "g", [], [n.info(f"y{level}")])
    inner.input.extend([n.info("x", [1]), n.info("c", [], bool)])
    return helper.make_model(inner).SerializeToString()


BAD = {
    "empty": (b"", "empty"),
    "truncated": (block().SerializeToString()[:900], "truncated"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
    "page": (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html></html>", "web page"),
    "checkpoint": (b"PK\x03\x04" + bytes(60), "checkpoint"),
    "safetensors": (b"\x10" + bytes(7) + b'{"w":{"dtype":1}}', "safetensors"),
    "cycle": (edited(lambda g: g.node[0].input.__setitem__(0, g.node[2].output[0])), "cycle"),
    "dangling": (
        edited(lambda g: g.node[0].input.__setitem__(0, "ghost")),
        "ghost, which nothing writes",
    ),
    "short gamma": (gamma([1, 2, 3]), "BN bn1: its gamma has 3 values"),
    "nan gamma": (gamma([1, 2, 3, np.nan]), "BN bn1: its gamma is not finite"),
    "short weight": (edited(lambda g: setattr(g.initializer[1], "raw_data", b"abcd")), "damaged"),
    "nesting": (nested(28), "nested more than 24 deep"),
}


@pytest.mark.parametrize(("content", "cause"), BAD.values(), ids=BAD)
def test_a_bad_file_is_named_with_its_cause(cli, content, cause):
    Path("bad.onnx").write_bytes(content)
    (line,) = cli("fold", "bad.onnx", status=2).stderr.splitlines()
    assert line.startswith("error: bad.onnx: ")
    assert cause in line
    assert snapshot() == {Path("bad.onnx"): content}


def test_paths_that_cannot_be_used(cli):
    onnx.save(block(), "m.onnx")
    Path("folder").mkdir()
    assert "absent.onnx: No such file" in cli("fold", "absent.onnx", status=2).stderr
    assert "folder: Is a directory" in cli("fold", "folder", status=2).stderr
    assert "does not exist" in cli("fold", "m.onnx", "-o", "no/out.onnx", status=2).stderr
    assert "not a regular file" in cli("fold", "m.onnx", "-o", "folder", status=2).stderr
    assert (
        "also uses it"
        in cli("fold", "m.onnx", "-o", "a.json", "--report", "a.json", status=2).stderr
    )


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


def test_folding_in_place_and_never_over_a_data_file(cli):
    save_external(wide(), "m.onnx")
    assert "holds the weights" in cli("fold", "m.onnx", "-o", "weights.bin", status=2).stderr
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


def test_a_model_over_the_protobuf_limit_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(model_module, "MAX_INLINE_BYTES", 1000)
    bnfold.fold(wide()).save(tmp_path / "m.onnx")
    assert len(list(tmp_path.glob("*.data"))) == 1
    assert_same(wide(), tmp_path / "m.onnx")


def test_the_links_of_a_hub_cache_are_followed(cli):
    save_external(wide(), "blobs/m.onnx")
    Path("snapshot").mkdir()
    for name, blob in ("m.onnx", "1a"), ("weights.bin", "2b"):
        Path("blobs", name).rename(f"blobs/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    cli("fold", "snapshot/m.onnx", "-o", "out.onnx")
    assert_same(wide(), "out.onnx")


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("../other.bin", "without '..'"),
        ("{root}/other.bin", "relative path"),
        ("link.bin", "leads outside"),
        ("absent.bin", "is missing"),
        ("short.bin", "too short"),
    ],
)
def test_external_data_must_be_whole_and_beside_the_model(
    cli, monkeypatch, location, cause, in_function
):
    Path("in").mkdir()
    Path("other.bin").write_bytes(bytes(16))
    Path("in/short.bin").write_bytes(bytes(15))
    Path("in/link.bin").symlink_to("../other.bin")
    tensor = TensorProto(name="t", data_type=1, dims=[4], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location.format(root=Path.cwd()))
    model = block()
    if in_function:
        node = helper.make_node("Constant", [], ["y"], value=tensor)
        model.functions.append(
            helper.make_function("local", "F", [], ["y"], [node], model.opset_import)
        )
    else:
        model.graph.initializer.append(tensor)
    Path("in/m.onnx").write_bytes(model.SerializeToString())
    assert cause in cli("fold", "in/m.onnx", status=2).stderr
    monkeypatch.chdir("in")
    assert cause in cli("fold", "m.onnx", status=2).stderr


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


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=60
    )


def test_a_kill_before_the_last_rename_leaves_the_earlier_output(cli):
    for seed in range(2):
        save_external(wide(seed), f"in{seed}/m.onnx")
    cli("fold", "in0/m.onnx", "-o", "out.onnx")
    code = """if True:
        import os, bnfold
        replace = os.replace
        os.replace = lambda a, b: os._exit(9) if str(b) == "out.onnx" else replace(a, b)
        bnfold.fold("in1/m.onnx", verify=False).save("out.onnx")"""
    assert python(code).returncode == 9
    assert_same(wide(0), "out.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda n: n.Mul(n.image(), n.ConstantOfShape([10**5, 10**5])), "over the limit"),
        (lambda n: n.bn(n.conv(n.input(1, 4, 10**5, 10**5))), "generates at most"),
    ],
    ids=["constant", "input"],
)
def test_huge_sizes_are_refused_under_a_memory_cap(tmp_path, make, cause):
    n = Net()
    onnx.save(n.model(n.info(make(n))), tmp_path / "m.onnx")
    cap = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**32,) * 2)"
    done = python(f"{cap}; from bnfold.cli import main; main()", "fold", tmp_path / "m.onnx")
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
