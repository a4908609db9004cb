"""Turn a decomposed hard-swish, or its gate alone, into the operator that runtimes have for it.

With scalar arithmetic around it, a clamp is `height * clip(slope * x + middle, 0, 1) + floor`. It
is a gate if its middle is a half and its floor zero. A hard-swish is x times a gate of slope 1/6.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from bnfold.engine.ir.change import ONE
from bnfold.engine.ir.graph import Capabilities, Graph, Node, Value, remove
from bnfold.engine.ops.activations import ROUNDING, SIXTH, Clamp, HardActivation, Relu
from bnfold.engine.ops.affine import Affine, Map
from bnfold.engine.ops.pass_through import Product
from bnfold.options import FoldOptions

_LONGEST_CHAIN = 4


@dataclass(frozen=True)
class _Chain:
    """Scalar arithmetic that nothing else reads, and the tensor at its far end."""

    end: Value
    state: Map = field(default_factory=Map)
    nodes: tuple[Affine, ...] = ()


@dataclass(frozen=True)
class _Gate:
    x: Value
    y: Value
    slope: float
    height: float
    nodes: tuple[Node, ...]


def fuse_hard_swish(graph: Graph, options: FoldOptions) -> bool:
    return graph.rewire(partial(_rewrite, graph.capabilities))


def _rewrite(capabilities: Capabilities, node: Node) -> Iterator[Node]:
    if not isinstance(node, Clamp) or node.precision.dtype.name not in ROUNDING:
        return
    gates = list(_gates(node))
    products = [(gate, *found) for gate in gates for found in _products_with_its_input(gate)]
    for gate, product, factor in products:
        if gate.y.is_private and node.is_close(gate.slope, SIXTH) and not product.locked:
            node.awaits_hard_swish = not capabilities.has_hard_swish
            if capabilities.has_hard_swish:
                yield from _hard_swish(node, gate, product, factor)
            return
    # OpenVINO runs a hard sigmoid times its own input slower than the arithmetic.
    if products:
        return
    for gate in gates:
        is_sixth = node.is_close(gate.slope, SIXTH)
        if (
            len(gate.nodes) > 1
            and node.is_close(gate.height, 1)
            and (is_sixth or capabilities.has_any_slope)
        ):
            for old in gate.nodes:
                remove(old)
            slope = SIXTH if is_sixth else gate.slope
            yield HardActivation(
                node.name, "HardSigmoid", [gate.x], [gate.y], slope, rewritten=True
            )
            return


def _gates(clamp: Clamp) -> list[_Gate]:
    """The ways to read it as a gate: those with the usual slope first, and then the longest."""
    gates = []
    for core, low, high in _cores(clamp):
        width = high - low
        if not 0 < width < math.inf:
            continue
        for before in _chains_to(core[0].inputs[0]):
            inner = before.state.then(clamp.inner)
            slope, middle = float(inner.scale) / width, (float(inner.shift) - low) / width
            for after in _chains_from(core[-1].outputs[0]):
                scale = float(after.state.scale)
                floor = low / width + float(after.state.shift) / (scale * width)
                if slope > 0 and clamp.is_close(middle, 0.5) and clamp.is_close(floor, 0):
                    nodes = (*before.nodes, *core, *after.nodes)
                    gates.append(_Gate(before.end, after.end, slope, scale * width, nodes))
    return sorted(gates, key=lambda g: (not clamp.is_close(g.slope, SIXTH), -len(g.nodes)))


def _cores(clamp: Clamp) -> Iterator[tuple[tuple[Node, ...], float, float]]:
    """It alone, or with a ReLU on either side, as exporters write ReLU6; and their bounds."""
    yield (clamp,), clamp.low, clamp.high
    (x,), (y,) = clamp.inputs, clamp.outputs
    if clamp.inner.is_identity:
        if x.is_private and isinstance(relu := x.producer, Relu) and not relu.locked:
            yield (relu, clamp), max(clamp.low, 0), clamp.high
        if y.is_private and isinstance(relu := y.readers[0], Relu) and not relu.locked:
            yield (clamp, relu), max(clamp.low, 0), clamp.high


def _products_with_its_input(gate: _Gate) -> Iterator[tuple[Product, _Chain]]:
    for product in gate.y.users:
        if not isinstance(product, Product):
            continue
        for other in product.inputs:
            for factor in _chains_to(other):
                if factor.end is gate.x and not factor.state.shift:
                    yield product, factor


def _hard_swish(clamp: Clamp, gate: _Gate, product: Product, factor: _Chain) -> Iterator[Node]:
    """Whatever factor is left over follows as a Mul, which other passes may fold."""
    left = gate.height * float(factor.state.scale)
    tail = _Chain(product.outputs[0])
    undoing = (c for c in _chains_from(tail.end) if clamp.is_close(left * float(c.state.scale), 1))
    if found := next((chain for chain in undoing if not chain.state.shift), None):
        left, tail = 1.0, found
    if not Map(left * ONE).fits(clamp.precision):
        return
    replaced = (*gate.nodes, *factor.nodes, product, *tail.nodes)
    for old in replaced:
        remove(old)
    y = tail.end if left == 1 else Value(tail.end.name, tail.end.shape, altered=True)
    yield HardActivation(clamp.name, "HardSwish", [gate.x], [y], rewritten=True)
    if left != 1:
        rest = Affine(
            product.name, "Mul", [y], [tail.end], Map(np.array(left)), clamp.precision, []
        )
        if heir := next((old for old in reversed(replaced) if isinstance(old, Affine)), None):
            rest.origins, heir.origins = heir.origins, []
        yield replace(rest, rewritten=True)


def _chains_to(value: Value) -> Iterator[_Chain]:
    chain = _Chain(value)
    yield chain
    while chain.end.is_private and (node := _scalar_map(chain.end.producer, chain)):
        chain = _Chain(node.inputs[0], node.state.then(chain.state), (node, *chain.nodes))
        yield chain


def _chains_from(value: Value) -> Iterator[_Chain]:
    chain = _Chain(value)
    yield chain
    while chain.end.is_private and (node := _scalar_map(chain.end.readers[0], chain)):
        chain = _Chain(node.outputs[0], chain.state.then(node.state), (*chain.nodes, node))
        yield chain


def _scalar_map(node: Node | None, chain: _Chain) -> Affine | None:
    if not isinstance(node, Affine) or node.locked or len(chain.nodes) == _LONGEST_CHAIN:
        return None
    return None if node.state.axes or not node.state.scale else node
