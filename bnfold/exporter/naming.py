"""Give the user's names back to what torch and its optimizer have renamed."""

import itertools
from collections.abc import Sequence

from onnx import ModelProto
from onnx_ir.passes.common import NameFixPass
from onnxscript import ir

from bnfold.onnx_model import protos
from bnfold.torch_model.names import Names, user_path


def name_ends(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """By position. Outputs past the names keep theirs."""
    graph, seen = model.graph, set[ir.Value]()
    for index, value in enumerate(graph.outputs):
        # A tensor has one name, so one that is an input or another output too needs a copy.
        if value in seen or value.producer() is None:
            node = ir.node("Identity", [value])
            node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
            graph.append(node)
            graph.outputs[index] = node.outputs[0]
        seen.add(value)
    # The pass below would do this too, but in onnx-ir 0.1.16 it fails on an initializer.
    for name in graph.initializers.keys() & {*inputs, *outputs}:
        spare = (name + "_" * count for count in itertools.count(1))
        graph.initializers[name].name = next(n for n in spare if n not in graph.initializers)
    for values, names in (graph.inputs, inputs), (graph.outputs, outputs):
        for value, name in zip(values, names, strict=False):
            value.name = name
    # It renames whatever else has one of these names.
    NameFixPass()(model)


def name_norms(model: ModelProto, names: Names) -> None:
    """After the module that holds their statistics, since a tracer can lose track of calls."""
    stored = {tensor.name for tensor in model.graph.initializer}
    stored |= {node.output[0] for node in protos.nodes(model) if node.op_type == "Identity"}
    for node in protos.nodes(model):
        if node.op_type == "BatchNormalization":
            held = (name for name in node.input[:0:-1] if name in stored)
            paths = (user_path(name).rpartition(".")[0] for name in held)
            if path := next((path for path in paths if path in names.modules), None):
                node.name = names.of(path, node.name.rpartition(".")[2])
