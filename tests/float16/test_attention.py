"""What torch's attention layers bring: a batch axis that moves, and masks of zero and infinity."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import bnfold
from tests.modules import Custom
from tests.nets import ops, run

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
    half, x = bnfold.fold(model, dtype="float16").model, RNG.standard_normal(shape, np.float32)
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
    half = bnfold.fold(masking(-np.inf), dtype="float16").model
    assert bnfold.verify(masking(-np.inf), half, dtype="float16")
    assert bnfold.verify(masking(np.inf), half, dtype="float16").verdict == "different"
