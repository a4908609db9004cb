"""What the judge is asked: whether two runners compute the same on some inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from bnfold.inputs.plan import InputPlan
from bnfold.runtime.runner import Runner

InputShapes = list[tuple[int, ...]]


class SizeLimits(Protocol):
    """The sizes that a candidate was traced for, where it cannot refuse others itself."""

    def sizes_to_run(self) -> Iterator[list[InputShapes]]:
        """Lists of shapes, of each of which the first that the reference takes is enough."""

    def beyond_reach(self) -> list[str]:
        """The limits that only sizes too large to run would break."""

    def broken_limit(self, shapes: InputShapes) -> str | None:
        """The limit that these shapes are past, if the candidate is worth having within it."""

    def suspected_cause(self, shapes: InputShapes) -> str:
        """Why the candidate may be wrong for shapes that break no such limit."""


@dataclass(frozen=True)
class Comparison:
    """By regions where both have graphs of one format, and end to end where the reference runs."""

    reference: Runner
    candidate: Runner
    inputs: InputPlan
    size_limits: SizeLimits | None = None
    # For "wiring", earlier comparisons cover all that differs, so an output may stay dead.
    purpose: Literal["equivalence", "wiring"] = "equivalence"
    # The candidate is a trace, which may fail loudly on values that the user has not asked for.
    may_refuse: bool = False
    # The submodule that is compared, if it is not the whole model.
    part: str | None = None

    def on_cpu(self) -> Comparison:
        return replace(self, reference=self.reference.on_cpu(), candidate=self.candidate.on_cpu())


Comparisons = Sequence[Comparison]
