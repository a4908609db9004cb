"""Fold a square pointwise layer into an earlier layer, across nodes that only move values.

A transformer's decoder has a dense layer on tokens, reshapes them to an image, and mixes its
channels once more. With as many channels out as in, no shape on the way changes.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from bnfold.engine.ir.change import Array, Component, along, same, varying_axes
from bnfold.engine.ir.graph import Blocked, Graph, Value, bypass
from bnfold.engine.ir.precision import PRECISIONS
from bnfold.engine.ops.kernels import Kernel, pointwise_kernel_of
from bnfold.engine.ops.linear import Absorbed, Linear
from bnfold.engine.ops.pass_through import Reshape, Transpose
from bnfold.options import FoldOptions


def fold_square_layers(graph: Graph, options: FoldOptions) -> bool:
    has_folded = False
    for layer in list(graph.remaining(Linear)):
        kernel = pointwise_kernel_of(layer)
        if kernel and kernel.ins == kernel.outs > 1 and (found := _source(layer.inputs[0], kernel)):
            source, between = found
            if _absorb(source, kernel):
                for value in between:
                    value.altered = True
                layer.rewritten = False
                bypass(layer)
                has_folded = True
    return has_folded


def _source(value: Value, kernel: Kernel) -> tuple[Linear, list[Value]] | None:
    """The layer whose channels these are, in their order, and the tensors on the way."""
    numbers = np.arange(2.0, 2 + kernel.ins)
    probe, between = along(kernel.axis, numbers), list[Value]()
    while (
        not value.fixed and len(value.users) == 1 and (node := value.producer) and not node.locked
    ):
        between.append(value)
        if isinstance(node, Linear):
            is_same_order = varying_axes(probe) == {node.axis} and probe.size == numbers.size
            is_whole = node.geometry and node.weight.groups == 1 and len(between) > 1
            is_found = is_whole and is_same_order and same(probe.reshape(-1), numbers)
            return (node, between) if is_found else None
        if not isinstance(node, Transpose | Reshape):
            return None
        try:
            (probe,) = node.backward(probe, Component.SCALE)
        except Blocked:
            return None
        value = node.inputs[0]
    return None


def _absorb(layer: Linear, kernel: Kernel) -> bool:
    """False, with no change, if the product does not fit the layer's type."""
    old = replace(layer)
    matrix = kernel.weight().reshape(kernel.outs, kernel.ins)

    @cache
    def weight() -> Array:
        product = old.folded_weight(PRECISIONS["float64"])
        (rows,) = old.weight.view(product)
        rows[:] = np.tensordot(matrix, rows, 1)
        return product

    bias = matrix @ old.bias + (kernel.bias() if kernel.bias else 0)
    layer.weight, layer.state = replace(old.weight, load=weight), Absorbed(bias)
    try:
        layer.check()
    except Blocked:
        layer.weight, layer.state = old.weight, old.state
        return False
    layer.is_reweighed = layer.rewritten = True
    return True
