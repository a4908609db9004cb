"""Remember which tensors are known not to take a change, to keep the time linear in the depth.

A residual path takes one scale as a whole, and a dense block concatenates every earlier tensor.
Either way, one obstacle stops all later BNs, and only the first need walk there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from bnfold.engine.ir.change import Array, Component, varying_axes
from bnfold.engine.ir.graph import Barrier, Blocked, Node, Value
from bnfold.engine.ops.pass_through import Filter, Join, Sum


@dataclass(frozen=True)
class _Bar:
    barrier: Barrier
    # If only a piece of the tensor is barred: the axis of the join, and the positions along it.
    axis: int = 0
    positions: range | None = None

    @property
    def strength(self) -> tuple[bool, bool]:
        return self.positions is None, not self.barrier.only_negative


class Barriers:
    def __init__(self) -> None:
        self._bars: dict[tuple[Component, Value], _Bar] = {}

    def learn(self, component: Component, barrier: Barrier) -> None:
        # It may be known from before a fold joined it to a path, so look at it afresh.
        self._bars.pop((component, barrier.value), None)
        pending = [(barrier.value, _Bar(barrier))]
        while pending:
            value, bar = pending.pop()
            if self._is_news(component, value, bar):
                self._bars[component, value] = bar
                for node in filter(None, [value.producer, *value.readers]):
                    pending += self._beyond(node, component, value, bar)

    def check(self, component: Component, value: Value, change: Array) -> None:
        if not (bar := self._bars.get((component, value))):
            return
        obstacle, only_negative = bar.barrier.obstacle, bar.barrier.only_negative
        is_barred = change < 0 if only_negative else change != component.neutral
        if bar.positions and bar.axis in varying_axes(change):
            is_barred = is_barred.take(bar.positions, bar.axis, mode="clip")
        if is_barred.any() and bar.positions:
            raise Blocked(obstacle)
        if is_barred.any():
            raise Barrier(obstacle, value, only_negative=only_negative)

    def _is_news(self, component: Component, value: Value, bar: _Bar) -> bool:
        known = self._bars.get((component, value))
        return not known or bar.strength > known.strength

    def _beyond(
        self, node: Node, component: Component, value: Value, bar: _Bar
    ) -> Iterator[tuple[Value, _Bar]]:
        """The other tensors of a node that cannot change unless `value` does."""
        is_uniform = isinstance(node, Filter) or (
            isinstance(node, Sum) and component is Component.SCALE
        )
        if is_uniform and not bar.positions:
            yield from ((other, bar) for other in node.ports)
        elif isinstance(node, Join) and value is node.whole:
            if not bar.positions:
                yield from ((piece, bar) for piece in node.pieces)
        elif isinstance(node, Join) and not node.splits and node.borders:
            piece = replace(bar, axis=node.axis, positions=range(0))
            if bar.axis in (0, node.axis) and self._is_news(component, node.whole, piece):
                at = node.inputs.index(value)
                held = range(node.borders[at], node.borders[at + 1])
                if bar.positions:
                    held = held[bar.positions.start : bar.positions.stop]
                yield node.whole, replace(piece, positions=held)
