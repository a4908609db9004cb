"""Compare the candidate's version of one tensor with the reference's, on one input."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bnfold.arrays import Array, format_shape
from bnfold.errors import GuardTripped
from bnfold.report.entries import TensorError
from bnfold.report.messages import Differs, Message
from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.channels import channel_count, channel_peaks, worst_channel
from bnfold.verification.numerics.conclusiveness import Inconclusive, why_inconclusive
from bnfold.verification.numerics.limits import Tolerance
from bnfold.verification.numerics.statistics import ErrorStatistics, as_numbers


@dataclass(frozen=True)
class Finding:
    error: TensorError
    # How the tensors differ, if they do.
    difference: Message | None = None
    inconclusive: Inconclusive | None = None
    # The channels that did not respond to the input.
    idle_channels: frozenset[int] = frozenset()

    @property
    def is_discrete(self) -> bool:
        """What differs is a shape, or a tensor of integers."""
        return bool(self.difference and self.difference.kind in (Differs.SHAPE, Differs.INTEGERS))

    def tolerated(self, inconclusive: Inconclusive | None) -> "Finding":
        error = replace(self.error, live=not inconclusive)
        return replace(self, error=error, difference=None, inconclusive=inconclusive)


Findings = dict[str, Finding]


class Difference(Exception):
    """The models differ. `tensor` is the first that does, where that is known."""

    def __init__(
        self, reason: Message, tensor: str | None = None, findings: Findings | None = None
    ):
        super().__init__(reason)
        self.reason, self.tensor, self.findings = reason, tensor, findings or {}

    @staticmethod
    def at(name: str, findings: Findings) -> "Difference":
        finding = findings[name]
        reason = Differs.TENSOR(name=name, how=finding.difference, input=finding.error.input)
        return Difference(reason, name, findings)

    @property
    def is_refusal(self) -> bool:
        return self.reason.kind is Differs.DOES_NOT_RUN

    @property
    def is_by_guard(self) -> bool:
        return isinstance(self.reason.facts.get("cause"), GuardTripped)

    def because(self, reason: Message) -> "Difference":
        return Difference(reason, self.tensor, self.findings)


def differing(findings: Findings) -> list[str]:
    return [name for name, finding in findings.items() if finding.difference]


def compare(
    tensor: ErrorStatistics, other: Array | None, label: str, tolerance: Tolerance
) -> Finding:
    unmeasured = TensorError(
        name=tensor.name,
        role=tensor.role,
        input=label,
        live=False,
        max_abs_error=math.inf,
        max_rel_error=math.inf,
        error=math.inf,
        limit=0.0,
    )
    if other is None:
        return Finding(unmeasured, Differs.MISSING())
    if difference := _structural_difference(tensor, other):
        finding = Finding(unmeasured, difference)
        # How many boxes pass a threshold may itself be a tie.
        return finding.tolerated(Inconclusive.NOISY) if tensor.shape_jumps else finding
    errors, inconclusive = tensor.distances(other), why_inconclusive(tensor, tolerance)
    largest = float(errors.max(initial=0))
    measured = replace(
        unmeasured,
        live=not inconclusive,
        max_abs_error=largest,
        max_rel_error=largest / (tensor.peak or largest or 1),
    )
    if tensor.is_float:
        return _compare_floats(
            tensor, other, errors, Finding(measured, None, inconclusive), tolerance
        )
    return _compare_integers(tensor, other, Finding(measured, None, inconclusive))


def _structural_difference(tensor: ErrorStatistics, other: Array) -> Message | None:
    own = tensor.original
    if other.shape != own.shape:
        return Differs.SHAPE(found=format_shape(other.shape), wanted=format_shape(own.shape))
    if other.dtype != own.dtype and tensor.role == "output":
        return Differs.TYPE(found=other.dtype, wanted=own.dtype)
    if tensor.is_float and not (np.isfinite(own).all() and np.isfinite(other).all()):
        ours, theirs = (np.where(np.isfinite(x), 0, x).astype(np.float32) for x in (own, other))
        if not np.array_equal(ours, theirs, equal_nan=True):
            return Differs.NOT_FINITE()
    return None


def _compare_integers(tensor: ErrorStatistics, other: Array, finding: Finding) -> Finding:
    is_wrong = other != tensor.original
    if tensor.jumps is not None:
        # An index at a tie may become any other.
        is_wrong = is_wrong & (tensor.jumps == 0)
    count = int(np.sum(is_wrong))
    finding = replace(finding, error=replace(finding.error, error=count))
    if not count:
        return finding
    may_be_ties = tensor.lineage.can_tie and count <= other.size // tolerances.TIE_RATE
    if tensor.is_complete and may_be_ties:
        return finding.tolerated(Inconclusive.NOISY)
    return replace(finding, difference=Differs.INTEGERS(count=count, total=other.size))


def _compare_floats(
    tensor: ErrorStatistics, other: Array, errors: Array, finding: Finding, tolerance: Tolerance
) -> Finding:
    if tensor.jumps is not None:
        # A number at a tie jumps about as far as it did under a nudge.
        is_tie = errors <= 2 * tensor.jumps
        if tolerance.is_given and tensor.role != "inner":
            # Every value moves a little, which must not widen a tolerance that the user has set.
            is_tie &= tensor.jumps > tensor.tolerance.output * tensor.peak
        errors = np.where(is_tie, 0, errors)
    by_channel, limits = channel_peaks(errors), tolerance.limits(tensor)
    count = channel_count(tensor.values)
    worst, channel = worst_channel(np.where(by_channel > 0, by_channel / limits, 0), count)
    error, limit = float(by_channel[worst]), float(limits[worst])
    record = replace(finding.error, channel=channel, error=error, limit=limit)
    if tensor.role == "output" and other.size:
        record = _with_similarity(record, tensor.values, as_numbers(other))
    finding = replace(finding, error=record)
    if tensor.response is not None:
        idle = np.flatnonzero(tensor.response[:count] == 0)
        finding = replace(finding, idle_channels=frozenset(idle.tolist()))
    if error <= limit:
        return finding
    # Among ties, a few more values may sit on one that no nudge has crossed.
    if tensor.is_complete and np.sum(errors > limit) <= tensor.tie_count:
        return finding.tolerated(Inconclusive.NOISY)
    if channel is None:
        return replace(finding, difference=Differs.VALUES(error=error, limit=limit))
    if worst < count:
        how = Differs.CHANNEL(error=error, channel=channel, limit=limit)
    else:
        how = Differs.LAST_AXIS(error=error, channel=channel, limit=limit)
    return replace(finding, difference=how)


def _with_similarity(record: TensorError, wanted: Array, found: Array) -> TensorError:
    """These are for the reader. No verdict rests on them: they ignore scale and offset."""
    a, b = wanted.astype(np.float64), found.astype(np.float64)
    if norms := np.linalg.norm(a) * np.linalg.norm(b):
        record = replace(record, cosine=float(np.vdot(a, b) / norms))
    if a.ndim == 2 and a.shape[1] > 1:
        record = replace(record, top1_agreement=float(np.mean(a.argmax(1) == b.argmax(1))))
    return record
