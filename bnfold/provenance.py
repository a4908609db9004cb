"""What the check is told about bnfold's own work. None of it can make a wrong result pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Provenance:
    # For an export: its OnnxModel before the fold, and any `RawInput` that it takes.
    unfolded: Any = None
    raw_input: Any = None
    # For a result that cannot refuse a size, the `ShapeGuards` of the trace that it came from.
    assumptions: Any = None
    # For a module that was folded in parts, each part: the original, the result and its provenance.
    parts: dict[str, tuple[Any, Any, Provenance]] | None = None
    # The model sorts or chooses by scores, so that ties decide its order.
    chooses: bool = False
    # What may be the cause, if the result turns out to be wrong.
    suspicions: list[str] = field(default_factory=list)
