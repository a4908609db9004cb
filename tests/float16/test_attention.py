"""What torch's attention layers bring: a batch axis that moves, and masks of zero and infinity."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import bnfold
from tests.modules import Custom
from tests.nets import build, ops, run

RNG = np.random.default_rng(0)


def model_of(nodes, shape, **constants):
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)
        for name, sizes in (("x", shape), ("y", [None] * len(shape)))
    )
    stored = [numpy_helper.from_array(np.float32(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "model", [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


@pytest.mark.parametrize("order", [(1, 0, 2), (1, 2, 0), (1, 2, 0, 3), (1, 2, 3, 0), (0, 2, 1)])
@pytest.mark.parametrize("is_read_twice", [False, True])
def test_a_product_after_a_transpose_loads_in_onnxruntime(order, is_read_twice):
    shape = [3, 4, 5, 6][: len(order)]
    nodes = [
        helper.make_node("Transpose", ["x"], ["moved"], perm=order),
        helper.make_node("MatMul", ["moved", "w"], ["product"]),
        helper.make_node("Max", ["product", "moved" if is_read_twice else "product"], ["y"]),
    ]
    model = model_of(nodes, shape, w=RNG.standard_normal([shape[order[-1]]] * 2))
    x = RNG.standard_normal(shape, np.float32)
    half = bnfold.fold(model, x, dtype="float16").model
    onnxruntime.InferenceSession(half.SerializeToString())
    np.testing.assert_allclose(run(half, {"x": x.astype("e")}), run(model, {"x": x}), atol=2e-2)
    if not is_read_twice and order[-1] != 0:
        assert ops(half)["Transpose"] == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_transformer_encoder(tmp_path, is_masked):
    def forward(m, ids):
        return m.encoder(m.table(ids), src_key_padding_mask=ids == 49 if is_masked else None)

    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    model = Custom(forward, table=nn.Embedding(50, 16), encoder=encoder).eval()
    path, ids = str(tmp_path / "m.onnx"), torch.randint(40, (2, 7))
    bnfold.export(model, ids, path, dtype="float16", input_names=["ids"])
    ids[0, 3:] = 49
    with torch.no_grad():
        np.testing.assert_allclose(run(path, {"ids": ids.numpy()})[0], model(ids), atol=3e-2)


def masking(fill):
    """No generated input has the mark."""
    nodes = [
        helper.make_node("Equal", ["x", "mark"], ["is_padding"]),
        helper.make_node("Where", ["is_padding", "fill", "zero"], ["mask"]),
        helper.make_node("Add", ["x", "mask"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["y"]),
    ]
    return model_of(nodes, [2, 8], mark=-100, fill=fill, zero=0)


def test_a_mask_is_compared_though_no_input_has_padding():
    half = bnfold.fold(masking(-np.inf), RNG.standard_normal((2, 8), "f"), dtype="float16").model
    assert bnfold.verify(masking(-np.inf), half, dtype="float16")
    assert bnfold.verify(masking(np.inf), half, dtype="float16").verdict == "different"


def transposed_product(dtype, *, is_left=True):
    def make(n):
        moved, weight = n.Transpose(n.input(4, 4, 4), perm=[1, 0, 2]), n.weight(4, 4)
        return n.Tanh(n.MatMul(moved, weight) if is_left else n.MatMul(weight, moved))

    return build(make, dtype=dtype)


@pytest.mark.parametrize("is_left", [True, False])
def test_a_file_that_would_crash_onnxruntime_gets_a_verdict(is_left):
    single, half = (transposed_product(dtype, is_left=is_left) for dtype in "fe")
    assert "optimizer is at fault" in str(bnfold.verify(half, half).notes)
    assert "crashes onnxruntime's optimizer" in bnfold.verify(single, half, dtype="float16").reason
    own = bnfold.fold(single, RNG.standard_normal((4, 4, 4), "f"), dtype="float16").model
    assert onnxruntime.InferenceSession(own.SerializeToString()).get_inputs()


@pytest.mark.filterwarnings("ignore")
def test_the_export_of_a_half_module_loads(tmp_path):
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    model = Custom(lambda m, x: m.attention(x, x, x)[0], attention=attention).half().eval()
    assert bnfold.export(model, torch.randn(2, 5, 8).half(), tmp_path / "m.onnx").check
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").get_inputs()
