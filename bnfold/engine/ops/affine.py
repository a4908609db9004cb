"""Nodes that compute `y = scale * x + shift` for each channel: BN, and constant arithmetic."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from bnfold.engine.ir.change import (
    ONE,
    ZERO,
    Array,
    Component,
    compact,
    per_channel,
    same,
    varying_axes,
)
from bnfold.engine.ir.graph import Alternative, Changes, Node
from bnfold.engine.ir.precision import Precision
from bnfold.engine.ir.reasons import Cause, Reason
from bnfold.report.entries import Kind


@dataclass(frozen=True)
class Statistics:
    """What a BN knows of its input. They follow the input through every change to it."""

    mean: Array
    deviation: Array
    epsilon: float
    channels: int
    axis: int


@dataclass(frozen=True)
class Map:
    scale: Array = field(default_factory=lambda: ONE)
    shift: Array = field(default_factory=lambda: ZERO)
    # A map with statistics is written as one BN, and any other as a Mul and an Add.
    statistics: Statistics | None = None

    def has(self, component: Component) -> bool:
        return bool(
            (
                (self.scale if component is Component.SCALE else self.shift) != component.neutral
            ).any()
        )

    @property
    def is_identity(self) -> bool:
        return not any(map(self.has, Component))

    @property
    def node_count(self) -> int:
        return 1 if self.statistics else sum(map(self.has, Component))

    @property
    def axes(self) -> set[int]:
        axes = varying_axes(self.scale) | varying_axes(self.shift)
        if known := self.statistics:
            axes |= {known.axis} | varying_axes(known.mean) | varying_axes(known.deviation)
        return axes

    @property
    def input_size(self) -> Array:
        """The usual size of the input. Without statistics, one is the best guess."""
        return np.hypot(self.statistics.mean, self.statistics.deviation) if self.statistics else ONE

    @property
    def output_size(self) -> Array:
        if not (known := self.statistics):
            return np.maximum(np.abs(self.scale), ONE)
        return np.hypot(self.scale * known.deviation, self.scale * known.mean + self.shift)

    def then(self, other: Map) -> Map:
        statistics = self.statistics
        if not statistics and (later := other.statistics):
            scale = np.where(self.scale == 0, 1.0, self.scale)
            mean, deviation = (later.mean - self.shift) / scale, later.deviation / np.abs(scale)
            statistics = replace(later, mean=mean, deviation=deviation)
        shift = other.scale * self.shift + other.shift
        return Map(compact(other.scale * self.scale), compact(shift), statistics)

    def with_changes(self, component: Component, of_input: Array, of_output: Array) -> Map:
        known = self.statistics
        if component is Component.SHIFT:
            known = known and replace(known, mean=known.mean + of_input)
            return Map(self.scale, compact(self.shift + of_output - self.scale * of_input), known)
        known = known and replace(
            known, mean=known.mean * of_input, deviation=known.deviation * np.abs(of_input)
        )
        gain = np.where(of_input == of_output, 1.0, of_output / of_input)
        return Map(compact(self.scale * gain), compact(self.shift * of_output), known)

    def batch_norm_parameters(self) -> tuple[Array, Array, Array, Array]:
        """Gamma, beta, mean and variance."""
        known = self.statistics
        assert known
        variance = np.maximum(known.deviation**2 - known.epsilon, 0)
        gamma = self.scale * np.sqrt(variance + known.epsilon)
        beta = self.shift + self.scale * known.mean
        gamma, beta, mean, variance = (
            per_channel(np.asarray(array), known.channels)
            for array in (gamma, beta, known.mean, variance)
        )
        return gamma, beta, mean, variance

    def fits(self, precision: Precision) -> bool:
        stored = self.batch_norm_parameters() if self.statistics else ()
        # A float16 denormal has too few digits to stand for a whole channel.
        faint = (self.scale != 0) & (np.abs(self.scale) < precision.smallest_normal)
        return precision.holds(self.scale, self.shift, *stored) and not faint.any()


@dataclass(frozen=True)
class Origin:
    """A layer of the user's model, for the report."""

    name: str
    kind: Kind


@dataclass(eq=False)
class Affine(Node):
    state: Map
    precision: Precision
    origins: list[Origin]
    # It can be removed whole, but cannot take other numbers.
    read_only: bool = False
    # Why it is still there.
    reason: Reason | None = None
    # "conv" or "arithmetic", if it has statistics and yet is not to be written as a BN.
    form: str | None = None

    @property
    def node_count(self) -> int:
        return self.state.node_count if self.rewritten else len(self.sources)

    def lets_pass(self, component: Component) -> bool:
        """A lone Mul cannot hold a shift, nor a lone Add a scale, without a second node."""
        return not self.state.statistics and not self.state.has(component)

    def alternatives(self, changes: Changes) -> list[Alternative]:
        if self.read_only:
            raise self.barrier(changes, Cause("read_only"))
        (x,), (y,) = self.inputs, self.outputs
        axes = self.state.axes | varying_axes(changes[x]) | varying_axes(changes[y])
        if len(axes) > 1:
            raise self.blocked("other_axis")
        if any(not isinstance(x.dim(axis), int) for axis in axes):
            raise self.blocked("unknown", "channel count")
        if not self.lets_pass(changes.component):
            return []
        gain = self.state.scale if changes.component is Component.SHIFT else ONE
        ahead = compact(changes[x] * gain)
        if same(ahead, changes[y]):
            return []
        behind = compact(np.where(changes[y] == 0, 0.0, changes[y] / gain))
        if changes.component is Component.SHIFT and not np.isfinite(behind).all():
            raise self.blocked("undoes_zero")
        return [[(y, ahead), (x, behind)]]

    def absorbed(self, changes: Changes) -> Map:
        (x,), (y,) = self.inputs, self.outputs
        if not self.lets_pass(changes.component):
            return self.state.with_changes(changes.component, changes[x], changes[y])
        if changes.component is Component.SCALE:
            return Map(shift=compact(self.state.shift * changes[y]))
        return self.state

    def check(self) -> None:
        if not np.isfinite(self.state.scale).all() or not np.isfinite(self.state.shift).all():
            raise self.blocked("undoes_zero")
        if not self.state.fits(self.precision):
            raise self.blocked("overflow", "parameters", self.precision.dtype)
