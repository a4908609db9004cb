"""Store a weight that every run would normalize again: weight standardization, weight norm."""

from bnfold.engine.ir.graph import Graph
from bnfold.engine.ops.linear import Linear
from bnfold.options import FoldOptions


def store_normalized_weights(graph: Graph, options: FoldOptions) -> bool:
    layers = [n for n in graph.remaining(Linear) if n.weight.is_normalized and not n.locked]
    new = [layer for layer in layers if not layer.is_reweighed]
    for layer in new:
        layer.is_reweighed = layer.rewritten = True
    return bool(new)
