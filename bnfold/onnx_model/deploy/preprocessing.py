"""Put the preparation of an image into the model, so that a camera's frame goes straight in."""

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from bnfold.inputs.raw import RawInput
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames, ends
from bnfold.onnx_model.building import Builder, replace_nodes, store, store_constants
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.pruning import prune, used_names

# These treat every channel alike, unless one of their constants does not.
_CHANNELWISE = ("Add", "Sub", "Mul", "Div", "Identity", "Cast")


def prepend_preprocessing(model: OnnxModel, raw: RawInput) -> None:
    """As nodes, in place. A fold then takes from them what it can."""
    protos.leave_ir_version_3(model.proto)
    graph = model.edit()
    value = next(value for value in graph.input if value.name == ends(graph)[0][0])
    used, names = used_names(graph), protos.defined_names(graph)
    reorders = raw.is_bgr and not _reverse_channels(model, value.name)
    add = Builder(FreshNames(model.proto), f"{value.name}_prepared")
    protos.rename(graph.node, {value.name: _prepared(value.name, raw, add, reorders=reorders)})
    replace_nodes(graph, {0: [*add.nodes, *graph.node[:1]]})
    store_constants(model.proto, kept=names)
    prune(model.proto, used)
    tensor = value.type.tensor_type
    tensor.elem_type = helper.np_dtype_to_tensor_dtype(raw.frame_dtype)
    if raw.is_channels_last:
        tensor.shape.dim.append(tensor.shape.dim.pop(1))


def _prepared(x: str, raw: RawInput, add: Builder, *, reorders: bool) -> str:
    mean, std = (raw.mean[::-1], raw.std[::-1]) if raw.is_bgr else (raw.mean, raw.std)
    scale, shift = 1 / (raw.white * std), -mean / std
    # TensorRT takes bytes only as the operand of a Cast.
    if raw.frame_dtype != raw.model_dtype:
        elem_type = helper.np_dtype_to_tensor_dtype(raw.model_dtype)
        x = add("Cast", x, to=elem_type, name="raw_input.cast")
    if raw.is_channels_last:
        x = add("Transpose", x, perm=[0, 3, 1, 2], name="raw_input.transpose")
    if (scale != 1).any():
        x = add("Mul", x, add.constant(scale, raw.model_dtype), name="raw_input.mul")
    if shift.any():
        x = add("Add", x, add.constant(shift, raw.model_dtype), name="raw_input.add")
    if reorders:
        x = add("Gather", x, add.constant([2, 1, 0]), axis=1, name="raw_input.gather")
    return x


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
        store(graph, node.input[index], values)
    return True


def _is_ungrouped_convolution(node: NodeProto, stored: dict[str, TensorProto]) -> bool:
    is_ungrouped = protos.attributes(node).get("group", 1) == 1
    return protos.op_of(node) == "Conv" and is_ungrouped and node.input[1] in stored


def _is_channelwise(node: NodeProto, others: list[int], stored: dict[str, TensorProto]) -> bool:
    """`others` are the positions of the operands that are not reversed."""
    if protos.op_of(node) == "Pad" and 1 < len(node.input) < 4 and node.input[1] in stored:
        return not numpy_helper.to_array(stored[node.input[1]])[1::4].any()
    return protos.op_of(node) in _CHANNELWISE and all(node.input[i] in stored for i in others)
