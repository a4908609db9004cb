"""An export's weights pass through onnxscript's IR as arrays."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxscript import ir

from bnfold.exporter.weights import from_ir, to_ir


def holding(values):
    weight = ir.Value(name="weight", const_value=ir.Tensor(values))
    node = ir.node("Identity", [weight])
    graph = ir.Graph([], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 21})
    return ir.Model(graph, ir_version=10)


def written(model):
    (tensor,) = onnx.load_from_string(model.serialized()).graph.initializer
    return onnx.numpy_helper.to_array(tensor)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_the_file_has_the_values_from_the_time_of_the_trace(dtype):
    parameter = np.arange(6).reshape(2, 3).astype(dtype).T
    model = from_ir(to_ir(from_ir(holding(parameter))))
    parameter[:] = 0
    assert (written(model).dtype, written(model).tolist()) == (dtype, [[0, 3], [1, 4], [2, 5]])


def test_a_weight_is_copied_once():
    first = from_ir(holding(np.ones((2, 3), np.float32)))
    second = from_ir(to_ir(first))
    arrays = [model.array(model.proto.graph.initializer[0]) for model in (first, second)]
    assert np.shares_memory(*arrays)
