"""Add a few nodes to a graph, as one writes a formula."""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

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


def store_constants(model: ModelProto, kept: Collection[str]) -> None:
    """Make initializers of the main graph's Constant nodes, apart from those with these names."""
    graph, shared, names = model.graph, dict[bytes, str](), {}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and (name := node.output[0]) not in kept:
            tensor = node.attribute[0].t
            names[name] = shared.setdefault(tensor.SerializeToString(), name)
            if names[name] == name:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
            del graph.node[index]
    protos.rename(graph.node, names)
