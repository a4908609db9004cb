"""Nodes that pass a change on to their other tensors. Each class is one rule."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from bnfold.engine.ir.change import (
    ONE,
    ROUNDING,
    Array,
    Component,
    close,
    combine,
    compact,
    reshaped,
    same,
    spelled_out,
    varying_axes,
    with_rank,
)
from bnfold.engine.ir.graph import Alternative, Barrier, Changes, Node, Value
from bnfold.engine.ir.reasons import Cause
from bnfold.engine.ops.linear import Linear, Window


class PassThrough(Node):
    """A pass-through op with one input and one output."""

    def forward(self, change: Array, component: Component) -> Array:
        raise NotImplementedError

    def backward(self, change: Array, component: Component) -> list[Array]:
        raise NotImplementedError

    def alternatives(self, changes: Changes) -> list[Alternative]:
        (x,), (y,), component = self.inputs, self.outputs, changes.component
        ahead = self.forward(changes[x], component) if x in changes else component.neutral
        if same(ahead, changes[y]):
            return []
        if ((ahead != component.neutral) & ~close(ahead, changes[y])).any():
            return [[(y, ahead)]]
        return [[(x, behind)] for behind in self.backward(changes[y], component)]


@dataclass(eq=False)
class Filter(PassThrough):
    """Keeps each channel to itself: pooling, Resize, Pad, the ReLU family, Identity."""

    # The axes along which it moves or combines values.
    axes: frozenset[int] = frozenset()
    # It compares values, so a negative scale would change which one wins.
    compares: bool = False
    # Why a shift, or a scale, does not come out as it went in.
    no_shift: Cause | None = None
    no_scale: Cause | None = None
    # Set if it is a convolution that averages these taps of each channel.
    window: Window | None = None
    # Each result is a weighted mean of pixels, so a pointwise layer may go on either side of it.
    is_resampling: bool = False
    # For one that a pass has moved, the node of the original model that it is a copy of.
    template: Any = None

    def forward(self, change: Array, component: Component) -> Array:
        if cause := self.no_shift if component is Component.SHIFT else self.no_scale:
            raise Barrier(self.obstacle(cause), self.inputs[0])
        if self.compares and component is Component.SCALE and (change < 0).any():
            raise Barrier(
                self.obstacle(Cause("negative_scale")), self.inputs[0], only_negative=True
            )
        if varying_axes(change) & self.axes:
            raise self.blocked("mixes_channels")
        return change

    def backward(self, change: Array, component: Component) -> list[Array]:
        return [self.forward(change, component)]


class Copy(Filter):
    is_elementwise = True


@dataclass(eq=False)
class Subsample(Node):
    """A new node that takes every n-th pixel. Nothing needs to pass it."""

    strides: tuple[int, ...]


class SizedResize(Filter):
    """A Resize to given sizes: it leaves an axis alone if both ends are known to be equal."""

    def forward(self, change: Array, component: Component) -> Array:
        (x,), (y,) = self.inputs, self.outputs
        if any(x.dim(a) is None or x.dim(a) != y.dim(a) for a in varying_axes(change)):
            raise self.blocked("hidden_channels")
        return change


@dataclass(eq=False)
class Reduction(Filter):
    """A mean, a sum, a maximum or one position of `axes`, which the output no longer has."""

    rank: int = field(kw_only=True)

    def forward(self, change: Array, component: Component) -> Array:
        change = super().forward(change, component)
        return compact(with_rank(change, self.rank).squeeze(tuple(self.axes)))

    def backward(self, change: Array, component: Component) -> list[Array]:
        remaining = with_rank(change, self.rank - len(self.axes))
        return [super().forward(compact(np.expand_dims(remaining, tuple(self.axes))), component)]


@dataclass(eq=False)
class Transpose(PassThrough):
    order: tuple[int, ...]

    def forward(self, change: Array, component: Component) -> Array:
        return compact(with_rank(change, len(self.order)).transpose(self.order))

    def backward(self, change: Array, component: Component) -> list[Array]:
        return [compact(with_rank(change, len(self.order)).transpose(np.argsort(self.order)))]


class Reshape(PassThrough):
    """Keeps the values in order: Reshape, Flatten, Squeeze, Unsqueeze."""

    def forward(self, change: Array, component: Component) -> Array:
        return self._carry(change, self.inputs[0], self.outputs[0])

    def backward(self, change: Array, component: Component) -> list[Array]:
        return [self._carry(change, self.outputs[0], self.inputs[0])]

    def _carry(self, change: Array, source: Value, target: Value) -> Array:
        if not change.ndim:
            return change
        if source.shape is not None and target.shape is not None:
            landed = reshaped(change, source.shape, target.shape)
            if landed is not None:
                return landed
        raise self.blocked("hidden_channels")


@dataclass(eq=False)
class PixelShuffle(PassThrough):
    """DepthToSpace or SpaceToDepth: a block of pixels in one channel is `area` channels."""

    area: int
    to_space: bool
    # The channels of one block lie side by side, as in PyTorch, rather than far apart.
    is_adjacent: bool = True

    def forward(self, change: Array, component: Component) -> Array:
        return self._carry(change, self.to_space)

    def backward(self, change: Array, component: Component) -> list[Array]:
        return [self._carry(change, not self.to_space)]

    def _carry(self, change: Array, to_space: bool) -> Array:
        axes = varying_axes(change)
        if axes & {-1, -2}:
            raise self.blocked("mixes_channels")
        # TensorFlow's space-to-batch has the channels in the batch's place meanwhile.
        if -3 not in axes:
            return change
        rows = change.reshape(-1, change.shape[-3])
        if to_space:
            order = (-1, self.area) if self.is_adjacent else (self.area, -1)
            blocks = rows.reshape(len(rows), *order).swapaxes(1, 1 + self.is_adjacent)
            if not same(blocks, blocks[:, :1]):
                raise self.blocked("mixes_channels")
            rows = blocks[:, 0]
        else:
            rows = rows.repeat(self.area, 1) if self.is_adjacent else np.tile(rows, self.area)
        return compact(rows.reshape(len(rows), -1, 1, 1))


@dataclass(eq=False)
class Slice(PassThrough):
    # For each axis that it cuts: the positions taken, or None if they are only known at run time.
    cuts: dict[int, range | None] = field(default_factory=dict)

    def forward(self, change: Array, component: Component) -> Array:
        for axis in varying_axes(change) & self.cuts.keys():
            change = change.take(self._positions(axis), axis)
        return compact(change)

    def backward(self, change: Array, component: Component) -> list[Array]:
        needed = varying_axes(change) & self.cuts.keys()
        # Change the whole of each other cut axis or, failing that, only what the slice takes.
        choices = [needed] + [
            needed | {a} for a, cut in self.cuts.items() if cut and a not in needed
        ]
        return [self._embed(change, axes, component) for axes in choices]

    def _positions(self, axis: int) -> list[int]:
        if not (cut := self.cuts[axis]):
            raise self.blocked("hidden_channels")
        return list(cut)

    def _embed(self, change: Array, axes: set[int], component: Component) -> Array:
        for axis in axes:
            positions, size = self._positions(axis), self.inputs[0].dim(axis)
            assert isinstance(size, int)
            taken = spelled_out(change, axis, len(positions))
            shape = list(taken.shape)
            shape[axis] = size
            change = np.full(shape, component.neutral)
            np.moveaxis(change, axis, 0)[positions] = np.moveaxis(taken, axis, 0)
        return compact(change)


@dataclass(eq=False)
class Join(Node):
    """Concat, or Split: one tensor is the others laid end to end."""

    axis: int
    splits: bool = False

    def alternatives(self, changes: Changes) -> list[Alternative]:
        whole, pieces = self.whole, self.pieces
        changed = [changes[value] for value in self.ports if value in changes]
        along_axis = any(self.axis in varying_axes(change) for change in changed)
        if not along_axis and all(same(changes[whole], changes[piece]) for piece in pieces):
            return []
        uniform = None if along_axis else _same_everywhere(self.ports, changes)
        alternatives = [uniform] if uniform else []
        if not self.borders:
            if not alternatives:
                raise self.blocked("hidden_channels")
            return alternatives
        joined = self._joined(changes)
        if same(joined, changes[whole]):
            return []
        piecewise = [(whole, joined), *self._cut(changes[whole], changes.component)]
        # Piecewise suits a join of channels; a change along any other axis must reach every piece.
        is_scalar = not any(change.ndim for change in changed)
        return [piecewise, *alternatives] if is_scalar else [*alternatives, piecewise]

    @property
    def whole(self) -> Value:
        return self.inputs[0] if self.splits else self.outputs[0]

    @property
    def pieces(self) -> list[Value]:
        return self.outputs if self.splits else self.inputs

    @cached_property
    def borders(self) -> list[int] | None:
        """Where each piece starts along the axis, and where the last one ends."""
        sizes = [size for piece in self.pieces if isinstance(size := piece.dim(self.axis), int)]
        return [0, *accumulate(sizes)] if len(sizes) == len(self.pieces) and all(sizes) else None

    def _joined(self, changes: Changes) -> Array:
        assert self.borders
        changed = {at: changes[piece] for at, piece in enumerate(self.pieces) if piece in changes}
        rank = max([-self.axis, *(change.ndim for change in changed.values())])
        shapes = [with_rank(change, rank).shape for change in (ONE, *changed.values())]
        shape = np.max(shapes, axis=0)
        shape[self.axis] = self.borders[-1]
        joined = np.full(shape, changes.component.neutral)
        for at, change in changed.items():
            self._piece_of(joined, at)[...] = change
        return compact(joined)

    def _cut(self, change: Array, component: Component) -> Alternative:
        """A dense network joins hundreds of pieces, so those that stay as they are are left out."""
        assert self.borders
        full = spelled_out(change, self.axis, self.borders[-1])
        positions = np.nonzero(full != component.neutral)[self.axis]
        touched = np.unique(np.searchsorted(self.borders, positions, "right") - 1)
        return [(self.pieces[at], compact(self._piece_of(full, at))) for at in touched]

    def _piece_of(self, array: Array, at: int) -> Array:
        assert self.borders
        cut = slice(self.borders[at], self.borders[at + 1])
        return array[(..., cut) + (slice(None),) * (-self.axis - 1)]


@dataclass(eq=False)
class Sum(Node):
    """Add, Sub, Sum or Neg of tensors. A scale goes to all of them, a shift to any one."""

    signs: list[int]
    is_elementwise = True

    def alternatives(self, changes: Changes) -> list[Alternative]:
        (y,) = self.outputs
        if changes.component is Component.SCALE:
            if all(same(changes[x], changes[y]) for x in self.inputs):
                return []
            if not (alternative := _same_everywhere(self.ports, changes)):
                raise self.blocked("conflict")
            return [alternative]
        factors = Counter({y: -1})
        for x, sign in zip(self.inputs, self.signs, strict=True):
            factors[x] += sign
        terms = np.array(np.broadcast_arrays(*(n * changes[v] for v, n in factors.items())))
        excess = terms.sum(axis=0)
        excess = np.where(np.abs(excess) > ROUNDING * np.abs(terms).sum(axis=0), excess, 0.0)
        if not excess.any():
            return []
        # The nearest layer should take a shift out again, before it travels down a residual path.
        takers = sorted(self.inputs, key=_distance_to_a_bias)
        return [
            [(v, compact(-excess / factors[v]))] for v in dict.fromkeys([*takers, y]) if factors[v]
        ]


class Product(Node):
    """Mul of two different tensors, as in a gate. A scale goes to any one of the three."""

    is_elementwise = True

    def alternatives(self, changes: Changes) -> list[Alternative]:
        (a, b), (y,) = self.inputs, self.outputs
        if changes.component is Component.SHIFT or a is b:
            raise self.blocked("multiplies")
        if same(changes[a] * changes[b], changes[y]):
            return []
        excess = changes[a] * changes[b] / changes[y]
        if np.isnan(excess).any():
            raise self.blocked("conflict")
        excess = compact(np.where(close(excess, Component.SCALE.neutral), 1.0, excess))
        return [[(y, excess)], [(a, compact(1 / excess))], [(b, compact(1 / excess))]]


def _same_everywhere(values: list[Value], changes: Changes) -> Alternative | None:
    shared = changes.component.neutral
    for value in values:
        if value in changes and changes[value] is not shared:
            if (both := combine(shared, changes[value], changes.component)) is None:
                return None
            shared = both
    return [(value, shared) for value in values]


def _distance_to_a_bias(value: Value) -> int:
    if isinstance(value.producer, Linear) and value.is_private:
        return 0
    return 2 if isinstance(value.producer, Sum) else 1
