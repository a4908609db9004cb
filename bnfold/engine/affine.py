"""Nodes that compute `y = scale * x + shift` for each channel: BN, and constant arithmetic."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from bnfold.engine.change import (
    ONE,
    ZERO,
    Array,
    Part,
    along,
    compact,
    per_channel,
    same,
    varying_axes,
)
from bnfold.engine.graph import Changes, Node, Remedy, Value
from bnfold.engine.precision import Precision
from bnfold.errors import InputError
from bnfold.report import Kind

DIVIDES_BY_ZERO = "which would have to undo a scale of zero"


@dataclass(frozen=True)
class Statistics:
    """What a BN knows of its input. They follow the input through every change to it."""

    mean: Array
    spread: Array
    epsilon: float
    channels: int
    axis: int


@dataclass(frozen=True)
class Map:
    scale: Array = field(default_factory=lambda: ONE)
    shift: Array = field(default_factory=lambda: ZERO)
    # A map with statistics is written as one BN, and any other as a Mul and an Add.
    statistics: Statistics | None = None

    def has(self, part: Part) -> bool:
        return bool(((self.scale if part is Part.SCALE else self.shift) != part.neutral).any())

    @property
    def is_identity(self) -> bool:
        return not any(map(self.has, Part))

    @property
    def node_count(self) -> int:
        return 1 if self.statistics else sum(map(self.has, Part))

    @property
    def axes(self) -> set[int]:
        axes = varying_axes(self.scale) | varying_axes(self.shift)
        if known := self.statistics:
            axes |= {known.axis} | varying_axes(known.mean) | varying_axes(known.spread)
        return axes

    @property
    def input_size(self) -> Array:
        """The usual size of the input. Without statistics, one is the best guess."""
        return np.hypot(self.statistics.mean, self.statistics.spread) if self.statistics else ONE

    @property
    def output_size(self) -> Array:
        if not (known := self.statistics):
            return np.maximum(np.abs(self.scale), ONE)
        return np.hypot(self.scale * known.spread, self.scale * known.mean + self.shift)

    def then(self, other: Map) -> Map:
        statistics = self.statistics
        if not statistics and (later := other.statistics):
            scale = np.where(self.scale == 0, 1.0, self.scale)
            mean, spread = (later.mean - self.shift) / scale, later.spread / np.abs(scale)
            statistics = replace(later, mean=mean, spread=spread)
        shift = other.scale * self.shift + other.shift
        return Map(compact(other.scale * self.scale), compact(shift), statistics)

    def with_changes(self, part: Part, of_input: Array, of_output: Array) -> Map:
        known = self.statistics
        if part is Part.SHIFT:
            known = known and replace(known, mean=known.mean + of_input)
            return Map(self.scale, compact(self.shift + of_output - self.scale * of_input), known)
        known = known and replace(
            known, mean=known.mean * of_input, spread=known.spread * np.abs(of_input)
        )
        gain = np.where(of_input == of_output, 1.0, of_output / of_input)
        return Map(compact(self.scale * gain), compact(self.shift * of_output), known)

    def batch_norm_parameters(self) -> tuple[Array, Array, Array, Array]:
        """Gamma, beta, mean and variance."""
        known = self.statistics
        assert known
        variance = np.maximum(known.spread**2 - known.epsilon, 0)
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
    # A clause that says why it can be removed whole, but cannot take other numbers.
    read_only: str | None = None
    # Why it is still there.
    reason: str | None = None

    @property
    def node_count(self) -> int:
        return self.state.node_count if self.rewritten else len(self.sources)

    def lets_pass(self, part: Part) -> bool:
        """A lone Mul cannot hold a shift, nor a lone Add a scale, without a second node."""
        return not self.state.statistics and not self.state.has(part)

    def remedies(self, changes: Changes) -> list[Remedy]:
        if self.read_only:
            raise self.barrier(changes, self.read_only)
        (x,), (y,) = self.inputs, self.outputs
        axes = self.state.axes | varying_axes(changes[x]) | varying_axes(changes[y])
        if len(axes) > 1:
            raise self.blocked("which acts along another axis")
        if any(not isinstance(x.dim(axis), int) for axis in axes):
            raise self.blocked("whose channel count is not known")
        if not self.lets_pass(changes.part):
            return []
        gain = self.state.scale if changes.part is Part.SHIFT else ONE
        ahead = compact(changes[x] * gain)
        if same(ahead, changes[y]):
            return []
        behind = compact(np.where(changes[y] == 0, 0.0, changes[y] / gain))
        if changes.part is Part.SHIFT and not np.isfinite(behind).all():
            raise self.blocked(DIVIDES_BY_ZERO)
        return [[(y, ahead), (x, behind)]]

    def absorbed(self, changes: Changes) -> Map:
        (x,), (y,) = self.inputs, self.outputs
        if not self.lets_pass(changes.part):
            return self.state.with_changes(changes.part, changes[x], changes[y])
        if changes.part is Part.SCALE:
            return Map(shift=compact(self.state.shift * changes[y]))
        return self.state

    def check(self) -> None:
        if not np.isfinite(self.state.scale).all() or not np.isfinite(self.state.shift).all():
            raise self.blocked(DIVIDES_BY_ZERO)
        if not self.state.fits(self.precision):
            raise self.blocked(f"whose parameters would not fit in {self.precision.dtype}")


def batch_norm_map(name: str, x: Value, parameters: list[Array], epsilon: float) -> Map:
    """`scale = gamma / sqrt(var + epsilon)` and `shift = beta - scale * mean`, along axis 1."""
    assert x.shape is not None
    axis = 1 - len(x.shape)
    x.learn_dim(axis, parameters[0].size)
    channels = parameters[0].size
    for label, array in zip(("gamma", "beta", "mean", "variance"), parameters, strict=True):
        if array.size != x.dim(axis):
            raise InputError(
                f"BN {name}: its {label} has length {array.size}, "
                f"but its input has {x.dim(axis)} channels"
            )
        if not np.isfinite(array).all():
            raise InputError(f"BN {name}: its {label} is not finite")
    gamma, beta, mean, variance = (along(axis, array) for array in parameters)
    if not (variance + epsilon > 0).all():
        raise InputError(f"BN {name}: its variance plus epsilon is not positive")
    spread = np.sqrt(variance + epsilon)
    scale = gamma / spread
    statistics = Statistics(mean, spread, epsilon, channels, axis)
    return Map(compact(scale), compact(beta - scale * mean), statistics)


def arithmetic_map(op: str, x: Value, constant: Array, *, constant_first: bool) -> Map | None:
    """The map of Mul, Div, Add or Sub with a constant, or None if that is not per-channel."""
    axes = varying_axes(constant)
    may_broadcast = constant.ndim > len(x.shape or ()) or any(
        x.dim(axis) != constant.shape[axis] for axis in axes
    )
    if len(axes) > 1 or may_broadcast or not constant.size or not np.isfinite(constant).all():
        return None
    constant = compact(constant)
    if op == "Mul":
        return Map(scale=constant)
    if op == "Add":
        return Map(shift=constant)
    if op == "Sub":
        return Map(-ONE, constant) if constant_first else Map(shift=np.asarray(-constant))
    return None if constant_first or not constant.all() else Map(scale=compact(1 / constant))
