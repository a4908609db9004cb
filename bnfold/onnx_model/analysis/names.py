"""A graph's inputs and outputs, and fresh names for new tensors."""

from collections import Counter
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from bnfold.arrays import InputSpec
from bnfold.onnx_model import protos


def ends(graph: GraphProto) -> tuple[list[str], list[str]]:
    """The inputs that a caller must give, and the outputs."""
    stored = {tensor.name for tensor in graph.initializer}
    return [v.name for v in graph.input if v.name not in stored], [v.name for v in graph.output]


def input_specs(graph: GraphProto) -> list[InputSpec]:
    names = ends(graph)[0]
    return [spec_of(value) for value in graph.input if value.name in names]


def spec_of(value: ValueInfoProto) -> InputSpec:
    tensor = value.type.tensor_type
    if tensor.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        return InputSpec(value.name, np.dtype(object), None)
    dims = (
        dim.dim_value if dim.dim_value > 0 else dim.dim_param.strip("?") or f"{value.name}[{axis}]"
        for axis, dim in enumerate(tensor.shape.dim)
    )
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return InputSpec(value.name, dtype, tuple(dims) if tensor.HasField("shape") else None)


def rename_ends(graph: GraphProto, inputs: list[str], outputs: list[str]) -> bool:
    """By position, in place. False, and no change, if they cannot be matched one to one."""
    own = ends(graph)
    if [len(names) for names in own] != [len(inputs), len(outputs)]:
        return False
    pairs = set(zip([*own[0], *own[1]], [*inputs, *outputs], strict=True))
    names = dict(pairs)
    if not len(pairs) == len(names) == len(set(names.values())):
        return False
    taken = {name for inner in protos.graphs(graph) for name in protos.defined_names(inner)}
    # Another tensor that has one of the new names makes way.
    for name in (taken & set(names.values())) - names.keys():
        names[name] = name
        while names[name] in taken:
            names[name] += "'"
        taken.add(names[name])
    for inner in protos.graphs(graph):
        named: list[Any] = [*inner.input, *inner.output, *inner.value_info, *inner.initializer]
        for item in named:
            item.name = names.get(item.name, item.name)
    protos.rename(graph.node, names, writes=True)
    return True


class FreshNames:
    """Makes names that no tensor or node of a model has, from a stem."""

    def __init__(self, model: ModelProto) -> None:
        self._taken: set[str] = set()
        for graph in protos.graphs(model.graph):
            self._taken |= protos.defined_names(graph) | {node.name for node in graph.node}
        self._counts = Counter[str]()

    def __call__(self, stem: str) -> str:
        while True:
            self._counts[stem] += 1
            name = stem + (str(self._counts[stem]) if self._counts[stem] > 1 else "")
            if name not in self._taken:
                self._taken.add(name)
                return name
