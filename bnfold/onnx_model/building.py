"""Add nodes to a graph, as one writes a formula, and put them in the place of others."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bnfold.arrays import Array
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames


class Builder:
    """Each call returns the name of its result. The caller puts `nodes` in their place."""

    def __init__(self, fresh: FreshNames, stem: str) -> None:
        self.nodes: list[NodeProto] = []
        self.fresh, self._stem = fresh, stem

    def __call__(self, op: str, *operands: str, **attributes: Any) -> str:
        result = self.fresh(self._stem)
        self.nodes.append(helper.make_node(op, operands, [result], **attributes))
        return result

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        return self("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def ending_in(self, name: str) -> list[NodeProto]:
        """The nodes, of which the last now writes this tensor."""
        self.nodes[-1].output[0] = name
        return self.nodes


def replace_nodes(graph: GraphProto, new: Mapping[int, Sequence[NodeProto]]) -> None:
    """By their positions. An old node may be among those that take its place."""
    for index in sorted(new, reverse=True):
        del graph.node[index]
        for node in reversed(new[index]):
            graph.node.insert(index, node)


def set_attributes(node: NodeProto, **values: Any) -> None:
    protos.remove_named(node.attribute, set(values))
    node.attribute.extend(helper.make_attribute(*item) for item in values.items())


def store(graph: GraphProto, name: str, values: TensorProto | Array) -> str:
    """Add an initializer, and return its name."""
    tensor = values if isinstance(values, TensorProto) else numpy_helper.from_array(values)
    graph.initializer.append(tensor)
    graph.initializer[-1].name = name
    return name


def list_as_input(model: ModelProto, tensor: TensorProto) -> None:
    """Before IR version 4, every initializer is an input too."""
    if model.ir_version < 4 and all(value.name != tensor.name for value in model.graph.input):
        declared = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(declared)


def store_constants(model: ModelProto, kept: Collection[str]) -> None:
    """Make initializers of the main graph's Constant nodes, apart from those with these names."""
    graph, shared, names = model.graph, dict[bytes, str](), {}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and (name := node.output[0]) not in kept:
            tensor = node.attribute[0].t
            names[name] = shared.setdefault(tensor.SerializeToString(), name)
            if names[name] == name:
                store(graph, name, tensor)
            del graph.node[index]
    protos.rename(graph.node, names)
