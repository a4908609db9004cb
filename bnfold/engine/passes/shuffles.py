"""Put channel shuffles into the weights of the layers around them.

Shuffles, and the Concats and Splits between them, only say which channel goes where. So each tensor
that goes into such a network of nodes gets its channels sorted by where they end up, and is split
once. Each that comes out is one Concat of those pieces, and its readers get used to that order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bnfold.engine.ir.change import Component, along, varying_axes
from bnfold.engine.ir.graph import Blocked, Graph, Node, Observer, Value, merge_values, remove
from bnfold.engine.ops.pass_through import Copy, Join, Reshape, Slice, Transpose
from bnfold.engine.passes.reordering import PADDING, Reordering, with_channels
from bnfold.options import FoldOptions

# onnxruntime's fast convolutions need a multiple of this many channels.
_MULTIPLE = 4

Channel = tuple[Value, int]


class _Step(NamedTuple):
    """Nodes that give each output some of the channels of all inputs, laid end to end."""

    nodes: list[Node]
    inputs: list[Value]
    outputs: dict[Value, list[int]]
    axis: int


@dataclass
class _Piece:
    """Channels of one source that all go to the same sinks."""

    source: Value
    channels: list[int]
    sinks: tuple[Value, ...]
    value: Value | None = None


_Pieces = dict[Value, list[_Piece]]


def absorb_shuffles(graph: Graph, options: FoldOptions) -> bool:
    shuffles = list(filter(None, map(_shuffle_from, graph.remaining(Reshape))))
    if not shuffles:
        return False
    joins = filter(None, map(_join_or_slice, graph.remaining(Node)))
    places = {node: index for index, node in enumerate(graph.nodes)}
    steps = sorted([*shuffles, *joins], key=lambda step: places[step.nodes[0]])
    tried: set[Node] = set()
    for shuffle in shuffles:
        if shuffle.nodes[0] not in tried:
            network = _connected(shuffle, steps)
            if _absorb(graph, network, places):
                return True
            tried.update(step.nodes[0] for step in network)
    return False


# Finding the network


def _shuffle_from(first: Node) -> _Step | None:
    """Reshapes and Transposes that end in the same shape, and have moved nothing but channels."""
    (x,) = first.inputs
    for axis in dict.fromkeys([1 - len(x.shape or ()), -1]):
        count = x.dim(axis) if axis < 0 else None
        if isinstance(count, int) and count > 1 and (step := _shuffle_along(first, axis, count)):
            return step
    return None


def _shuffle_along(node: Node, axis: int, count: int) -> _Step | None:
    (x,), nodes, probe = node.inputs, list[Node](), along(axis, np.arange(2.0, 2 + count))
    while isinstance(node, Reshape | Transpose | Copy) and not node.locked:
        if isinstance(node, Transpose):
            moved = {a - len(node.order) for a, source in enumerate(node.order) if a != source}
            if not moved <= varying_axes(probe):
                return None
        try:
            probe = node.forward(probe, Component.SCALE)
        except Blocked:
            return None
        nodes.append(node)
        (y,) = node.outputs
        if probe.size != count:
            return None
        if varying_axes(probe) == {axis} and _has_shape_of(x, y):
            order = (probe.reshape(-1) - 2).astype(int).tolist()
            return _Step(nodes, [x], {y: order}, axis) if order != sorted(order) else None
        if y.fixed or len(y.users) != 1:
            return None
        (node,) = y.users
    return None


def _has_shape_of(x: Value, y: Value) -> bool:
    """The first size then follows from the others."""
    return bool(x.shape and y.shape and x.shape[1:] == y.shape[1:] and None not in x.shape[1:])


def _join_or_slice(node: Node) -> _Step | None:
    if node.locked:
        return None
    if isinstance(node, Join) and (ends := node.borders) and node.whole.dim(node.axis) == ends[-1]:
        cuts = pairwise(ends) if node.splits else [(0, ends[-1])]
        taken = {y: list(range(*cut)) for y, cut in zip(node.outputs, cuts, strict=True)}
        return _Step([node], node.inputs, taken, node.axis)
    if isinstance(node, Slice) and len(node.cuts) == 1:
        ((axis, cut),) = node.cuts.items()
        return _Step([node], node.inputs, {node.outputs[0]: list(cut)}, axis) if cut else None
    return None


def _connected(start: _Step, steps: list[_Step]) -> list[_Step]:
    """In running order."""
    by_value = defaultdict(list)
    for step in (step for step in steps if step.axis == start.axis):
        for value in [*step.inputs, *step.outputs]:
            by_value[value].append(step)
    pending, found = [start], set[Node]()
    while pending:
        if (step := pending.pop()).nodes[0] not in found:
            found.add(step.nodes[0])
            pending += [s for value in [*step.inputs, *step.outputs] for s in by_value[value]]
    return [step for step in steps if step.nodes[0] in found]


# Replacing it


def _absorb(graph: Graph, network: list[_Step], places: dict[Node, int]) -> bool:
    axis, routing = network[0].axis, dict.fromkeys(n for step in network for n in step.nodes)
    if (sizers := _sizers(routing)) is None:
        return False
    gone, held = routing | sizers, _channels_held(network)
    sinks = {
        y: held[y]
        for node in sorted(routing, key=places.__getitem__)
        for y in node.outputs
        if y.fixed or not gone.keys() >= {*y.readers}
    }
    sources = [x for x in held if x.producer not in routing]
    if any(len(set(channels)) < len(channels) or y.fixed for y, channels in sinks.items()):
        return False
    if any(x.producer in sizers for x in sources):
        return False
    pieces = {x: _pieces_of(x, len(held[x]), sinks) for x in sources}
    of_sink = {y: [p for x in sources for p in pieces[x] if y in p.sinks] for y in sinks}
    if sum(len(each) > 1 for each in [*pieces.values(), *of_sink.values()]) >= len(routing):
        return False
    _pad(pieces, of_sink)

    reordering = Reordering(axis)
    orders = {x: [c for piece in each for c in piece.channels] for x, each in pieces.items()}
    for y, each in of_sink.items():
        old = {channel: index for index, channel in enumerate(sinks[y])}
        orders[y] = [old.get((p.source, c), PADDING) for p in each for c in p.channels]
    if not all(reordering.add(value, order, gone) for value, order in orders.items()):
        return False
    reordering.pad_depthwise_layers(_MULTIPLE)
    new = reordering.apply()
    for node in gone:
        remove(node)
    graph.insert(new)
    joins: dict[Node, list[Node]] = defaultdict(list)
    for y in sinks:
        assert y.producer
        joins[y.producer] += _joins(y, axis, pieces, of_sink)
    graph.insert(joins)
    return True


def _channels_held(network: list[_Step]) -> dict[Value, list[Channel]]:
    """Each tensor's channels, as those of the network's sources."""
    held: dict[Value, list[Channel]] = {}
    for step in network:
        for x in (x for x in step.inputs if x not in held):
            count = x.dim(step.axis)
            assert isinstance(count, int)
            held[x] = [(x, index) for index in range(count)]
        joined = [channel for x in step.inputs for channel in held[x]]
        held |= {y: [joined[index] for index in taken] for y, taken in step.outputs.items()}
    return held


def _sizers(routing: dict[Node, None]) -> dict[Node, None] | None:
    """The nodes that work out the sizes for its Reshapes. None if others need those sizes too."""
    inner = (y for node in routing for y in node.outputs)
    pending: list[Node] = [n for y in inner for n in y.readers if isinstance(n, Observer)]
    found: dict[Node, None] = {}
    while pending:
        node = pending.pop()
        whole = node.part_of or node
        if node not in found and whole not in routing:
            if _must_stay(whole) or any(y.fixed for y in whole.outputs):
                return None
            pending += [whole, *(reader for y in whole.outputs for reader in y.readers)]
        if node not in routing:
            found[node] = None
    return found


def _must_stay(node: Node) -> bool:
    return node.locked is not None and node.locked.kind in ("in_place", "kept")


def _pieces_of(source: Value, count: int, sinks: dict[Value, list[Channel]]) -> list[_Piece]:
    readers: dict[int, list[Value]] = {index: [] for index in range(count)}
    for y, channels in sinks.items():
        for index in (index for x, index in channels if x is source):
            readers[index].append(y)
    by_sinks = defaultdict(list)
    for index, found in readers.items():
        by_sinks[tuple(found)].append(index)
    return [_Piece(source, channels, key) for key, channels in by_sinks.items()]


def _pad(pieces: _Pieces, of_sink: _Pieces) -> None:
    """Each sink gets its few further channels from a source that is split anyway."""
    for each in of_sink.values():
        if cut := [piece for piece in each if len(pieces[piece.source]) > 1]:
            cut[-1].channels += [PADDING] * (-sum(len(p.channels) for p in each) % _MULTIPLE)


def _joins(y: Value, axis: int, pieces: _Pieces, of_sink: _Pieces) -> Iterator[Node]:
    """A sink's Concat, after the Splits that no earlier one has needed."""
    for x in dict.fromkeys(piece.source for piece in of_sink[y] if not piece.value):
        if len(pieces[x]) == 1:
            pieces[x][0].value = x
            continue
        parts = [
            Value(x.name, with_channels(x, axis, len(p.channels)), altered=True) for p in pieces[x]
        ]
        for piece, part in zip(pieces[x], parts, strict=True):
            piece.value = part
        yield Join(x.name, "Split", [x], parts, axis, splits=True, rewritten=True)
    parts = [piece.value for piece in of_sink[y] if piece.value]
    if len(parts) == 1:
        merge_values(y, parts[0])
    else:
        y.altered = True
        yield Join(y.name, "Concat", parts, [y], axis, rewritten=True)
