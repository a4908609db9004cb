"""The last stage of a fold or an export: its report, and an error unless the check has passed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from warnings import warn

from bnfold.engine.outcome import Summary
from bnfold.errors import BnfoldWarning, NotEquivalentError, UndecidedError
from bnfold.onnx_model.io.staging import Stage
from bnfold.options import CheckOptions, FoldOptions, InputOptions, PrecisionOptions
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
    precision: PrecisionOptions = field(default_factory=PrecisionOptions)
    # The folder for some of the check's inputs, and the original's outputs.
    test_data: Path | None = None
    # Where a folded file is written for its check, if its destination is known.
    stage: Stage | None = None

    @property
    def check_options(self) -> CheckOptions:
        """Some stages run the model though the check is off."""
        return self.checking or CheckOptions()


def checked_report(summary: Summary, check: Check | None, job: Job) -> Report:
    warnings = [*summary.warnings, *_hints(summary, job.folding)]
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
        guards=tuple(summary.guards),
        equalized=tuple(equalized),
        float16=summary.float16,
    )
    if check is not None and check.verdict == "different":
        raise NotEquivalentError(Refuse.DIFFERENT(reason=check.reason), report)
    if check is not None and check.verdict == "undecided":
        raise UndecidedError(Refuse.UNDECIDED(reason=check.reason), report)
    return report


def warn_of(report: Report) -> None:
    """For a public function, at its caller's line. The command prints the report instead."""
    for text in report.warnings:
        warn(text, BnfoldWarning, stacklevel=3)


def _hints(summary: Summary, options: FoldOptions) -> Iterator[Message]:
    for pattern in summary.outcome.unmatched(options.keep):
        yield Warn.UNMATCHED_KEEP(pattern=pattern)
    if not options.equalize:
        merged = summary.outcome.weight_ranges("merge")
        if widened := [r for r in merged if r.ratio_after > _NOTABLY_WIDER * r.ratio_before]:
            worst = max(widened, key=lambda layer: layer.ratio_after)
            yield Warn.WIDENED_RANGE(count=len(widened), layer=worst.name, ratio=worst.ratio_after)
