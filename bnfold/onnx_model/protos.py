"""Ways to walk an ONNX model."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from google.protobuf.message import Message
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    defs,
    helper,
)

STANDARD_DOMAINS = ("", "ai.onnx")


def op_of(node: NodeProto) -> str:
    """The operator's name, with its domain unless it is a standard one."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def attributes(node: NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def slice_of(start: int, end: int, step: int, size: int) -> slice | None:
    """Python's slice for ONNX's, which starts at the first position where Python would take none.

    None if runtimes disagree: onnxruntime reads the largest end as "all the way" backwards too.
    """
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        return None
    return slice(max(start, -size) if step < 0 else start, end, step)


def opset_of(model: ModelProto) -> int:
    return next((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), 1)


def version_of(op: str, opset: int, domain: str = "") -> int:
    """The opset in which an operator last changed."""
    if not defs.has(op, opset, domain):
        return opset
    # All that later versions of these add is types, or other ways to spell the same.
    first = {"Constant": 1, "If": 1, "Loop": 1, "Scan": 9}.get(op, opset) if not domain else opset
    return min(first, defs.get_schema(op, opset, domain).since_version)


def bodies(node: NodeProto) -> list[GraphProto]:
    found: list[GraphProto] = []
    for item in node.attribute:
        if item.type == AttributeProto.GRAPH:
            found.append(item.g)
        elif item.type == AttributeProto.GRAPHS:
            found += item.graphs
    return found


def nested_graphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for body in bodies(node):
            yield from graphs(body)


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and every graph inside it."""
    yield graph
    yield from nested_graphs(graph.node)


def nodes(model: ModelProto) -> Iterator[NodeProto]:
    for body in (model.graph.node, *(function.node for function in model.functions)):
        yield from body
        for graph in nested_graphs(body):
            yield from graph.node


def declared_values(model: ModelProto) -> Iterator[ValueInfoProto]:
    for graph in graphs(model.graph):
        yield from (*graph.input, *graph.output, *graph.value_info)


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every stored tensor, wherever it is kept."""
    yield from _tensors_of_graph(model.graph)
    for info in model.training_info:
        yield from _tensors_of_graph(info.initialization)
        yield from _tensors_of_graph(info.algorithm)
    for function in model.functions:
        yield from _tensors_of_attributes(function.attribute_proto)
        yield from _tensors_of_attributes(item for node in function.node for item in node.attribute)


def tensors_in(holder: GraphProto | AttributeProto) -> Iterator[TensorProto]:
    if isinstance(holder, GraphProto):
        return _tensors_of_graph(holder)
    return _tensors_of_attributes([holder])


def _tensors_of_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _tensors_of_attributes(item for node in graph.node for item in node.attribute)


def _tensors_of_attributes(items: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    # Go by what an attribute holds, which need not be what its type says.
    for item in items:
        for field, content in item.ListFields():
            if not field.message_type:
                continue
            for value in [content] if isinstance(content, Message) else content:
                if isinstance(value, TensorProto):
                    yield value
                elif isinstance(value, SparseTensorProto):
                    yield from (value.values, value.indices)
                elif isinstance(value, GraphProto):
                    yield from _tensors_of_graph(value)


def stored_tensors(graph: GraphProto) -> dict[str, TensorProto]:
    """The dense tensors in a graph's own initializers and Constant nodes, by name."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if op_of(node) == "Constant" and node.attribute and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
    return stored


def reads(node: NodeProto) -> list[str]:
    """The names that a node or its bodies read."""
    return [*filter(None, node.input), *captured(node)]


def captured(node: NodeProto) -> list[str]:
    """The names that a node's bodies read from outside."""
    return [name for body in bodies(node) for name in captured_by(body)]


def captured_by(body: GraphProto) -> list[str]:
    inner, local = [name for child in body.node for name in reads(child)], defined_names(body)
    return [name for name in inner + [v.name for v in body.output] if name not in local]


def rename(holders: Iterable[NodeProto], names: Mapping[str, str], *, writes: bool = False) -> None:
    """What these nodes and their bodies read, and with `writes` what they write too."""
    for node in holders if names else ():
        for listed in (node.input, node.output) if writes else (node.input,):
            if not names.keys().isdisjoint(listed):
                listed[:] = [names.get(name, name) for name in listed]
        rename((inner for body in bodies(node) for inner in body.node), names, writes=writes)


def given_names(graph: GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names | {sparse.values.name for sparse in graph.sparse_initializer}


def defined_names(graph: GraphProto) -> set[str]:
    return given_names(graph) | {name for node in graph.node for name in node.output}


def byte_count(tensor: TensorProto) -> int:
    """The size of a tensor's data, without touching it."""
    name = TensorProto.DataType.Name(tensor.data_type)
    packed = re.fullmatch(r"(?:U?INT|FLOAT)([1-7])(E.*)?", name)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    bits = int(packed[1]) if packed else 8 * dtype.itemsize
    return -(-math.prod(tensor.dims) * bits // 8)


def remove_named(items: Any, names: set[str]) -> None:
    """From a repeated field, in place."""
    if not names:
        return
    for index in reversed(range(len(items))):
        if items[index].name in names:
            del items[index]


def leave_ir_version_3(model: ModelProto) -> None:
    """Up to there every initializer is listed as an input. From 4 on, that makes it no constant."""
    if model.ir_version < 4:
        model.ir_version = 4
        for graph in graphs(model.graph):
            remove_named(graph.input, {tensor.name for tensor in graph.initializer})
