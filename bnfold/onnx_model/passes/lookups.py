"""Store what a Gather looks up in a small constant table, such as an attention's biases.

A runtime does that as it loads a float model. Once the table is quantized it no longer can, and
repeats the lookup in every run.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

from onnx import NodeProto

from bnfold.engine.passes.schedule import matches
from bnfold.errors import InputError
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.building import store
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.pruning import prune, used_names

_MAX_VALUES = 2**20


def store_lookups(model: OnnxModel, keep: Sequence[str]) -> None:
    graph = model.proto.graph
    gathers = [
        (index, node)
        for index, node in enumerate(graph.node)
        if protos.op_of(node) == "Gather" and not any(matches(node.name, p) for p in keep)
    ]
    # Before IR version 4, every initializer has to be an input too.
    if not gathers or model.proto.ir_version < 4:
        return
    constants, used = Constants(model, graph), used_names(graph)
    for index, node in reversed(gathers):
        name = node.output[0]
        # What cannot be computed here is left to the runtime.
        with suppress(InputError):
            if name in constants and name in used and _is_small_float(node, constants):
                store(graph, name, constants[name])
                del graph.node[index]
    prune(model.proto, used)


def _is_small_float(gather: NodeProto, constants: Constants) -> bool:
    table, indices = map(constants.header, gather.input)
    entries = math.prod(table.shape)
    row = entries // max(table.shape[protos.attributes(gather).get("axis", 0)], 1)
    return table.dtype.kind == "f" and max(entries, row * math.prod(indices.shape)) <= _MAX_VALUES
