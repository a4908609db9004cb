"""No two runtimes draw the same random numbers. So for a check, both sides get a fixed pattern.

Value `i` of each draw is `(i * STEP % PERIOD + 0.5) / PERIOD` of the way from `low` to `high`.
"""

from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.building import Builder, replace_nodes
from bnfold.onnx_model.model import OnnxModel

STEP, PERIOD = 37, 101
# A uniform pattern of this half-width has a variance of one.
UNIT_SPREAD = 3**0.5
_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_MARK = "bnfold pattern"
_OLDEST_OPSET, _CAST_LIKE_OPSET = 11, 15


def has_draws(model: ModelProto) -> bool:
    return any(map(_is_draw, protos.nodes(model)))


def has_fixed_draws(model: ModelProto) -> bool:
    return any(node.doc_string == _MARK for node in protos.nodes(model))


def with_fixed_draws(model: OnnxModel) -> OnnxModel:
    opset = protos.opset_of(model.proto)
    if opset < _OLDEST_OPSET or not has_draws(model.proto):
        return model
    copy = replace(model.copy(), warnings=model.warnings)
    fresh = FreshNames(copy.proto)
    for graph in reversed(list(protos.graphs(copy.proto.graph))):
        draws = {index: node for index, node in enumerate(graph.node) if _is_draw(node)}
        replace_nodes(graph, {i: _pattern_for(node, fresh, opset) for i, node in draws.items()})
    return copy


def _is_draw(node: NodeProto) -> bool:
    return protos.op_of(node) in _DRAWS


def _pattern_for(draw: NodeProto, fresh: FreshNames, opset: int) -> list[NodeProto]:
    given, node = protos.attributes(draw), Builder(fresh, f"{draw.output[0]} pattern")
    constant = node.constant
    low, high = given.get("low", 0.0), given.get("high", 1.0)
    if "Normal" in draw.op_type:
        mean, spread = given.get("mean", 0.0), given.get("scale", 1.0) * UNIT_SPREAD
        low, high = mean - spread, mean + spread
    shape = node("Shape", draw.input[0]) if draw.input else constant(given["shape"])
    counted = node("Range", constant(0), node("ReduceProd", shape, keepdims=0), constant(1))
    steps = node("Mod", node("Mul", counted, constant(STEP)), constant(PERIOD))
    table = low + (high - low) * (np.arange(PERIOD) + 0.5) / PERIOD
    values = node("Reshape", node("Gather", constant(table, np.float32), steps), shape)
    if draw.input and "dtype" not in given and opset >= _CAST_LIKE_OPSET:
        node("CastLike", values, draw.input[0])
    else:
        node("Cast", values, to=given.get("dtype", TensorProto.FLOAT))
    node.nodes[-1].doc_string = _MARK
    return node.ending_in(draw.output[0])
