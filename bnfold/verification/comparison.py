"""What the judge is asked: whether two runners compute the same on some inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from bnfold.inputs.plan import InputPlan
from bnfold.runtime.runner import Runner
from bnfold.verification.numerics.limits import Tolerance


@dataclass(frozen=True)
class Comparison:
    """By regions where both have graphs of one format, and end to end where the reference runs."""

    reference: Runner
    candidate: Runner
    cases: InputPlan
    tolerance: Tolerance
    # For "wiring", earlier comparisons cover all that differs, so an output may stay dead.
    purpose: Literal["equivalence", "wiring"] = "equivalence"
    # The submodule that is compared, if it is not the whole model.
    part: str | None = None

    def on_cpu(self) -> Comparison:
        return replace(self, reference=self.reference.on_cpu(), candidate=self.candidate.on_cpu())
