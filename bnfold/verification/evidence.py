"""Judge one tensor on one input: how far apart the models are, and how far they may be.

    limit = tolerance * size of the channel + NOISE_MULTIPLE * noise of the channel

The noise is how far the reference itself moves when its input moves by a rounding error.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bnfold.report import Comparison
from bnfold.verification.runner import Tensor, epsilon, format_shape, is_float

NOISE_MULTIPLE = 10
# The tolerance for each type, and the limit above which an input proves nothing.
_BY_TYPE = {
    "bfloat16": (5e-2, 3e-1),
    "float16": (1e-2, 1e-1),
    "float32": (1e-4, 1e-2),
    "float64": (1e-9, 1e-2),
}
# A probability this close to 0 or 1 says nothing about what came before it.
_SATURATION = 1e-3
# One integer in this many may differ, as ties in an ArgMax do.
_TIE_RATE = 10_000
# Two tensors that differ in under this share of their values may have been rounded to steps.
_FEW = 0.01

NOISY = "moves too far under rounding alone"
Role = Literal["output", "logits", "inner"]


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
    # Why this input says nothing about the tensor, if so.
    doubt: str | None
    # The channels that did not respond to it.
    idle_channels: frozenset[int] = frozenset()


class Evidence:
    """What the reference does with one tensor: on an input, near it, and under rounding."""

    def __init__(
        self,
        name: str,
        role: Role,
        label: str,
        value: Tensor,
        shaken: Tensor | None,
        tolerance: Tolerance,
    ) -> None:
        self._name, self._role, self._label, self._tolerance = name, role, label, tolerance
        self._original = value
        self._is_float = is_float(value.dtype)
        self._value = _widened(value)
        self._axes = _channel_axes(value.ndim, role)
        self._response = self._distance(shaken)
        self._noise = np.zeros_like(self._response)
        self._flips = 0
        # A shape that depends on the data is a response too.
        self._reshapes = shaken is not None and shaken.shape != value.shape

    def add_noise(self, nudged: Tensor | None) -> None:
        self._noise = np.maximum(self._noise, self._distance(nudged))
        if not self._is_float and nudged is not None and nudged.shape == self._original.shape:
            self._flips = max(self._flips, int((nudged != self._original).sum()))

    def differs_in_few(self, other: Tensor | None) -> bool:
        own = self._original
        if other is None or other.shape != own.shape:
            return False
        return bool((other != own).sum() <= max(1, _FEW * own.size) < own.size)

    def judge(self, other: Tensor | None) -> Finding:
        if mismatch := self._structural_mismatch(other):
            inf = float("inf")
            return Finding(self._comparison(False, inf, inf, None, inf, 0.0), mismatch, None)
        assert other is not None
        return self._judge_floats(other) if self._is_float else self._judge_integers(other)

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

    def _judge_integers(self, other: Tensor) -> Finding:
        own = self._original
        wrong = int((other != own).sum())
        allowed = NOISE_MULTIPLE * self._flips + own.size // _TIE_RATE
        doubt = None
        if allowed > _BY_TYPE["float32"][1] * own.size:
            doubt = NOISY
        elif not (self._response.any() or self._reshapes or (own != own.flat[:1]).any()):
            doubt = "does not respond to the input"
        error = float(self._distance(other).max())
        relative = _ratio(error, float(np.abs(self._value).max(initial=0)))
        comparison = self._comparison(not doubt, error, relative, None, wrong, allowed)
        return Finding(
            comparison,
            f"differs in {wrong} of {own.size} values" if wrong > allowed else None,
            doubt,
        )

    def _judge_floats(self, other: Tensor) -> Finding:
        errors, peaks = self._distance(other), self._by_channel(np.abs(self._value))
        limits = self._limits(peaks)
        shares = np.where(errors > 0, errors / limits, 0)
        worst, channel = self._worst(shares)
        doubt, largest = self._doubt(float(peaks.max())), float(errors.max())
        error, limit = float(errors[worst]), float(limits[worst])
        comparison = self._comparison(
            not doubt, largest, _ratio(largest, float(peaks.max())), channel, error, limit, other
        )
        difference = None
        if error > limit:
            where = "" if channel is None else f" in channel {channel}"
            difference = f"differs by {error:.1e}{where}, over its limit of {limit:.1e}"
        channels = self._value.shape[self._axes[0]] if self._axes and self._value.size else 0
        idle = np.flatnonzero(self._response[:channels] == 0).tolist()
        return Finding(comparison, difference, doubt, frozenset(idle))

    def _limits(self, peaks: Tensor) -> Tensor:
        settings, noise = self._tolerance, self._noise
        typical = _typical(peaks)
        # A channel is judged by its own size, so that a large one cannot hide it. But it may be
        # small by chance, as a logit near zero is; then it moves far when the input does.
        sizes = np.maximum(peaks, np.minimum(typical, 10 * self._response))
        # Where its own noise cannot be measured, the typical channel stands in for it.
        is_measured = (noise > 0) & (self._role != "inner") & (epsilon(settings.precision) < 1e-4)
        sizes = np.where(is_measured, sizes, np.maximum(peaks, typical))
        if settings.is_overridden:
            return (settings.atol or 0) + (settings.rtol or 0) * sizes
        noise = np.where(is_measured, noise, np.maximum(noise, _typical(noise)))
        # An offset that all values share does not make room for errors.
        span = max(float(np.ptp(self._value)) if self._value.size else 0, self._response.max())
        sizes = np.clip(span, sizes / 10, sizes) if span and self._role != "inner" else sizes
        # Runtimes compute Sigmoid and Tanh to a rounding error of 1, however small the result.
        rounding = 4 * epsilon(settings.precision) * np.maximum(peaks, self._is_squashed())
        return (
            np.maximum(_BY_TYPE[settings.precision][0] * sizes, rounding) + NOISE_MULTIPLE * noise
        )

    def _is_squashed(self) -> bool:
        """Its values look like those of a Sigmoid, a Softmax or a Tanh."""
        if self._role != "output" or not self._value.size:
            return False
        low, high = self._value.min(), self._value.max()
        return bool(high <= 1 + 1e-6 and (low >= 0 or -1 - 1e-6 <= low < _SATURATION - 1))

    def _doubt(self, peak: float) -> str | None:
        tolerance, ceiling = _BY_TYPE[self._tolerance.precision]
        if not peak and not np.isfinite(self._original).all():
            return "holds NaN or infinity"
        noise = NOISE_MULTIPLE * float(self._noise.max())
        if noise > ceiling * peak and not self._tolerance.is_overridden:
            return NOISY
        if self._is_squashed() and peak:
            size = np.abs(self._value)
            between = (size > _SATURATION * max(peak, 0.1)) & (size < 1 - _SATURATION)
            if not between.any():
                return "is saturated"
        floor = min(tolerance, 1e-3) * min(peak, float(np.ptp(self._value))) if peak else 0
        if not peak or not (self._reshapes or self._response.max() > floor + self._noise.max()):
            return "does not respond to the input"
        return None

    def _distance(self, other: Tensor | None) -> Tensor:
        if other is None or other.shape != self._value.shape:
            return self._by_channel(np.zeros_like(self._value))
        return self._by_channel(np.abs(_widened(other) - self._value))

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
        relative: float,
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
        identity = self._name, self._role, self._label
        return Comparison(*identity, live, largest, relative, channel, error, limit, cosine, top1)


def _widened(values: Tensor) -> Tensor:
    """Numbers that can be subtracted. NaN and infinity are compared by position instead."""
    if values.dtype.kind in "OUS":
        return np.zeros(values.shape)
    wide = values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)
    return wide if np.isfinite(wide).all() else np.nan_to_num(wide, nan=0, posinf=0, neginf=0)


def _channel_axes(rank: int, role: Role) -> tuple[int, ...]:
    if rank < 3:
        return (rank - 1,) if rank else ()
    return (1,) if role == "inner" and rank > 3 else (1, rank - 1)


def _typical(values: Tensor) -> float:
    used = np.sort(values[values > 0])
    return float(used[(used.size - 1) // 2]) if used.size else 0.0


def _ratio(error: float, size: float) -> float:
    return error / size if size else float("inf") if error else 0.0
