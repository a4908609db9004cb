"""Put the preparation of an image into the model, so that a camera's frame goes straight in."""

from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from bnfold.arrays import Array
from bnfold.inputs.raw import RawInput
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import ends
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.pruning import prune, used_names

# These treat every channel alike, unless one of their constants does not.
_CHANNELWISE = ("Add", "Sub", "Mul", "Div", "Identity", "Cast")


class _Operation(NamedTuple):
    op: str
    constant: Array | None
    attributes: dict[str, Any]


def prepend_preprocessing(model: OnnxModel, raw: RawInput) -> None:
    """As nodes, in place. A fold then takes from them what it can."""
    protos.leave_ir_version_3(model.proto)
    graph, model.content = model.proto.graph, None
    value = next(value for value in graph.input if value.name == ends(graph)[0][0])
    used = used_names(graph)
    operations = _normalization(raw)
    if raw.is_bgr and not _reverse_channels(model, value.name):
        operations.append(_Operation("Gather", np.array([2, 1, 0]), {"axis": 1}))
    if operations:
        _insert_after_input(graph, value.name, operations)
    prune(model.proto, used)
    tensor = value.type.tensor_type
    tensor.elem_type = helper.np_dtype_to_tensor_dtype(raw.frame_dtype)
    if raw.is_channels_last:
        tensor.shape.dim.append(tensor.shape.dim.pop(1))


def _normalization(raw: RawInput) -> list[_Operation]:
    mean, std = (raw.mean[::-1], raw.std[::-1]) if raw.is_bgr else (raw.mean, raw.std)
    scale, shift = 1 / (raw.white * std), -mean / std
    operations = []
    # TensorRT takes bytes only as the operand of a Cast.
    if raw.frame_dtype != raw.model_dtype:
        elem_type = helper.np_dtype_to_tensor_dtype(raw.model_dtype)
        operations.append(_Operation("Cast", None, {"to": elem_type}))
    if raw.is_channels_last:
        operations.append(_Operation("Transpose", None, {"perm": [0, 3, 1, 2]}))
    if (scale != 1).any():
        operations.append(_Operation("Mul", scale.astype(raw.model_dtype), {}))
    if shift.any():
        operations.append(_Operation("Add", shift.astype(raw.model_dtype), {}))
    return operations


def _insert_after_input(graph: GraphProto, x: str, operations: list[_Operation]) -> None:
    prepared = f"{x}_prepared"
    protos.rename(graph.node, {x: prepared})
    for index, (op, constant, attributes) in enumerate(operations):
        name, operands = f"raw_input.{op.lower()}", [x]
        if constant is not None:
            operands.append(f"{name}.constant")
            graph.initializer.append(numpy_helper.from_array(constant, operands[-1]))
        x = prepared if index == len(operations) - 1 else f"{name}.output"
        graph.node.insert(index, helper.make_node(op, operands, [x], name, **attributes))


def _reverse_channels(model: OnnxModel, name: str) -> bool:
    """Have the readers of a tensor take its channels in reverse, if their constants allow that."""
    graph = model.proto.graph
    inputs = {value.name for value in graph.input}
    stored = {name: x for name, x in protos.stored_tensors(graph).items() if name not in inputs}
    reversed_tensors = {name}
    flips: list[tuple[NodeProto, int]] = []
    for node in graph.node:
        if reversed_tensors.isdisjoint(protos.reads(node)) or node.op_type in ("Shape", "Size"):
            continue
        others = [i for i, operand in enumerate(node.input) if operand not in reversed_tensors]
        if _is_ungrouped_convolution(node, stored) and 1 in others:
            flips.append((node, 1))
        elif _is_channelwise(node, others, stored):
            constants = (i for i in others if node.input[i] in stored)
            flips += [(node, i) for i in constants if stored[node.input[i]].dims[-3:-2] == [3]]
            reversed_tensors.update(node.output)
        else:
            return False
    if any(value.name in reversed_tensors for value in graph.output):
        return False
    for node, index in flips:
        values = np.flip(model.array(stored[node.input[index]]), -3)
        node.input[index] += f"_bgr{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(values, node.input[index]))
    return True


def _is_ungrouped_convolution(node: NodeProto, stored: dict[str, TensorProto]) -> bool:
    is_ungrouped = protos.attributes(node).get("group", 1) == 1
    return protos.op_of(node) == "Conv" and is_ungrouped and node.input[1] in stored


def _is_channelwise(node: NodeProto, others: list[int], stored: dict[str, TensorProto]) -> bool:
    """`others` are the positions of the operands that are not reversed."""
    if protos.op_of(node) == "Pad" and 1 < len(node.input) < 4 and node.input[1] in stored:
        return not numpy_helper.to_array(stored[node.input[1]])[1::4].any()
    return protos.op_of(node) in _CHANNELWISE and all(node.input[i] in stored for i in others)
