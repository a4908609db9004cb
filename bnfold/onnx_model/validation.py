"""The structure that folding relies on. onnx.checker would also refuse many models that run."""

from __future__ import annotations

from graphlib import CycleError, TopologicalSorter

from onnx import GraphProto, ModelProto, helper

from bnfold import protos
from bnfold.errors import InputError

MAX_NESTING = 24


def validate(model: ModelProto) -> None:
    """Raise InputError for a broken graph, and put the nodes of a sound one in running order."""
    if not model.graph.output:
        raise InputError("the model has no outputs")
    if not model.opset_import:
        raise InputError("the model names no opset; the file may be truncated")
    _check_nesting(model.graph, 0)
    _check_graph(model.graph, set())
    known_types = set(helper.get_all_tensor_dtypes())
    for tensor in protos.tensors(model):
        if tensor.data_type not in known_types or min(tensor.dims, default=0) < 0:
            raise InputError(f"tensor {tensor.name} has an unknown type or a negative size")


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
