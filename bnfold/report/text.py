"""Reports and checks as text for a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from bnfold.report.messages import some

if TYPE_CHECKING:
    from bnfold.report.records import Check, Float16, Layer, Regions, Report, TensorError

_MAX_SKIPPED_LISTED = 5


def printable(text: str) -> str:
    """Names come from the model, so they must not steer the terminal or start a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe_report(
    report: Report, *, every_layer: bool = False, paint: Callable[[str], str] = str
) -> str:
    """Kept layers are grouped by cause, unless `every_layer`. `paint` colours the verdict."""
    if every_layer:
        lines = [*_each_layer(report), *_totals(report)]
    else:
        decomposed = [layer for layer in report.arithmetic if layer.is_like_a_norm]
        lines = [*_totals(report), *_kept_by_cause([*report.layers, *decomposed])]
    lines += [f"warning: {warning}" for warning in report.warnings]
    lines = list(map(printable, lines))
    if report.check is not None:
        lines.append(describe_check(report.check, paint))
    return "\n".join(lines)


def describe_check(check: Check, paint: Callable[[str], str] = str) -> str:
    outputs = [tensor for tensor in check.tensors if tensor.role == "output"]
    details = [line for tensor in outputs for line in _describe_output(tensor)]
    if check.regions:
        tally, *skipped = describe_regions(check.regions)
        details += [tally, *(f"  {line}" for line in skipped)]
    if check.inputs:
        details.append(f"ran on {describe_runs(check)}")
    details += [f"note: {note}" for note in check.notes]
    verdict = paint(check.verdict) + (printable(f": {check.reason}") if check.reason else "")
    return "\n  ".join([verdict, *map(printable, details)])


def describe_regions(regions: Regions) -> Iterator[str]:
    run = "run on both providers" if regions.run > regions.changed else "of them run"
    yield f"regions: {regions.changed} of {regions.total} changed, {regions.run} {run}"
    for skipped in regions.not_run[:_MAX_SKIPPED_LISTED]:
        yield f"not run: {skipped.name}: {skipped.reason}"


def describe_runs(check: Check) -> str:
    providers = check.provider
    if check.reference_provider not in (None, check.provider):
        providers += f", against {check.reference_provider}"
    unlisted = check.input_count - len(check.inputs)
    more = f"; and {unlisted:,} more" if unlisted > 0 else ""
    return f"{providers}: {'; '.join(check.inputs)}{more}"


def _totals(report: Report) -> Iterator[str]:
    before, after = report.before, report.after
    if before and after:
        norms = [layer for layer in report.layers if layer.kind == "batch_norm"]
        yield f"BatchNorm  {_tally(norms)}"
        if report.arithmetic:
            yield f"arithmetic {_tally(report.arithmetic)}"
        yield f"nodes      {before.nodes:,} -> {after.nodes:,}"
        if before.convolutions != after.convolutions:
            yield f"convs      {before.convolutions:,} -> {after.convolutions:,}"
        yield f"bytes      {before.bytes:,} -> {after.bytes:,}"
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
        yield from _describe_float16(report.float16)


def _describe_float16(record: Float16) -> Iterator[str]:
    facts = [f"{len(record.kept_in_float32)} nodes stay in float32"]
    if record.error is not None:
        facts.append(f"error {record.error:.1e} against float32")
    yield f"float16    {', '.join(facts)}"
    if record.share_of_range is not None:
        share, name = record.share_of_range, record.largest_activation
        yield f"           the largest activation, {name}, takes {share:.2%} of the range"
    by_reason: dict[str, list[str]] = {}
    for node in record.kept_in_float32:
        by_reason.setdefault(node.reason, []).append(node.name)
    for reason, names in list(by_reason.items())[:_MAX_SKIPPED_LISTED]:
        yield f"float32    {some(names)}: {reason}"


def _tally(layers: Sequence[Layer]) -> str:
    kept = sum(layer.status == "kept" for layer in layers)
    return f"{len(layers)} found, {len(layers) - kept} folded, {kept} kept"


def _each_layer(report: Report) -> Iterator[str]:
    for layer in report.layers:
        if layer.status == "folded":
            yield f"fold  {layer.name}"
    for layer in (*report.layers, *report.arithmetic):
        if layer.status == "kept":
            yield f"kept  {layer.name}  {layer.reason}"


def _kept_by_cause(layers: Sequence[Layer]) -> Iterator[str]:
    by_cause: dict[str | None, list[Layer]] = {}
    for layer in layers:
        if layer.status == "kept":
            by_cause.setdefault(layer.cause or layer.reason, []).append(layer)
    for cause, group in by_cause.items():
        if len(group) == 1:
            yield f"kept  {group[0].name}  {group[0].reason}"
        else:
            start = f"kept  {len(group)} layers  "
            reasons = {layer.reason for layer in group}
            yield f"{start}{reasons.pop() if len(reasons) == 1 else cause}"
            yield " " * len(start) + some([layer.name for layer in group])


def _describe_output(tensor: TensorError) -> Iterator[str]:
    facts = [f"largest error {tensor.max_abs_error:.1e} ({tensor.max_rel_error:.1e} relative)"]
    if tensor.cosine is not None:
        facts.append(f"cosine {tensor.cosine:.6f}")
    if tensor.top1_agreement is not None:
        facts.append(f"top-1 {tensor.top1_agreement:.0%}")
    worst = "worst" if tensor.channel is None else f"worst channel ({tensor.channel})"
    yield f"{tensor.name}: {', '.join(facts)}"
    yield f"  {worst}: error {tensor.error:.1e}, limit {tensor.limit:.1e}"
