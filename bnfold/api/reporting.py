"""Assemble the report of a fold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from bnfold.engine.outcome import Outcome
from bnfold.engine.planner import Options
from bnfold.report import Layer, Report, Size


def make_options(keep: str | Sequence[str], adjacent_only: bool, merge: bool) -> Options:
    return Options((keep,) if isinstance(keep, str) else tuple(keep), adjacent_only, merge)


def make_report(
    outcome: Outcome,
    options: Options,
    layers: Sequence[Layer],
    sizes: tuple[Size, Size],
    warnings: Iterable[str] = (),
) -> Report:
    unmatched = (f"--keep {p} matches no layer" for p in outcome.unmatched(options.keep))
    return Report(
        tuple(layer for layer in layers if layer.kind != "arithmetic"),
        tuple(layer for layer in layers if layer.kind == "arithmetic"),
        *sizes,
        warnings=(*warnings, *unmatched),
    )
