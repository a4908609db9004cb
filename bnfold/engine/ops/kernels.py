"""Add and compose linear layers that differ in size, dilation and groups.

Along each axis, tap `j` of output `i` reads input `i * stride + j * dilation - pad_before`. Kernels
with one stride therefore add up on the grid of their offsets, `j * dilation - pad_before`. In
sequence, each tap of the second holds a copy of the first. A dense layer is a kernel without axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from bnfold.engine.ir.change import Array, per_channel
from bnfold.engine.ir.graph import Blocked, Node, Value
from bnfold.engine.ir.precision import PRECISIONS
from bnfold.engine.ir.reasons import Cause
from bnfold.engine.ops.linear import Absorbed, Geometry, Layout, Linear, Weight
from bnfold.engine.ops.pass_through import Filter


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """What some nodes compute, as one convolution. Its numbers are only worked out on demand."""

    outs: int
    ins: int
    taps: tuple[int, ...]
    groups: int
    geometry: Geometry
    weight: Callable[[], Array]
    # None if it is known to be zero.
    bias: Callable[[], Array] | None
    # The multiplications for one position of the output, as the nodes make them now.
    work: int
    layers: tuple[Linear, ...]

    @property
    def axis(self) -> int:
        return -1 - len(self.taps)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outs, self.ins // self.groups, *self.taps

    @property
    def merged_work(self) -> int:
        return math.prod(self.shape)

    def mapped(self, scale: Array, shift: Array) -> Kernel:
        scale, shift = (per_channel(np.asarray(x), self.outs) for x in (scale, shift))
        rows = scale.reshape(-1, *[1] * -self.axis)
        bias = (lambda: scale * self._bias() + shift) if self.bias or shift.any() else None
        return replace(self, weight=lambda: rows * self.weight(), bias=bias)

    def of_inputs(self, start: int, count: int, *, with_bias: bool) -> Kernel:
        """What it makes of some of its input channels. It has one group."""
        return replace(
            self,
            ins=count,
            weight=lambda: self.weight()[:, start : start + count].copy(),
            bias=self.bias if with_bias else None,
        )

    def _bias(self) -> Array:
        return self.bias() if self.bias else np.zeros(self.outs)

    def _blocks(self, groups: int) -> Array:
        """Its weight as `(groups, out, in, *taps)`, for fewer groups than it has."""
        weight, inner = self.weight(), self.groups // groups
        if inner > 1:
            rows, width = np.arange(self.outs), weight.shape[1]
            wide = np.zeros((self.outs, inner, width, *self.taps))
            wide[rows, rows // (self.outs // self.groups) % inner] = weight
            weight = wide
        return weight.reshape(groups, self.outs // groups, self.ins // groups, *self.taps)

    def _offsets(self, axis: int) -> range:
        step, pad = self.geometry.dilations[axis], self.geometry.pads_before[axis]
        return range(-pad, -pad + self.taps[axis] * step, step)


def kernel_of(node: Node | None) -> Kernel | None:
    if not node or node.locked:
        return None
    if isinstance(node, Linear) and node.geometry:
        layer, stored = node, node.weight

        def weight() -> Array:
            folded = layer.folded_weight(PRECISIONS["float64"])
            return folded if stored.layout is Layout.OUT_IN else folded.T

        return Kernel(
            outs=stored.out_channels,
            ins=stored.in_channels,
            taps=stored.shape[2:],
            groups=stored.groups,
            geometry=node.geometry,
            weight=weight,
            bias=(lambda: layer.bias) if layer.bias.any() else None,
            work=math.prod(stored.shape),
            layers=(layer,),
        )
    if isinstance(node, Filter) and node.window:
        taps, geometry = node.window
        ends = (value.dim(-1 - len(taps)) for value in node.ports)
        if count := next((size for size in ends if isinstance(size, int)), 0):
            return _averaging(count, taps, geometry, work=count * math.prod(taps))
    return None


def pointwise_kernel_of(node: Node) -> Kernel | None:
    """Of a convolution that mixes all channels of one pixel."""
    kernel = kernel_of(node) if isinstance(node, Linear) else None
    if not kernel or kernel.groups > 1 or set(kernel.taps) != {1}:
        return None
    is_plain = set(kernel.geometry.strides) == {1} and not kernel.geometry.is_padded
    return kernel if is_plain else None


def _averaging(channels: int, taps: tuple[int, ...], geometry: Geometry, work: int) -> Kernel:
    return Kernel(
        outs=channels,
        ins=channels,
        taps=taps,
        groups=channels,
        geometry=geometry,
        weight=lambda: np.full((channels, 1, *taps), 1 / math.prod(taps)),
        bias=None,
        work=work,
        layers=(),
    )


def composed(first: Kernel, second: Kernel) -> Kernel | None:
    """`second` after `first`, or None if one kernel cannot compute that."""
    if (first.outs, first.axis) != (second.ins, second.axis):
        return None
    a, b = first.geometry, second.geometry
    axes = range(len(first.taps))
    # Padding stands for zeros between the two, which the first must make of zeros at its input.
    padded = [i for i in axes if b.pads_before[i] or b.pads_after[i]]
    if padded and (first.bias or any(first.taps[i] > 1 for i in padded)):
        return None
    inner = [a.dilations[i] if first.taps[i] > 1 else 0 for i in axes]
    outer = [b.dilations[i] * a.strides[i] if second.taps[i] > 1 else 0 for i in axes]
    steps = tuple(math.gcd(inner[i], outer[i]) or 1 for i in axes)
    # Runtimes are slow at dilations, and many cannot combine them with strides.
    if any(steps[i] > max(a.dilations[i], b.dilations[i]) for i in axes):
        return None
    spans = [(first.taps[i] - 1) * inner[i] // steps[i] + 1 for i in axes]
    taps = tuple(spans[i] + (second.taps[i] - 1) * outer[i] // steps[i] for i in axes)
    geometry = Geometry(
        tuple(a.strides[i] * b.strides[i] for i in axes),
        steps,
        tuple(a.pads_before[i] + b.pads_before[i] * a.strides[i] for i in axes),
        tuple(a.pads_after[i] + b.pads_after[i] * a.strides[i] for i in axes),
    )
    groups = math.gcd(first.groups, second.groups)

    def weight() -> Array:
        below, above = first._blocks(groups), second._blocks(groups)
        total = np.zeros((*above.shape[:2], below.shape[2], *taps))
        for tap in np.ndindex(second.taps):
            starts = (tap[i] * outer[i] // steps[i] for i in axes)
            cuts: Any = (
                slice(s, s + spans[i], inner[i] // steps[i] or 1) for i, s in enumerate(starts)
            )
            window = total[(..., *cuts)]
            product = above[(..., *tap)] @ below.reshape(*below.shape[:2], -1)
            window += product.reshape(window.shape)
        return total.reshape(second.outs, -1, *taps)

    def bias() -> Array:
        sums = second._blocks(second.groups).sum(tuple(3 + i for i in axes))
        return (sums @ first._bias().reshape(second.groups, -1, 1)).reshape(-1) + second._bias()

    return Kernel(
        outs=second.outs,
        ins=first.ins,
        taps=taps,
        groups=groups,
        geometry=geometry,
        weight=weight,
        bias=bias if first.bias else second.bias,
        work=second.work + first.work * math.prod(b.strides),
        layers=first.layers + second.layers,
    )


def identity_like(other: Kernel) -> Kernel:
    axis_count = len(other.taps)
    return _averaging(other.ins, (1,) * axis_count, Geometry.plain(axis_count), work=0)


def summed(kernels: list[Kernel], x: Value) -> Kernel | None:
    """The sum of kernels that read `x`, or None if their outputs do not line up."""
    first, strides = kernels[0], kernels[0].geometry.strides
    if any((k.outs, k.geometry.strides) != (first.outs, strides) for k in kernels):
        return None
    axes = []
    for axis, stride in enumerate(strides):
        offsets = [kernel._offsets(axis) for kernel in kernels]
        # How far the last window may start past the last input. It decides the output size.
        reaches = [k.geometry.pads_after[axis] - k._offsets(axis)[-1] for k in kernels]
        size = x.dim(axis - len(strides))
        if len({(size - 1 + r) // stride if isinstance(size, int) else r for r in reaches}) > 1:
            return None
        low, high = min(taps[0] for taps in offsets), max(taps[-1] for taps in offsets)
        step = math.gcd(*(tap - low for taps in offsets for tap in taps)) or 1
        axes.append((step, -low, max(reaches) + high, (high - low) // step + 1))
    steps, before, after, taps = (tuple(axis[field] for axis in axes) for field in range(4))
    groups = math.gcd(*(kernel.groups for kernel in kernels))

    def weight() -> Array:
        total = np.zeros((groups, first.outs // groups, first.ins // groups, *taps))
        for kernel in kernels:
            placed = zip(map(kernel._offsets, range(len(taps))), before, steps, strict=True)
            cuts: Any = (
                slice((at[0] + pad) // step, (at[-1] + pad) // step + 1, at.step // step or 1)
                for at, pad, step in placed
            )
            total[(..., *cuts)] += kernel._blocks(groups)
        return total.reshape(first.outs, -1, *taps)

    def bias() -> Array:
        return np.sum([kernel._bias() for kernel in kernels], axis=0)

    return Kernel(
        outs=first.outs,
        ins=first.ins,
        taps=taps,
        groups=groups,
        geometry=Geometry(strides, steps, before, after),
        weight=weight,
        bias=bias if any(kernel.bias for kernel in kernels) else None,
        work=sum(kernel.work for kernel in kernels) + (len(kernels) - 1) * first.outs,
        layers=tuple(layer for kernel in kernels for layer in kernel.layers),
    )


def as_layer(kernel: Kernel, x: Value, y: Value, *, keeps_weight: bool = False) -> Linear | None:
    """None if its numbers do not fit the type of the layers in it."""
    layer = _layer(kernel, x, y, keeps_weight=keeps_weight)
    try:
        layer.check()
    except Blocked:
        return None
    return layer


def in_place_of(old: Linear, kernel: Kernel) -> Linear:
    """For a kernel that has the old layer's numbers, in other places."""
    layer = _layer(kernel, old.inputs[0], old.outputs[0], keeps_weight=False)
    layer.sources = old.sources
    return layer


def _layer(kernel: Kernel, x: Value, y: Value, *, keeps_weight: bool) -> Linear:
    first = kernel.layers[0]
    return Linear(
        name=first.name,
        op=first.op,
        inputs=[x],
        outputs=[y],
        weight=Weight(
            cache(kernel.weight) if keeps_weight else kernel.weight,
            kernel.shape,
            groups=kernel.groups,
        ),
        precision=first.precision,
        axis=kernel.axis,
        state=Absorbed(kernel._bias()),
        no_input_shift=padding_of(kernel.geometry),
        bias_costs_a_node=first.bias_costs_a_node and not kernel.bias,
        geometry=kernel.geometry,
        is_rebuilt=True,
        before_merging=first.before_merging or first,
        rewritten=True,
    )


def padding_of(geometry: Geometry | None) -> Cause | None:
    return Cause("pads", "zeros") if not geometry or geometry.is_padded else None
