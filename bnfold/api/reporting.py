"""The last stage of a fold or an export: its report, and an error unless the check has passed."""

from collections.abc import Iterator
from dataclasses import dataclass

from bnfold.engine.outcome import Summary
from bnfold.errors import NotEquivalentError, UndecidedError
from bnfold.options import CheckOptions, FoldOptions, InputOptions
from bnfold.report.messages import Message, Refuse, Warn
from bnfold.report.reasons import as_layer
from bnfold.report.records import Check, Report

# Three more bits of the eight.
_NOTABLY_WIDER = 8


@dataclass(frozen=True, kw_only=True)
class Job:
    """The options that a fold and an export share."""

    folding: FoldOptions
    inputs: InputOptions
    # None skips the check.
    checking: CheckOptions | None


def checked_report(
    summary: Summary, check: Check | None, job: Job, *, normalizes: bool = False
) -> Report:
    """`normalizes` says that the model itself applies the given mean and deviation."""
    warnings = [*summary.warnings, *_hints(summary, check, job.folding)]
    if not normalizes:
        warnings += idle_option_warnings(job.inputs)
    layers = [as_layer(status) for status in summary.statuses]
    equalized = summary.outcome.weight_ranges("equalize") if job.folding.equalize else []
    report = Report(
        layers=tuple(layer for layer in layers if layer.kind != "arithmetic"),
        arithmetic=tuple(layer for layer in layers if layer.kind == "arithmetic"),
        before=summary.before,
        after=summary.after,
        check=check,
        warnings=tuple(map(str, warnings)),
        parts=summary.parts,
        exporter=summary.exporter,
        equalized=tuple(equalized),
    )
    if check is not None and check.verdict == "different":
        raise NotEquivalentError(Refuse.DIFFERENT(reason=check.reason), report)
    if check is not None and check.verdict == "undecided":
        raise UndecidedError(Refuse.UNDECIDED(reason=check.reason), report)
    return report


def idle_option_warnings(inputs: InputOptions) -> list[Message]:
    is_given = inputs.mean is not None or inputs.std is not None
    return [Warn.IDLE_NORMALIZATION()] if is_given and inputs.samples is None else []


def _hints(summary: Summary, check: Check | None, options: FoldOptions) -> Iterator[Message]:
    if check is not None:
        yield from (Warn.HOLDS_FOR(sizes=sizes) for sizes in check.holds_for)
    for pattern in summary.outcome.unmatched(options.keep):
        yield Warn.UNMATCHED_KEEP(pattern=pattern)
    if not options.equalize:
        merged = summary.outcome.weight_ranges("merge")
        if widened := [r for r in merged if r.ratio_after > _NOTABLY_WIDER * r.ratio_before]:
            worst = max(widened, key=lambda layer: layer.ratio_after)
            yield Warn.WIDENED_RANGE(count=len(widened), layer=worst.name, ratio=worst.ratio_after)
