"""Whether an If on sizes can go either way. If it cannot, another tool may rightly remove it."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from bnfold.arrays import Arrays
from bnfold.errors import CannotRun
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.shapes import TensorType
from bnfold.verification.regions.graph import GraphAdapter, Node

_USUAL_SIZES = (1, 2, 3, 8, 64, 2**16, 2**20 + 1)


def depends_on_free_sizes(
    graph: GraphAdapter, condition: str, types: Mapping[str, TensorType]
) -> bool:
    """The condition is computed for many sizes. Where that fails, it counts as dependent."""
    nodes = graph.nodes_for([condition])
    readers = [n for n in nodes if n.effect == "size" and n.inputs[0] in graph.variables]
    shapes = [types.get(node.inputs[0], TensorType()).shape for node in readers]
    if not readers:
        return False
    if None in shapes:
        return True
    arithmetic = [node for node in nodes if node not in readers]
    feeds = [
        _sizes(readers, shapes, size, stride)
        for size in _sizes_to_try(graph, nodes)
        for stride in (0, 1)
    ]
    try:
        run = graph.subgraph(arithmetic, feeds[0], [condition]).open()
        return len({bool(run(feed)[condition].all()) for feed in feeds}) > 1
    except CannotRun:
        return True


def _sizes_to_try(graph: GraphAdapter, nodes: list[Node]) -> Iterator[int]:
    yield from _USUAL_SIZES
    for name in dict.fromkeys(name for node in nodes for name in node.inputs):
        value = graph.scalar(name)
        if value is not None and 1 < value < 2**31:
            yield from (int(value) - 1, int(value), int(value) + 1)


def _sizes(
    readers: list[Node], shapes: list[tuple[int | str | None, ...] | None], size: int, stride: int
) -> Arrays:
    """What the Shape and Size nodes return, with free sizes that are equal or else all unequal."""
    feed = {}
    for node, shape in zip(readers, shapes, strict=True):
        dims = []
        for dim in shape or ():
            dims.append(dim if isinstance(dim, int) else size)
            size += 0 if isinstance(dim, int) else stride
        settings = protos.attributes(node.source)
        taken = dims[settings.get("start") : settings.get("end")]
        count = min(math.prod(dims), 2**62)
        feed[node.outputs[0]] = np.array(taken if node.op == "Shape" else count, np.int64)
    return feed
