"""Layers with weights: convolutions, products, tables, and a recurrent layer's input.

All of them see their weight as `(groups, out, in, taps)`. It is read only when needed and never
kept, and folds pile up beside it as an input scale, an output scale and a bias.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bnfold.engine.ir.change import (
    ONE,
    ZERO,
    Array,
    Component,
    compact,
    per_channel,
    varying_axes,
    with_rank,
)
from bnfold.engine.ir.graph import Alternative, Barrier, Blocked, Changes, Node
from bnfold.engine.ir.precision import Precision
from bnfold.engine.ir.reasons import Cause
from bnfold.engine.ops.quantization import Quantization

# Weights pass through float64 in pieces of this many numbers, which stay in the CPU's cache.
PIECE = 2**16
# A layer whose largest weight is within this factor of the denormals has lost most of its digits.
UNDERFLOW_MARGIN = 16


class Layout(Enum):
    OUT_IN = "(out, in / groups, *kernel)"
    IN_OUT = "(in, out / groups, *kernel)"


@dataclass(eq=False)
class Weight:
    load: Callable[[], NDArray[Any]]
    shape: tuple[int, ...]
    layout: Layout = Layout.OUT_IN
    groups: int = 1
    quantization: Quantization | None = None
    # Every run computes it from a stored tensor of its size, which nothing else needs.
    is_normalized: bool = False
    # Other layers read it too, so a scale would need a copy.
    is_shared: bool = False

    def view(self, stored: NDArray[Any]) -> NDArray[Any]:
        grouped = stored.reshape(self.groups, -1, self.shape[1], math.prod(self.shape[2:]))
        return grouped if self.layout is Layout.OUT_IN else grouped.swapaxes(1, 2)

    @property
    def out_channels(self) -> int:
        return self.shape[0] if self.layout is Layout.OUT_IN else self.shape[1] * self.groups

    @property
    def in_channels(self) -> int:
        return self.shape[1] * self.groups if self.layout is Layout.OUT_IN else self.shape[0]

    @cached_property
    def peak(self) -> float:
        stored = self.load()
        return max(float(stored.max()), -float(stored.min()))


@dataclass(frozen=True)
class Geometry:
    """Where a convolution's taps fall. Each field has one entry for each spatial axis."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: tuple[int, ...]
    pads_after: tuple[int, ...]

    @staticmethod
    def plain(axis_count: int) -> Geometry:
        """With no axes at all, it is that of a dense layer."""
        ones, zeros = (1,) * axis_count, (0,) * axis_count
        return Geometry(ones, ones, zeros, zeros)

    @property
    def is_padded(self) -> bool:
        return any(self.pads_before + self.pads_after)


# The number of taps along each spatial axis, and where they fall.
Window = tuple[tuple[int, ...], Geometry]


@dataclass(frozen=True)
class Absorbed:
    """The layer computes `out_scale * W(in_scale * x) + bias`. Each is a vector or a scalar."""

    bias: Array = field(default_factory=lambda: ZERO)
    in_scale: Array = field(default_factory=lambda: ONE)
    out_scale: Array = field(default_factory=lambda: ONE)


@dataclass(eq=False)
class Linear(Node):
    weight: Weight
    precision: Precision
    axis: int
    state: Absorbed
    # Where the input's channels lie, if not on the same axis as the output's.
    input_axis: int | None = None
    # Why it cannot take a shift at its input, or a bias at all.
    no_input_shift: Cause | None = None
    no_bias: Cause | None = None
    # It is linear in its input, but its output is not.
    is_recurrent: bool = False
    bias_costs_a_node: bool = False
    # A further bias that varies along other axes than the channels', and that `out_scale` scales.
    row_bias: Array | None = None
    # Set for a plain convolution or dense layer, which merging can use.
    geometry: Geometry | None = None
    # It is written as such a layer, whatever its sources are.
    is_rebuilt: bool = False
    # For a merged layer, the first that went into it.
    before_merging: Linear | None = None
    before_equalizing: Absorbed | None = None
    # Its weight has to be written, whatever its scales are.
    is_reweighed: bool = False

    def __post_init__(self) -> None:
        self.inputs[0].learn_dim(self.input_axis or self.axis, self.weight.in_channels)
        if not self.is_recurrent:
            self.outputs[0].learn_dim(self.axis, self.weight.out_channels)

    @property
    def bias(self) -> Array:
        bias = per_channel(self.state.bias, self.weight.out_channels)
        return bias if self.row_bias is None else bias + self.state.out_scale * self.row_bias

    @property
    def added_nodes(self) -> int:
        return int(self.bias_costs_a_node and self.state.bias.any())

    def alternatives(self, changes: Changes) -> list[Alternative]:
        x = self.inputs[0]
        if self.is_recurrent and any(y in changes for y in self.outputs):
            raise self.blocked("output_not_linear")
        if self.weight.quantization and changes.component is Component.SCALE and x in changes:
            raise self.blocked("fixed_scales")
        if changes.component is Component.SHIFT:
            if self.no_input_shift and x in changes:
                raise Barrier(self.obstacle(self.no_input_shift), x)
            if self.no_bias:
                raise Blocked(self.obstacle(self.no_bias))
        for change, axis, channels in (
            (changes[x], self.input_axis or self.axis, self.weight.in_channels),
            (changes[self.outputs[0]], self.axis, self.weight.out_channels),
        ):
            if varying_axes(change) - {axis} or change.size not in (1, channels):
                raise self.blocked("other_axis")
        return []

    def absorbed(self, changes: Changes) -> Absorbed:
        old = self.state
        of_input, of_output = (changes[v].reshape(-1) for v in (self.inputs[0], self.outputs[0]))
        if changes.component is Component.SCALE:
            return Absorbed(
                old.bias * of_output, old.in_scale / of_input, old.out_scale * of_output
            )
        bias = self.precision.unless_cancelled(old.bias + of_output, of_output)
        if of_input.any():
            weight = self.weight.view(self.weight.load())
            shift = self._by_group(old.in_scale * of_input, self.weight.in_channels)
            response = np.einsum("goit,gi->go", weight, shift, dtype=np.float64, casting="unsafe")
            bias = bias - old.out_scale * response.reshape(-1)
        return replace(old, bias=bias)

    def check(self) -> None:
        state, precision = self.state, self.precision
        if not (np.isfinite(state.in_scale).all() and np.isfinite(state.out_scale).all()):
            raise self.blocked("undoes_zero")
        if not math.isfinite(self.weight.peak):
            raise self.blocked("not_finite")
        if not precision.holds(self.bias):
            raise self.blocked("overflow", "bias", precision.dtype)
        if self.weight.quantization:
            self.folded_quantization()
        ins, outs = np.abs(state.in_scale), np.abs(state.out_scale)
        floor = min(UNDERFLOW_MARGIN * precision.smallest_normal, self.weight.peak)
        low, high = (self.weight.peak * f(ins) * f(outs) for f in (np.min, np.max))
        if floor <= low and high <= precision.largest:
            return
        peak = self.channel_peaks(state).max()
        if not peak <= precision.largest:
            raise self.blocked("overflow", "weights", precision.dtype)
        if 0 < peak < floor:
            raise self.blocked("underflow", precision.dtype)

    def channel_peaks(self, state: Absorbed, *, of_input: bool = False) -> Array:
        """The largest weight of each output channel, or each input channel, in absolute value."""
        count = self.weight.in_channels if of_input else self.weight.out_channels
        peaks = self._by_group(ZERO, count).copy()
        for (groups, rows, columns), piece in self._scaled_pieces(state):
            at, others = ((groups, columns), (1, 3)) if of_input else ((groups, rows), (2, 3))
            peaks[at] = np.maximum(peaks[at], np.abs(piece).max(axis=others))
        return peaks.reshape(-1)

    def folded_quantization(self) -> Quantization:
        """For a quantized weight. Raises Blocked if it cannot take the output's scale."""
        weight, quantization = self.weight, self.weight.quantization
        assert quantization
        scale = np.empty(weight.shape[:2] + (1,) * (len(weight.shape) - 2))
        outs = self._by_group(self.state.out_scale, weight.out_channels)
        replace(weight, shape=scale.shape).view(scale)[:] = outs[:, :, None, None]
        scale = with_rank(compact(scale), scale.ndim)
        if (scales := quantization.scales_for(scale)) is None:
            raise self.blocked("fixed_scales")
        if scales.min() < self.precision.smallest_normal:
            raise self.blocked("underflow", self.precision.dtype)
        if (scaled := quantization.scaled(scale)) is None:
            raise self.blocked("no_opposite")
        return scaled

    def folded_weight(self, precision: Precision | None = None) -> NDArray[Any]:
        """The weight with both scales applied, in its stored layout and rounded once."""
        precision = precision or self.precision
        folded = np.empty(self.weight.shape, precision.dtype)
        view = self.weight.view(folded)
        for at, piece in self._scaled_pieces(self.state):
            view[at] = precision.round(piece)
        return folded

    def folded_bias(self) -> NDArray[Any]:
        return self.precision.round(self.bias)

    @property
    def has_new_weight(self) -> bool:
        scales = self.state.in_scale, self.state.out_scale
        return self.is_reweighed or any((scale != 1).any() for scale in scales)

    def _by_group(self, vector: Array, channels: int) -> Array:
        return per_channel(np.asarray(vector), channels).reshape(self.weight.groups, -1)

    def _scaled_pieces(self, state: Absorbed) -> Iterator[tuple[tuple[slice, ...], Array]]:
        weight = self.weight.view(self.weight.load())
        outs = self._by_group(state.out_scale, self.weight.out_channels)[:, :, None, None]
        ins = self._by_group(state.in_scale, self.weight.in_channels)[:, None, :, None]
        scales_input = (ins != 1).any()
        # Cut along the axis that comes first in memory.
        axis = 1 if self.weight.layout is Layout.OUT_IN else 2
        step = max(1, PIECE * weight.shape[axis] // weight.size)
        for start in range(0, weight.shape[axis], step):
            cut, whole = slice(start, start + step), slice(None)
            rows, columns = (cut, whole) if axis == 1 else (whole, cut)
            piece = weight[:, rows, columns].astype(np.float64)
            piece *= outs[:, rows]
            if scales_input:
                piece *= ins[:, :, columns]
            yield (whole, rows, columns), piece


class Table(Linear):
    """An embedding: a layer on one-hot vectors, whose bias goes into every row of its weight."""

    @property
    def bias(self) -> Array:
        return np.zeros(self.weight.out_channels)

    @property
    def has_new_weight(self) -> bool:
        return True

    def check(self) -> None:
        super().check()
        if self.state.bias.any() and not self.precision.holds(self.channel_peaks(self.state)):
            raise self.blocked("overflow", "weights", self.precision.dtype)

    def _scaled_pieces(self, state: Absorbed) -> Iterator[tuple[tuple[slice, ...], Array]]:
        bias = self._by_group(state.bias, self.weight.out_channels)[:, :, None, None]
        return ((at, piece + bias[:, at[1]]) for at, piece in super()._scaled_pieces(state))
