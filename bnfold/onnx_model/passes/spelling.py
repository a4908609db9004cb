"""Of two ways to write the same, the one that other runtimes read rightly."""

import numpy as np
from onnx import ModelProto, TensorProto

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.building import set_attributes, store


def portable_slope(slope: float) -> float:
    """OpenCV takes any Mul after a HardSigmoid with a slope of exactly 1/6 for a hard-swish."""
    return 0.1666667 if np.float32(slope) == np.float32(1 / 6) else slope


def respell_hard_sigmoids(model: ModelProto) -> None:
    for node in protos.nodes(model):
        for item in node.attribute if protos.op_of(node) == "HardSigmoid" else ():
            if item.name == "alpha":
                item.f = portable_slope(item.f)


def name_kernel_shapes(model: ModelProto) -> None:
    """OpenCV 4 does not take them from the weights."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in protos.nodes(model):
        is_layer = protos.op_of(node) in ("Conv", "ConvTranspose") and node.input[1] in shapes
        if is_layer and "kernel_shape" not in protos.attributes(node):
            set_attributes(node, kernel_shape=shapes[node.input[1]][2:])


def drop_inner_shapes(model: ModelProto) -> None:
    """tract refuses a size under another name than its own, and onnxruntime trusts a wrong one."""
    for graph in protos.graphs(model.graph):
        graph.ClearField("value_info")


def unshare_zero_points(model: ModelProto) -> None:
    """With its exact INT8 kernels, onnxruntime cannot load weights that share their zero points."""
    graph, fresh, used = model.graph, FreshNames(model), set[str]()
    signed = (t for t in graph.initializer if t.data_type == TensorProto.INT8)
    points = {tensor.name: tensor for tensor in signed if len(tensor.dims) < 2}
    for node in graph.node:
        if node.op_type == "QuantizeLinear":
            continue
        for index, name in enumerate(node.input):
            if name in points and name in used:
                node.input[index] = store(graph, fresh(name), points[name])
            used.add(name)
