"""The structure that folding relies on. onnx.checker would also refuse many models that run."""

from collections.abc import Iterator
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, defs, helper

from bnfold.errors import InputError
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.functions import Functions

MAX_NESTING = 24


def validate(model: ModelProto) -> None:
    """Raise InputError for a broken graph, and put the nodes of a sound one in running order."""
    if not model.graph.output:
        raise InputError("the model has no outputs")
    if not model.opset_import:
        raise InputError("the model names no opset; the file may be truncated")
    _check_nesting(model.graph, 0)
    # Protobuf hands out text that is no UTF-8 as bytes.
    if damaged := next((name for name in _names(model) if isinstance(name, bytes)), None):
        raise InputError(f"the name {damaged!r} is no UTF-8; the file may be damaged")
    _check_types(model)
    _check_signatures(model)
    _check_first_layers(model.graph)
    _check_graph(model.graph, set())
    Functions(model).check_size()


def _names(model: ModelProto) -> Iterator[str | bytes]:
    yield from (opset.domain for opset in model.opset_import)
    for node in protos.nodes(model):
        yield from (node.name, node.op_type, node.domain, node.overload, *node.input, *node.output)
        yield from (item.name for item in node.attribute)
    for value in protos.declared_values(model):
        yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    for tensor in protos.tensors(model):
        yield from (tensor.name, *(entry.value for entry in tensor.external_data))


def _check_types(model: ModelProto) -> None:
    known = set(helper.get_all_tensor_dtypes())
    for tensor in protos.tensors(model):
        if tensor.data_type not in known or min(tensor.dims, default=0) < 0:
            raise InputError(f"tensor {tensor.name} has an unknown type or a negative size")
    for value in protos.declared_values(model):
        if (declared := value.type.tensor_type.elem_type) and declared not in known:
            raise InputError(f"tensor {value.name} has an unknown type")


def _check_signatures(model: ModelProto) -> None:
    opset = protos.opset_of(model)
    # Nothing is known of the operators of a later opset.
    if not 0 < opset <= defs.onnx_opset_version():
        return
    for graph in protos.graphs(model.graph):
        for node in graph.node:
            if flaw := _signature_flaw(node, opset):
                name = node.name or next(iter(node.output), "a node")
                raise InputError(f"{name} is a malformed {node.op_type}: {flaw}")


def _signature_flaw(node: NodeProto, opset: int) -> str | None:
    inputs, outputs, attribute_types = _signature(protos.op_of(node), opset)
    if len(node.input) < inputs or len(node.output) < outputs:
        return "it lacks an input or an output"
    for item in node.attribute:
        if attribute_types.get(item.name, item.type) != item.type:
            return f"its attribute {item.name} has the wrong type"
    return None


@cache
def _signature(op: str, opset: int) -> tuple[int, int, dict[str, int]]:
    """The fewest inputs and outputs that an operator takes, and the types of its attributes."""
    if not defs.has(op, opset):
        return 0, 0, {}
    schema: Any = defs.get_schema(op, opset)
    types = {name: int(item.type) for name, item in schema.attributes.items()}
    return schema.min_input, schema.min_output, types


def _check_first_layers(graph: GraphProto) -> None:
    """onnxruntime 1.23 ends the whole process on a convolution of the wrong rank."""
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.input}
    ranks |= {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    for node in (node for node in graph.node if protos.op_of(node) == "Conv"):
        known = [ranks[name] for name in node.input[:2] if ranks.get(name)]
        if len(set(known)) > 1:
            raise InputError(
                f"{node.name or node.op_type} has an input of rank {known[0]}, "
                f"and a weight of rank {known[1]}"
            )


def _check_nesting(graph: GraphProto, depth: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"its subgraphs are nested more than {MAX_NESTING} deep")
    for node in graph.node:
        for body in protos.bodies(node):
            _check_nesting(body, depth + 1)


def _check_graph(graph: GraphProto, outer: set[str]) -> None:
    given = protos.given_names(graph)
    writers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in writers or name in given:
                raise InputError(f"tensor {name} is written twice")
            writers[name] = index
    known = outer | given | writers.keys()
    needs = {}
    for index, node in enumerate(graph.node):
        names = protos.reads(node)
        if missing := [name for name in names if name not in known]:
            raise InputError(
                f"{node.name or node.op_type} reads {missing[0]}, which nothing writes"
            )
        needs[index] = [writers[name] for name in names if name in writers]
        for body in protos.bodies(node):
            _check_graph(body, known)
    if missing := [value.name for value in graph.output if value.name not in known]:
        raise InputError(f"nothing writes the output {missing[0]}")
    if any(need >= index for index, earlier in needs.items() for need in earlier):
        _sort(graph, needs)


def _sort(graph: GraphProto, needs: dict[int, list[int]]) -> None:
    try:
        ordered = [graph.node[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        node = graph.node[error.args[1][0]]
        raise InputError(f"the graph has a cycle through {node.name or node.op_type}") from None
    del graph.node[:]
    graph.node.extend(ordered)
