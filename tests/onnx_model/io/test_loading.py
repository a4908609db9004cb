"""A bad file gets one message, with its name and the cause."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import bnfold
from tests.nets import Net, assert_same, block, build
from tests.onnx_model.files import python, save_external, snapshot, wide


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


def doubling_functions(levels):
    model, call = build(lambda n: n.Relu(n.image())), {"op_type": "Relu"}
    model.opset_import.add(domain="local", version=1)
    for level in range(levels):
        nodes = [helper.make_node(inputs=[x], outputs=[y], **call) for x, y in ("ab", "bc")]
        call = {"op_type": f"F{level}", "domain": "local"}
        model.functions.append(
            helper.make_function("local", f"F{level}", ["a"], ["c"], nodes, model.opset_import)
        )
    model.graph.node[0].MergeFrom(onnx.NodeProto(**call))
    return model.SerializeToString()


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
    "short gamma": (gamma([1, 2, 3]), "BN bn1: its gamma has length 3"),
    "nan gamma": (gamma([1, 2, 3, np.nan]), "BN bn1: its gamma is not finite"),
    "short weight": (edited(lambda g: setattr(g.initializer[1], "raw_data", b"abcd")), "damaged"),
    "nesting": (nested(28), "nested more than 24 deep"),
    "functions": (doubling_functions(21), "expand to more than 1,048,576 nodes"),
    "name": (block().SerializeToString().replace(b"bn1", b"bn\xff"), "is no UTF-8"),
    "type": (
        edited(lambda g: setattr(g.input[0].type.tensor_type, "elem_type", 99)),
        "x has an unknown type",
    ),
    "attribute": (
        edited(lambda g: g.node[0].attribute.append(helper.make_attribute("group", "one"))),
        "its attribute group has the wrong type",
    ),
    "operand": (edited(lambda g: g.node[2].ClearField("input")), "lacks an input"),
}


@pytest.mark.parametrize("command", ["fold bad.onnx", "verify bad.onnx bad.onnx"])
@pytest.mark.parametrize(("content", "cause"), BAD.values(), ids=BAD)
def test_a_bad_file_is_named_with_its_cause(cli, content, cause, command):
    Path("bad.onnx").write_bytes(content)
    (line,) = cli(*command.split(), status=2).stderr.splitlines()
    assert line.startswith("error: bad.onnx: ")
    assert cause in line
    assert snapshot() == {Path("bad.onnx"): content}


def test_a_recurrent_bias_of_the_wrong_shape():
    def make(n):
        weights = n.weight(1, 2, 4), n.weight(1, 2, 2), n.signed(2, 2)
        return n.RNN(n.Mul(n.input(3, 1, 4), n.signed(4)), *weights, hidden_size=2)

    with pytest.raises(bnfold.BnfoldError, match="bias does not fit"):
        bnfold.fold(build(make), verify=False)


def test_bench_names_the_model_that_does_not_run(cli):
    onnx.save(block(), "good.onnx")
    Path("short.onnx").write_bytes(gamma([1, 2, 3]))
    Path("odd.onnx").write_bytes(edited(lambda g: setattr(g.node[2], "op_type", "Odd")))
    assert "short.onnx: BN bn1" in cli("bench", "good.onnx", "short.onnx", status=2).stderr
    assert "odd.onnx could not be run" in cli("bench", "good.onnx", "odd.onnx", status=3).stderr


def test_any_damaged_byte_gives_a_result_or_one_of_our_errors(tmp_path):
    model = build(lambda n: n.Sigmoid(n.bn(n.conv(n.input("n", 2, 4, 4), 2, 2, (1, 1)), 2)))
    content, refused = model.SerializeToString(), 0
    flips = np.random.default_rng(0).choice([1, 8, 64, 128], len(content))
    for index, flip in enumerate(flips):
        damaged = bytearray(content)
        damaged[index] ^= flip
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            assert bnfold.fold(tmp_path / "m.onnx").report.check
        except bnfold.BnfoldError:
            refused += 1
    assert 0 < refused < len(content)


def test_the_links_of_a_hub_cache_are_followed(cli):
    save_external(wide(), "blobs/m.onnx")
    Path("snapshot").mkdir()
    for name, blob in ("m.onnx", "1a"), ("weights.bin", "2b"):
        Path("blobs", name).rename(f"blobs/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    cli("fold", "snapshot/m.onnx", "-o", "out.onnx")
    assert_same(wide(), "out.onnx")


@pytest.mark.parametrize(("digest", "status"), [("b" * 64, 0), ("private", 2)])
def test_blobs_may_be_links_into_a_store_but_nowhere_else(cli, digest, status):
    save_external(wide(), "snapshot/m.onnx")
    Path("blobs").mkdir()
    for name, blob in ("m.onnx", "a" * 64), ("weights.bin", digest):
        Path("store", blob[:2]).mkdir(parents=True)
        Path("snapshot", name).rename(f"store/{blob[:2]}/{blob}")
        Path("blobs", blob).symlink_to(f"../store/{blob[:2]}/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    cli("fold", "snapshot/m.onnx", "-o", "out.onnx", status=status)


def in_function(model, tensor):
    node = helper.make_node("Constant", [], ["y"], value=tensor)
    model.functions.append(
        helper.make_function("local", "F", [], ["y"], [node], model.opset_import)
    )


def in_default_of_function(model, tensor):
    default = helper.make_attribute("body", helper.make_graph([], "g", [], [], [tensor]))
    model.functions.add(domain="local", name="F", attribute_proto=[default])


PLACES = {
    "graph": lambda model, tensor: model.graph.initializer.append(tensor),
    "function": in_function,
    "default": in_default_of_function,
    "training": lambda model, tensor: model.training_info.add().algorithm.initializer.append(
        tensor
    ),
}


@pytest.mark.parametrize("store", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("../other.bin", "without '..'"),
        ("{root}/other.bin", "relative path"),
        ("link.bin", "leads outside"),
        ("absent.bin", "is missing"),
        ("short.bin", "too short"),
        pytest.param("x" * 300, "cannot be read", id="long"),
    ],
)
def test_external_data_must_be_whole_and_beside_the_model(cli, monkeypatch, location, cause, store):
    Path("in").mkdir()
    Path("other.bin").write_bytes(bytes(16))
    Path("in/short.bin").write_bytes(bytes(15))
    Path("in/link.bin").symlink_to("../other.bin")
    tensor = TensorProto(name="t", data_type=1, dims=[4], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location.format(root=Path.cwd()))
    model = block()
    store(model, tensor)
    Path("in/m.onnx").write_bytes(model.SerializeToString())
    assert cause in cli("fold", "in/m.onnx", status=2).stderr
    monkeypatch.chdir("in")
    assert cause in cli("fold", "m.onnx", status=2).stderr


def sum_of_large_constants(n):
    return n.Sum(*(n.ConstantOfShape([2**24]) for _ in range(100)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda n: n.Mul(n.image(), n.ConstantOfShape([10**5, 10**5])), "over the limit"),
        (lambda n: n.Mul(n.image(), sum_of_large_constants(n)), "over the limit"),
        (lambda n: n.bn(n.conv(n.input(1, 4, 10**5, 10**5))), "generates at most"),
    ],
    ids=["constant", "many constants", "input"],
)
def test_huge_sizes_are_refused_under_a_memory_cap(tmp_path, make, cause):
    n = Net()
    onnx.save(n.model(n.info(make(n))), tmp_path / "m.onnx")
    cap = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**32,) * 2)"
    done = python(f"{cap}; from bnfold.cli import main; main()", "fold", tmp_path / "m.onnx")
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
