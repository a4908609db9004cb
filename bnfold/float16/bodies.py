"""The bodies of If and Loop, each as a model of its own with the values that it is run on."""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from bnfold.arrays import Arrays
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.building import store
from bnfold.onnx_model.model import OnnxModel
from bnfold.runtime.runner import Run

OPERATORS = ("If", "Loop")
_MAX_STEPS = 2**10


def as_model(outer: OnnxModel, body: GraphProto, types: dict[str, int]) -> OnnxModel | None:
    """What it reads from outside becomes inputs and weights. None unless all of that is tensors."""
    source = outer.proto
    proto = ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
    proto.graph.CopyFrom(body)
    stored = protos.stored_tensors(source.graph)
    for name in dict.fromkeys(protos.captured_by(body)):
        if name in stored:
            store(proto.graph, name, stored[name])
        else:
            proto.graph.input.add(name=name)
    for value in (*proto.graph.input, *proto.graph.output):
        if not types.get(value.name):
            return None
        value.CopyFrom(helper.make_tensor_value_info(value.name, types[value.name], None))
    return OnnxModel(proto, outer.folder, pending=outer.pending)


def feeds_of(
    node: NodeProto, attribute: str, body: OnnxModel, run: Run, values: Arrays
) -> Iterator[Arrays]:
    """What the body gets in one run of the graph around it, which has computed `values`."""
    graph = body.proto.graph
    outside = {value.name: values[value.name] for value in graph.input if value.name in values}
    if node.op_type == "If":
        if bool(values[node.input[0]]) == (attribute == "then_branch"):
            yield outside
        return
    most, goes_on, *carried = (values.get(name) for name in node.input)
    state = [np.array(True) if goes_on is None else goes_on, *carried]
    for step in range(_MAX_STEPS if most is None else min(_MAX_STEPS, most.item())):
        if goes_on is not None and not state[0]:
            return
        own = zip(graph.input, [np.array(step), *state], strict=False)
        feed = outside | {value.name: np.asarray(x) for value, x in own}
        yield feed
        results = run(feed)
        state = [results[value.name] for value in graph.output[: len(state)]]


def put_back(outer: OnnxModel, body: GraphProto, converted: OnnxModel, fresh: FreshNames) -> None:
    """Its weights go to the main graph, where they need not be in memory."""
    graph, shared = converted.proto.graph, protos.stored_tensors(outer.proto.graph)
    names = {}
    for tensor in graph.initializer:
        name = tensor.name
        if name not in shared or shared[name].data_type != tensor.data_type:
            names[name] = store(outer.proto.graph, fresh(name), tensor)
            if name in converted.pending:
                outer.pending[names[name]] = converted.pending[name]
    protos.rename(graph.node, names)
    # A body cannot return a tensor of the graph around it as it is.
    for name in names.keys() & {value.name for value in body.output}:
        graph.node.append(helper.make_node("Identity", [names[name]], [name]))
    for field in "node", "initializer", "value_info":
        body.ClearField(field)
    body.node.extend(graph.node)
