"""The entries of a report as lines for a terminal."""

from collections.abc import Iterator, Sequence

from bnfold.report.entries import Float16, Layer, Regions, RuntimeResult, TensorError
from bnfold.report.messages import some

_MAX_SKIPPED_LISTED = 5


def printable(text: str) -> str:
    """Names come from the model, so they must not steer the terminal or start a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe_regions(regions: Regions) -> Iterator[str]:
    run = "run on both providers" if regions.run > regions.changed else "of them run"
    yield f"regions: {regions.changed} of {regions.total} changed, {regions.run} {run}"
    for skipped in regions.not_run[:_MAX_SKIPPED_LISTED]:
        yield f"not run: {skipped.name}: {skipped.reason}"


def describe_runtime(result: RuntimeResult) -> str:
    error = result.max_rel_error
    return f"in {result.name}: {result.verdict}" + (
        "" if error is None else f", {error:.1e} relative"
    )


def describe_float16(record: Float16) -> Iterator[str]:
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


def tally(layers: Sequence[Layer]) -> str:
    kept = sum(layer.status == "kept" for layer in layers)
    return f"{len(layers)} found, {len(layers) - kept} folded, {kept} kept"


def each_layer(norms: Sequence[Layer], arithmetic: Sequence[Layer]) -> Iterator[str]:
    for layer in norms:
        if layer.status == "folded":
            yield f"fold  {layer.name}"
    for layer in (*norms, *arithmetic):
        if layer.status == "kept":
            yield f"kept  {layer.name}  {layer.reason}"


def kept_by_cause(layers: Sequence[Layer]) -> Iterator[str]:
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


def describe_output(tensor: TensorError, *, verbose: bool) -> Iterator[str]:
    facts = [f"largest error {tensor.max_abs_error:.1e} ({tensor.max_rel_error:.1e} relative)"]
    if not verbose:
        yield f"{tensor.name}: {facts[0]}"
        return
    if tensor.cosine is not None:
        facts.append(f"cosine {tensor.cosine:.6f}")
    if tensor.top1_agreement is not None:
        facts.append(f"top-1 {tensor.top1_agreement:.0%}")
    worst = "worst" if tensor.channel is None else f"worst channel ({tensor.channel})"
    yield f"{tensor.name}: {', '.join(facts)}"
    yield f"  {worst}: error {tensor.error:.1e}, limit {tensor.limit:.1e}"
