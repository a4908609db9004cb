"""What the judge is asked: whether two runners compute the same on some inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from bnfold.inputs.plan import InputPlan
from bnfold.runtime.runner import Runner

InputShapes = list[tuple[int, ...]]


class SizeLimits(Protocol):
    """The sizes that a candidate was traced for."""

    def sizes_to_run(self) -> Iterator[list[InputShapes]]:
        """Lists of shapes, of each of which the first that the reference takes is enough."""

    def is_guarded(self, shapes: InputShapes) -> bool:
        """The candidate does not claim to hold for these shapes."""


@dataclass(frozen=True)
class Comparison:
    """By regions where both have graphs of one format, and end to end where the reference runs."""

    reference: Runner
    candidate: Runner
    inputs: InputPlan
    size_limits: SizeLimits | None = None
    # For "wiring", earlier comparisons cover all that differs, so an output may stay dead.
    purpose: Literal["equivalence", "wiring"] = "equivalence"
    # The candidate rests on a trace of one example. So other sizes are run even beside samples,
    # and it may fail loudly on values that the user has not asked for.
    is_traced: bool = False
    # The submodule that is compared, if it is not the whole model.
    part: str | None = None

    def on_cpu(self) -> Comparison:
        return replace(self, reference=self.reference.on_cpu(), candidate=self.candidate.on_cpu())


Comparisons = Sequence[Comparison]
