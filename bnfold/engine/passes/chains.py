"""Treat affine nodes that follow one another as one."""

from dataclasses import replace

import numpy as np

from bnfold.engine.ir.graph import Graph, merge_values, remove
from bnfold.engine.ops.affine import Affine


def join_chains(graph: Graph) -> None:
    """Join each chain into its last node. Its sources stay as they are until it is rewritten."""
    for second in graph.remaining(Affine):
        (between,) = second.inputs
        first = between.producer
        if not isinstance(first, Affine) or not _can_join(first, second):
            continue
        state = first.state.then(second.state)
        shift = second.precision.unless_cancelled(state.shift, second.state.shift)
        state = replace(state, shift=shift)
        is_needed = first.rewritten or second.rewritten or len(between.readers) > 1
        if len(state.axes) > 1 or not state.fits(second.precision):
            continue
        if is_needed and state.node_count > first.node_count + second.node_count:
            continue
        remove(first)
        if is_needed:
            merge_values(between, first.inputs[0])
        else:
            second.inputs = first.inputs.copy()
            second.inputs[0].readers.append(second)
        second.state, second.rewritten = state, is_needed
        second.sources, first.sources = first.sources + second.sources, []
        second.origins, first.origins = first.origins + second.origins, []


def shorten(node: Affine) -> bool:
    """Write a chain as one BN, or as a Mul and an Add, if that is fewer nodes and as accurate."""
    if node.read_only or node.state.node_count >= node.node_count or cancels(node):
        return False
    node.rewritten = True
    return True


def cancels(node: Affine) -> bool:
    """Its shift is so much larger than its result that adding it as one number loses digits."""
    limit = node.precision.max_cancellation * node.state.output_size
    return bool((np.abs(node.state.shift) > limit).any())


def _can_join(first: Affine, second: Affine) -> bool:
    (between,) = second.inputs
    if between.fixed or between.users != [second] or first.locked or second.locked:
        return False
    if first.read_only or second.read_only:
        return first.name == second.name
    return first.precision == second.precision
