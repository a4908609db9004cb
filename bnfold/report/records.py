"""What a fold and a check found, as text and as JSON, whose keys are these records' fields."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bnfold.report.entries import (
    Float16,
    Layer,
    Regions,
    RuntimeResult,
    Size,
    TensorError,
    Verdict,
    WeightRange,
)
from bnfold.report.messages import some
from bnfold.report.text import (
    describe_float16,
    describe_output,
    describe_regions,
    describe_runtime,
    each_layer,
    kept_by_cause,
    printable,
    tally,
)

FORMAT = 1
NOTHING_TO_FOLD = "nothing to fold"
_FOR_TEXT = ("cause", "is_like_a_norm")


@dataclass(frozen=True, kw_only=True)
class Check:
    """The result of comparing two models. It is true only if they are equivalent."""

    verdict: Verdict
    provider: str
    reason: str | None = None
    first_divergence: str | None = None
    inputs: tuple[str, ...] = ()
    tensors: tuple[TensorError, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()
    regions: Regions | None = None
    # The sizes outside which an exported file raises an error or, without guards, is wrong.
    holds_for: tuple[str, ...] = ()
    reference_provider: str | None = None
    # How many ran. Of more than twenty, `inputs` has the first ten and the last ten.
    input_count: int = 0
    runtimes: tuple[RuntimeResult, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict == "equivalent"

    def __str__(self) -> str:
        return describe_check(self)


@dataclass(frozen=True, kw_only=True)
class Report:
    """`layers` lists the normalization layers, and `arithmetic` the other constant arithmetic."""

    layers: tuple[Layer, ...] = ()
    arithmetic: tuple[Layer, ...] = ()
    before: Size | None = None
    after: Size | None = None
    check: Check | None = None
    warnings: tuple[str, ...] = ()
    # For a module that could not be traced whole, the submodules that were folded.
    parts: tuple[str, ...] | None = None
    exporter: str | None = None
    # The conditions outside which an exported file raises an error.
    guards: tuple[str, ...] = ()
    # The layers that were equalized, before and after that.
    equalized: tuple[WeightRange, ...] = ()
    float16: Float16 | None = None
    # For an ONNX file, what its `inputs`, `outputs` or `opset` are now, if they have changed.
    interface: dict[str, str] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return describe_report(self)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **_jsonable(dataclasses.asdict(self))}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


def describe_report(
    report: Report,
    *,
    every_layer: bool = False,
    verbose: bool = False,
    paint: Callable[[str], str] = str,
) -> str:
    """Kept layers are grouped by cause, unless `every_layer`. `paint` colours the verdict."""
    is_idle = _is_idle(report) and not (verbose or every_layer)
    if every_layer:
        lines = [*each_layer(report.layers, report.arithmetic), *_totals(report)]
    else:
        norms = [layer for layer in report.layers if verbose or layer.kind == "batch_norm"]
        decomposed = [layer for layer in report.arithmetic if layer.is_like_a_norm]
        totals = [NOTHING_TO_FOLD] if is_idle else _totals(report)
        lines = [*totals, *kept_by_cause([*norms, *decomposed])]
    lines += [f"warning: {warning}" for warning in report.warnings]
    lines = list(map(printable, lines))
    if report.check is not None and not is_idle:
        lines.append(describe_check(report.check, paint, verbose=verbose))
    return "\n".join(lines)


def describe_check(
    check: Check, paint: Callable[[str], str] = str, *, verbose: bool = False
) -> str:
    """A check that has not passed gets all its details."""
    verbose = verbose or not check
    outputs = [tensor for tensor in check.tensors if tensor.role == "output"]
    details = [line for tensor in outputs for line in describe_output(tensor, verbose=verbose)]
    if check.regions and verbose:
        counts, *skipped = describe_regions(check.regions)
        details += [counts, *(f"  {line}" for line in skipped)]
    if check.inputs and verbose:
        details.append(f"ran on {describe_runs(check)}")
    elif not _is_on_cpu(check):
        details.append(f"ran on {_providers(check)}")
    details += map(describe_runtime, check.runtimes)
    details += [f"note: {note}" for note in check.notes]
    verdict = paint(check.verdict) + (printable(f": {check.reason}") if check.reason else "")
    return "\n  ".join([verdict, *map(printable, details)])


def _is_idle(report: Report) -> bool:
    """The model is as it came, and the check has nothing to tell."""
    before, after, check = report.before, report.after, report.check
    if check is not None and not (check and _is_on_cpu(check) and not check.runtimes):
        return False
    layers = *report.layers, *report.arithmetic
    has_folded = any(layer.status == "folded" or layer.form for layer in layers)
    has_other_changes = report.interface or report.equalized or report.float16 or report.exporter
    is_alike = before and after and before == dataclasses.replace(after, bytes=before.bytes)
    return bool(is_alike) and not (has_folded or has_other_changes)


def _is_on_cpu(check: Check) -> bool:
    return all(
        "cpu" in name.lower() for name in (check.provider, check.reference_provider or "cpu")
    )


def _providers(check: Check) -> str:
    if check.reference_provider in (None, check.provider):
        return check.provider
    return f"{check.provider}, against {check.reference_provider}"


def describe_runs(check: Check) -> str:
    unlisted = check.input_count - len(check.inputs)
    more = f"; and {unlisted:,} more" if unlisted > 0 else ""
    return f"{_providers(check)}: {'; '.join(check.inputs)}{more}"


def _totals(report: Report) -> Iterator[str]:
    before, after = report.before, report.after
    if before and after:
        norms = [layer for layer in report.layers if layer.kind == "batch_norm"]
        yield f"BatchNorm  {tally(norms)}"
        if report.arithmetic:
            yield f"arithmetic {tally(report.arithmetic)}"
        yield f"nodes      {before.nodes:,} -> {after.nodes:,}"
        if before.convolutions != after.convolutions:
            yield f"convs      {before.convolutions:,} -> {after.convolutions:,}"
        yield f"bytes      {before.bytes:,} -> {after.bytes:,}"
    for topic, now in report.interface.items():
        yield f"{topic:<11}{now}"
    if report.parts is not None:
        yield f"in parts   {some(report.parts) or 'none'}"
    if report.equalized:
        widest_before = max(layer.ratio_before for layer in report.equalized)
        widest_after = max(layer.ratio_after for layer in report.equalized)
        yield (
            f"equalized  {len(report.equalized)} layers, largest over smallest channel "
            f"{widest_before:,.1f} -> {widest_after:,.1f} at most"
        )
    if report.exporter:
        yield f"exporter   {report.exporter}"
    for guard in report.guards:
        yield f"guard      {guard}"
    if report.float16:
        yield from describe_float16(report.float16)


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items() if key not in _FOR_TEXT}
    if isinstance(value, tuple):
        return [_jsonable(item) for item in value]
    # JSON has no infinity.
    return None if isinstance(value, float) and not math.isfinite(value) else value
