"""What the reference does with one tensor: on an input, near it, and under rounding."""

import numpy as np

from bnfold.arrays import Array, coarsest, epsilon, is_float
from bnfold.report.entries import Role
from bnfold.runtime.runner import Lineage, Runner
from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.channels import channel_peaks


class ErrorStatistics:
    """It starts with the value alone. Further runs of the reference add to it."""

    def __init__(self, name: str, role: Role, original: Array, lineage: Lineage) -> None:
        self.name, self.role, self.lineage = name, role, lineage
        self.original, self.values = original, as_numbers(original)
        self.is_float = is_float(original.dtype)
        self.precision = lineage.precision or "float32"
        self.tolerance = tolerances.BY_TYPE[self.precision]
        self.unit = epsilon(self.precision)
        self.peaks = channel_peaks(np.abs(self.values))
        self.peak = float(self.peaks.max())
        # For each channel: how far it moves with another input, how far under a rounding error of
        # the input, and the size of the terms that it is a sum of.
        self.response: Array | None = None
        self.noise = np.zeros_like(self.peaks)
        self.terms = np.zeros_like(self.peaks)
        # How far each channel moves when the reference itself is rounded as in float16.
        self.narrowing: Array | None = None
        # How far each value has been seen to jump, and how many did under one nudge.
        self.jumps: Array | None = None
        self.tie_count = 0
        self.shape_responds = False
        self.shape_jumps = False
        # All that will be measured has been.
        self.is_complete = False

    def add_response(self, moved: Array | None) -> None:
        self.shape_responds = moved is not None and moved.shape != self.values.shape
        self.response = channel_peaks(self.distances(moved))

    def add_noise(self, nudged: Array | None, start: Array | None = None) -> None:
        """`start` is where it moved from, if that is the candidate's value."""
        moved = self.distances(nudged, start)
        is_far = moved > self.tolerance.output * self.peak
        is_over_ceiling = self.is_too_noisy(float(moved.max(initial=0)))
        if not self.is_float or (is_over_ceiling and is_far.mean() <= tolerances.TIE_SHARE):
            self.add_jumps(nudged if start is None else None)
            self.tie_count = max(self.tie_count, int(is_far.sum()))
            moved = np.where(is_far | (not self.is_float), 0, moved)
        self.noise = np.maximum(self.noise, channel_peaks(moved))

    def add_narrowing(self, rounded: Array | None) -> None:
        if rounded is not None and rounded.shape == self.values.shape:
            moved = channel_peaks(self.distances(rounded))
            self.narrowing = moved if self.narrowing is None else np.maximum(self.narrowing, moved)

    def add_jumps(self, nudged: Array | None) -> None:
        """After Round or TopK, a value near a tie moves by a whole step or not at all."""
        self.shape_jumps |= nudged is not None and nudged.shape != self.values.shape
        moved = self.distances(nudged)
        self.jumps = moved if self.jumps is None else np.maximum(self.jumps, moved)

    def add_terms(self, jittered: Array | None, step: float) -> None:
        """When each constant moves by a share of itself, a sum moves by that share of its terms."""
        if jittered is not None and self.is_float and np.isfinite(jittered).all():
            self.terms = np.maximum(self.terms, channel_peaks(self.distances(jittered)) / step)

    def is_too_noisy(self, noise: float) -> bool:
        return tolerances.NOISE_MULTIPLE * noise > self.tolerance.ceiling * self.peak

    def distances(self, other: Array | None, start: Array | None = None) -> Array:
        """Zero for a result that is missing, or has another shape."""
        origin = self.values if start is None else as_numbers(start)
        if other is None or not other.shape == origin.shape == self.values.shape:
            return np.zeros_like(self.values)
        return np.asarray(np.abs(as_numbers(other) - origin))

    @property
    def span(self) -> float:
        return float(np.ptp(self.values)) if self.values.size else 0.0


def as_numbers(values: Array) -> Array:
    """Numbers that can be subtracted. NaN and infinity are compared by position instead."""
    if values.dtype.kind in "OUS":
        return np.zeros(values.shape)
    wide = values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)
    return wide if np.isfinite(wide).all() else np.nan_to_num(wide, nan=0, posinf=0, neginf=0)


def shared_lineage(reference: Runner, candidate: Runner, name: str) -> Lineage:
    """The reference's decides, so that a candidate cannot loosen its own check.

    But a float32 copy may have run for a float64 candidate, and a module's lineage does not show
    what TorchScript or a quantizer of the user's own making does.
    """
    ours, theirs = reference.lineage(name), candidate.lineage(name)
    precision = ours.precision
    if theirs.precision == "float32":
        precision = coarsest([precision, "float32"])
    effects = ours.effects
    if ours.is_partial:
        effects |= theirs.effects
    elif "jump" in effects:
        effects |= theirs.effects & {"quantize"}
    return Lineage(precision, effects, ours.is_constant)
