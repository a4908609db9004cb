"""Judge one tensor on one input: how far apart the models are, and how far they may be.

    limit = tolerance * size of the channel + NOISE_MULTIPLE * noise of the channel

The noise is how far the tensor moves when the input moves by a rounding error. It is only measured
for a tensor that is over the first term, or that has to prove the models equal on its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import numpy as np

from bnfold.report.records import Comparison
from bnfold.runtime.runner import Tensor, epsilon, format_shape, is_float
from bnfold.verification.numerics import tolerances as limits

Role = Literal["output", "logits", "inner"]


class Doubt(Enum):
    """Why an input says nothing about a tensor."""

    NOISY = "moves too far under rounding alone"
    DEAD = "does not respond to the input"
    SATURATED = "is saturated"
    NOT_FINITE = "holds NaN or infinity"


@dataclass(frozen=True)
class Tolerance:
    precision: str
    rtol: float | None = None
    atol: float | None = None

    @property
    def is_overridden(self) -> bool:
        return self.rtol is not None or self.atol is not None


@dataclass(frozen=True)
class Finding:
    comparison: Comparison
    # How the tensors differ, if they do.
    difference: str | None
    doubt: Doubt | None
    # The channels that did not respond to the input.
    idle_channels: frozenset[int] = frozenset()
    # What differs is a shape, or a tensor of integers.
    is_discrete: bool = False


class Evidence:
    """What the reference does with one tensor: on an input, near it, and under rounding."""

    def __init__(self, name: str, role: Role, label: str, value: Tensor, tolerance: Tolerance):
        self._name, self._role, self._label, self._tolerance = name, role, label, tolerance
        self._bounds = limits.BY_TYPE[tolerance.precision]
        self._original, self._value = value, _widened(value)
        self._is_float = is_float(value.dtype)
        self._axes = (1, value.ndim - 1) if value.ndim > 2 else tuple(range(value.ndim))[-1:]
        self._peaks = self._by_channel(np.abs(self._value))
        self._peak = float(self._peaks.max())
        self._span = float(np.ptp(self._value)) if value.size else 0.0
        self._response: Tensor | None = None
        self._noise = np.zeros_like(self._peaks)
        # How far each value has been seen to jump, and whether the tensor's shape has.
        self._jumps: Tensor | None = None
        self._shape_responds = self._shape_jumps = False
        self._tie_count = 0
        self._terms = np.zeros_like(self._peaks)
        # All evidence that will be gathered has been.
        self.is_complete = False

    def add_response(self, shaken: Tensor | None) -> None:
        self._shape_responds = shaken is not None and shaken.shape != self._value.shape
        self._response = self._by_channel(self._distances(shaken))

    def add_noise(self, nudged: Tensor | None, start: Tensor | None = None) -> None:
        """`start` is where it moved from, if that is not the reference's value."""
        moved = self._distances(nudged, start)
        far = moved > self._bounds.output * self._peak
        are_ties = limits.NOISE_MULTIPLE * moved.max(initial=0) > self._bounds.ceiling * self._peak
        if not self._is_float or (are_ties and far.mean() <= limits.TIE_SHARE):
            self.add_jumps(nudged if start is None else None)
            self._tie_count = max(self._tie_count, int(far.sum()))
            moved = moved * (~far & self._is_float)
        self._noise = np.maximum(self._noise, self._by_channel(moved))

    def add_terms(self, jittered: Tensor, step: float) -> None:
        """Moving each constant by a share of itself shows the size of the terms that it makes."""
        self._terms = np.maximum(self._terms, self._by_channel(self._distances(jittered)) / step)

    def add_jumps(self, nudged: Tensor | None) -> None:
        """After Round or TopK, a value near a tie moves by a whole step or not at all."""
        self._shape_jumps |= nudged is not None and nudged.shape != self._value.shape
        moved = self._distances(nudged)
        self._jumps = moved if self._jumps is None else np.maximum(self._jumps, moved)

    def judge(self, other: Tensor | None) -> Finding:
        if mismatch := self._structural_mismatch(other):
            inf, is_tie = float("inf"), self._shape_jumps and other is not None
            comparison = self._comparison(False, inf, None, inf, 0.0)
            if is_tie:
                return Finding(comparison, None, Doubt.NOISY)
            is_reshaped = other is not None and other.shape != self._value.shape
            return Finding(comparison, mismatch, None, is_discrete=is_reshaped)
        assert other is not None
        errors = self._distances(other)
        largest, doubt = float(errors.max(initial=0)), self._doubt()
        if self._jumps is not None:
            # An index at a tie may become any other, and a number jumps about as far as it did.
            errors = errors * (errors > 2 * self._jumps if self._is_float else self._jumps == 0)
        if not self._is_float:
            wrong = (errors > 0) if other.dtype.kind not in "OUS" else other != self._original
            count, allowed = int(np.sum(wrong)), other.size // limits.TIE_RATE
            difference = f"differs in {count} of {other.size} values" if count > allowed else None
            comparison = self._comparison(not doubt, largest, None, count, allowed)
            return Finding(comparison, difference, doubt, is_discrete=True)
        each_error, errors, allowances = errors, self._by_channel(errors), self._limits()
        worst, channel = self._worst(np.where(errors > 0, errors / allowances, 0))
        error, limit = float(errors[worst]), float(allowances[worst])
        where = "" if channel is None else f" in channel {channel}"
        difference = f"differs by {error:.1e}{where}, over its limit of {limit:.1e}"
        channels = other.shape[self._axes[0]] if self._axes and other.size else 0
        idle: Iterable[int] = (
            () if self._response is None else np.flatnonzero(self._response[:channels] == 0)
        )
        # Among ties, a few more values may sit on one that no nudge has crossed.
        if (
            is_tie := self.is_complete
            and error > limit
            and (each_error > limit).sum() <= self._tie_count
        ):
            doubt = Doubt.NOISY
        comparison = self._comparison(not doubt, largest, channel, error, limit, other)
        return Finding(
            comparison, difference if error > limit and not is_tie else None, doubt, frozenset(idle)
        )

    def _structural_mismatch(self, other: Tensor | None) -> str | None:
        own = self._original
        if other is None:
            return "is missing"
        if other.shape != own.shape:
            return f"has shape {format_shape(other.shape)} instead of {format_shape(own.shape)}"
        if other.dtype != own.dtype and self._role == "output":
            return f"has type {other.dtype} instead of {own.dtype}"
        if self._is_float and not (np.isfinite(own).all() and np.isfinite(other).all()):
            special = [np.where(np.isfinite(x), 0, x).astype(np.float32) for x in (own, other)]
            if not np.array_equal(special[0], special[1], equal_nan=True):
                return "has NaN or infinity in other places"
        return None

    def _limits(self) -> Tensor:
        settings, peaks, noise = self._tolerance, self._peaks, self._noise
        unit, span = epsilon(settings.precision), self._span
        sizes, tolerance = (
            peaks,
            self._bounds.region if self._role == "inner" else self._bounds.output,
        )
        if self._response is not None:
            # A channel is judged by its own size, so that a large one cannot hide it. But it may be
            # small by chance, as a logit near zero is; then it moves far when the input does.
            typical, span = _typical(peaks), max(span, self._response.max())
            moving = np.minimum(typical, limits.RESPONSE_MULTIPLE * self._response)
            # Where its own noise cannot be measured, the typical channel stands in for it.
            is_measured = (noise > 0) & (settings.precision in ("float32", "float64"))
            sizes = np.maximum(peaks, np.where(is_measured, moving, typical))
            noise = np.where(is_measured, noise, np.maximum(noise, _typical(noise)))
            tolerance = tolerance if noise.any() else self._bounds.output
        given = (settings.atol or 0) + (settings.rtol or 0) * sizes
        if settings.is_overridden and self._role != "inner":
            return given
        if span and self._role != "inner":
            sizes = np.clip(span, limits.OFFSET_SHARE * sizes, sizes)
        # Runtimes compute Sigmoid and Tanh to a rounding error of 1, however small the result.
        rounding = limits.ROUNDING_UNITS * unit * np.maximum(peaks, self._squashed_channels())
        rounding = np.maximum(rounding, limits.ROUNDING_UNITS * unit * self._terms)
        rounding = np.maximum(rounding, self._bounds.negligible)
        return np.maximum(
            np.maximum(tolerance * sizes, rounding) + limits.NOISE_MULTIPLE * noise, given
        )

    def _squashed_channels(self) -> Tensor:
        """Those of an output whose values look like a Sigmoid's, a Softmax's or a Tanh's."""
        if self._role != "output":
            return np.zeros(self._peaks.shape, bool)
        is_positive = self._by_channel(np.maximum(-self._value, 0)) == 0
        is_tanh = self._value.min(initial=0) < limits.SATURATION - 1 and self._peak <= 1 + 1e-6
        return (self._peaks <= 1 + 1e-6) & (is_positive | is_tanh)

    def _doubt(self) -> Doubt | None:
        own, peak, noise = self._original, self._peak, float(self._noise.max())
        if self._is_float and not peak and not np.isfinite(own).all():
            return Doubt.NOT_FINITE
        is_noisy = (
            limits.NOISE_MULTIPLE * noise > self._bounds.ceiling * peak
            and not self._tolerance.is_overridden
        )
        step = self._bounds.ceiling * peak * self._is_float
        jumps = 0 if self._jumps is None else np.sum(self._jumps > step)
        if is_noisy or jumps > limits.TIE_SHARE * own.size:
            return Doubt.NOISY
        if self._is_float and 0 < peak <= 1 + 1e-6 and self._looks_squashed():
            size, edge = np.abs(self._value), limits.SATURATION
            if not ((size > edge * max(peak, 0.1)) & (size < 1 - edge)).any():
                return Doubt.SATURATED
        if self._response is None or not self._is_float:
            responds = self._response is not None and bool(self._response.any())
            responds |= bool(own.size and (own != own.flat[0]).any())
        else:
            floor = min(self._bounds.output, limits.SATURATION) * min(peak, self._span)
            responds = bool(peak and self._response.max() > floor + noise)
        return None if responds or self._shape_responds else Doubt.DEAD

    def _looks_squashed(self) -> bool:
        return not 0 > self._value.min() >= limits.SATURATION - 1 and self._role != "logits"

    def _distances(self, other: Tensor | None, start: Tensor | None = None) -> Tensor:
        origin = self._value if start is None else _widened(start)
        if other is None or not other.shape == origin.shape == self._value.shape:
            return np.zeros_like(self._value)
        return np.asarray(np.abs(_widened(other) - origin))

    def _by_channel(self, values: Tensor) -> Tensor:
        """The largest value of each channel, for each axis that may hold the channels."""
        if not values.size or not self._axes:
            return np.array([values.max(initial=0)], np.float64)
        others = ((*range(axis), *range(axis + 1, values.ndim)) for axis in self._axes)
        return np.concatenate([values.max(axis=axes) for axes in others], dtype=np.float64)

    def _worst(self, shares: Tensor) -> tuple[int, int | None]:
        """The worst entry of `shares`, and the channel it stands for."""
        if not self._value.size or not self._axes:
            return 0, None
        count = self._value.shape[self._axes[0]]
        first, last = shares[:count], shares[count:]
        # A wrong channel shows at every position of another axis, so it is where fewer fail.
        failing = [(part > 1).mean() if (part > 1).any() else 2 for part in (first, last)]
        if failing[1] < failing[0]:
            return count + int(last.argmax()), int(last.argmax())
        return int(first.argmax()), int(first.argmax())

    def _comparison(
        self,
        live: bool,
        largest: float,
        channel: int | None,
        error: float,
        limit: float,
        other: Tensor | None = None,
    ) -> Comparison:
        cosine = top1 = None
        if other is not None and self._role == "output" and other.size:
            a, b = self._value.astype(np.float64), _widened(other).astype(np.float64)
            norms = np.linalg.norm(a) * np.linalg.norm(b)
            cosine = float(np.vdot(a, b) / norms) if norms else None
            if a.ndim == 2 and a.shape[1] > 1:
                top1 = float((a.argmax(axis=1) == b.argmax(axis=1)).mean())
        relative = largest / self._peak if self._peak else float("inf") if largest else 0.0
        identity = self._name, self._role, self._label
        return Comparison(*identity, live, largest, relative, channel, error, limit, cosine, top1)


def _widened(values: Tensor) -> Tensor:
    """Numbers that can be subtracted. NaN and infinity are compared by position instead."""
    if values.dtype.kind in "OUS":
        return np.zeros(values.shape)
    wide = values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)
    return wide if np.isfinite(wide).all() else np.nan_to_num(wide, nan=0, posinf=0, neginf=0)


def _typical(values: Tensor) -> float:
    used = np.sort(values[values > 0])
    return float(used[(used.size - 1) // 2]) if used.size else 0.0
