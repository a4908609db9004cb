"""Keep account of what the runs end to end have shown of each output."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bnfold.arrays import Array
from bnfold.report.entries import TensorError
from bnfold.verification.end_to_end import logits_of
from bnfold.verification.numerics.conclusiveness import Inconclusive
from bnfold.verification.numerics.findings import Finding, Findings
from bnfold.verification.numerics.reference_run import ReferenceRun


@dataclass
class _Output:
    # On the input where it came closest to its limit.
    closest: TensorError
    # Why no input so far shows anything about it. None once one does.
    inconclusive: Inconclusive | None
    idle_channels: frozenset[int]
    # For integers, the first that were seen. A class need not respond to a nearby input.
    integers: Array | None = None


class OutputCoverage:
    def __init__(self) -> None:
        self._outputs: dict[str, _Output] = {}

    @property
    def names(self) -> list[str]:
        return [name for name, output in self._outputs.items() if output.closest.role == "output"]

    def record(self, findings: Findings, reference: ReferenceRun) -> None:
        for name, finding in findings.items():
            output = self._add(name, finding)
            tensor = reference.tensors[name]
            if finding.inconclusive is Inconclusive.DEAD and not tensor.is_float:
                if output.integers is None:
                    output.integers = np.unique(tensor.original)
                elif not np.array_equal(output.integers, np.unique(tensor.original)):
                    output.inconclusive = None

    def record_difference(self, findings: Findings) -> None:
        for name, finding in findings.items():
            self._add(name, finding).closest = finding.error

    def why_unexercised(self, name: str) -> Inconclusive | None:
        """Live logits stand for an output that is saturated."""
        logits = self._outputs.get(logits_of(name))
        if logits and not logits.inconclusive:
            return None
        return self._outputs[name].inconclusive

    def has_steady_integers(self, name: str) -> bool:
        output = self._outputs[name]
        return output.inconclusive is not None and output.integers is not None

    def may_gain_from_more_inputs(self, name: str) -> bool:
        output = self._outputs[name]
        return bool(output.inconclusive or output.idle_channels)

    def errors(self) -> list[TensorError]:
        return [replace(o.closest, live=not o.inconclusive) for o in self._outputs.values()]

    def _add(self, name: str, finding: Finding) -> _Output:
        first = _Output(finding.error, finding.inconclusive, finding.idle_channels)
        output = self._outputs.setdefault(name, first)
        output.closest = max(output.closest, finding.error, key=_closeness)
        if not finding.inconclusive:
            output.inconclusive = None
        output.idle_channels &= finding.idle_channels
        return output


def _closeness(error: TensorError) -> tuple[bool, bool, float]:
    return math.isfinite(error.max_abs_error), error.live, error.share_of_limit
