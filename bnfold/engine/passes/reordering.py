"""Put a tensor's channels into another order, by changing the layers around it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bnfold.engine.ir.change import Array
from bnfold.engine.ir.graph import Node, Value, remove
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.kernels import Kernel, in_place_of, kernel_of
from bnfold.engine.ops.linear import Linear

# For each new channel the old one, or this for a further one that no layer makes use of.
Order = Sequence[int]
PADDING = -1


@dataclass
class Reordering:
    """Nothing changes until it is applied."""

    axis: int
    _values: dict[Value, Order] = field(default_factory=dict)
    _rows: dict[Linear, Order] = field(default_factory=dict)
    _columns: dict[Linear, Order] = field(default_factory=dict)

    def add(self, start: Value, order: Order, ignored: Collection[Node]) -> bool:
        """False if that cannot be done. The caller answers for `ignored` nodes next to `start`."""
        count, tied = start.dim(self.axis), [start]
        if list(order) == list(range(len(order))) and len(order) == count:
            return True
        for value in tied:
            if value.fixed or value in self._values or value.dim(self.axis) != count:
                return False
            self._values[value] = order
            for node in [value.producer, *value.readers]:
                if value is start and node in ignored:
                    continue
                if not node or (others := self._ties(node, value, order)) is None:
                    return False
                tied += [other for other in dict.fromkeys(others) if other not in tied]
        return True

    def pad_depthwise_layers(self, multiple: int) -> None:
        """Those beside a layer that changes anyway, wherever that can be done."""
        for value in [value for layer in self._rows | self._columns for value in layer.ports]:
            count = value.dim(self.axis)
            if not isinstance(count, int) or value in self._values:
                continue
            own = Reordering(self.axis)
            can_pad = own.add(value, [*range(count), *[PADDING] * (-count % multiple)], ())
            if can_pad and any(layer.weight.groups > 1 for layer in own._rows):
                self._values |= own._values
                self._rows |= own._rows
                self._columns |= own._columns

    def apply(self) -> dict[Node, list[Node]]:
        """Returns the new layers, by the old ones."""
        for value, order in self._values.items():
            value.shape, value.altered = with_channels(value, self.axis, len(order)), True
        new: dict[Node, list[Node]] = {}
        for old in self._rows | self._columns:
            kernel = kernel_of(old)
            assert kernel
            new[old] = [
                in_place_of(old, _reordered(kernel, self._rows.get(old), self._columns.get(old)))
            ]
            remove(old)
        return new

    def _ties(self, node: Node, value: Value, order: Order) -> list[Value] | None:
        """The node's other tensors that need the same order, or None if it cannot take one."""
        if node.locked:
            return None
        if node.is_elementwise or (isinstance(node, Affine) and not node.state.axes):
            return node.ports
        kernel = kernel_of(node)
        if (
            not (kernel and isinstance(node, Linear))
            or node.weight.is_shared
            or kernel.axis != self.axis
        ):
            return None
        if kernel.groups == 1:
            (self._rows if value in node.outputs else self._columns)[node] = order
            return []
        if kernel.groups == kernel.ins == kernel.outs:
            self._rows[node] = order
            return node.ports
        return None


def with_channels(value: Value, axis: int, count: int) -> tuple[int | str | None, ...]:
    shape = list(value.shape or ())
    shape[axis] = count
    return tuple(shape)


def _reordered(kernel: Kernel, rows: Order | None, columns: Order | None) -> Kernel:
    outs = len(rows) if rows else kernel.outs
    ins = len(columns) if columns else kernel.ins
    bias = kernel.bias
    return replace(
        kernel,
        outs=outs,
        ins=outs if kernel.groups > 1 else ins,
        groups=outs if kernel.groups > 1 else 1,
        weight=lambda: _taken(_taken(kernel.weight(), rows, 0), columns, 1),
        bias=(lambda: _taken(bias(), rows, 0)) if bias else None,
    )


def _taken(array: Array, order: Order | None, axis: int) -> Array:
    if order is None:
        return array
    # The index for padding is that of the last entry.
    zeros = np.zeros_like(array.take([0], axis))
    return np.concatenate([array, zeros], axis).take(order, axis)
