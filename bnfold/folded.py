"""What a fold of either format hands to the pipeline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bnfold.engine.outcome import LayerStatus, Outcome
from bnfold.provenance import Provenance
from bnfold.report.records import Size


@dataclass
class Folded:
    # Each is an OnnxModel or a TorchModel. Without a check, the original need not be kept.
    original: Any
    result: Any
    save: Callable[[Path], None]
    outcome: Outcome
    statuses: list[LayerStatus]
    sizes: tuple[Size, Size]
    warnings: list[str] = field(default_factory=list)
    provenance: Provenance = field(default_factory=Provenance)
    # Which of torch's exporters ran.
    exporter: str | None = None
    # Another way to do the job, to fall back on if this one turns out to be different.
    fallback: Callable[[], Folded] | None = None
