"""The report as one HTML page that needs nothing else."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from bnfold.report.entries import Layer, WeightRange
from bnfold.report.plots import Mark, log_plot
from bnfold.report.records import Check, Report, describe_runs
from bnfold.report.text import describe_regions, describe_runtime, printable

_STYLE = """
:root { color-scheme: light dark; --first: #1f6fd0; --second: #8a8f98; --line: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
h1, td, p { overflow-wrap: anywhere }
.verdict { padding: .7rem 1rem; border-left: 5px solid var(--second); background: #8881 }
.equivalent { border-color: #1a9850 } .different { border-color: #d73027 }
.undecided { border-color: #e6a100 }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .25rem .8rem .25rem 0; min-width: 4.5rem }
tr { border-bottom: 1px solid var(--line) }
svg { width: 100% } svg text { font-size: 12px; fill: currentColor } .grid { stroke: var(--line) }
.first { stroke: var(--first); color: var(--first) }
.second { stroke: var(--second); color: var(--second) }
"""


def render_page(title: str, report: Report, ranges: Sequence[WeightRange]) -> str:
    parts = [f"<h1>bnfold: {_text(title)}</h1>", _verdict(report.check)]
    parts += [f"<p>Warning: {_text(warning)}</p>" for warning in report.warnings]
    parts += [f"<p>Guard: {_text(guard)}</p>" for guard in report.guards]
    if report.before and report.after:
        norms = [layer for layer in report.layers if layer.kind == "batch_norm"]
        rows = [
            (title, f"{before:,}", f"{after:,}")
            for title, before, after in (
                ("BatchNorm layers", len(norms), _count_kept(norms)),
                ("Constant arithmetic", len(report.arithmetic), _count_kept(report.arithmetic)),
                ("Convolutions", report.before.convolutions, report.after.convolutions),
                ("Nodes", report.before.nodes, report.after.nodes),
                ("Bytes", report.before.bytes, report.after.bytes),
            )
        ]
        parts.append(_table(("", "Before", "After"), rows))
    if report.check is not None and report.check.tensors:
        parts += _errors(report.check)
    if ranges:
        parts += _weights(ranges)
    for heading, layers in (("Layers", report.layers), ("Constant arithmetic", report.arithmetic)):
        if layers:
            kept_first = sorted(layers, key=lambda layer: layer.status != "kept")
            rows = [(layer.name, layer.status, layer.reason or "") for layer in kept_first]
            parts += [f"<h2>{heading}</h2>", _table(("Name", "Status", "Reason"), rows)]
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>bnfold: {_text(title)}</title><style>{_STYLE}</style>\n"
        + "\n".join(parts)
        + "\n</html>\n"
    )


def _count_kept(layers: Iterable[Layer]) -> int:
    return sum(layer.status == "kept" for layer in layers)


def _verdict(check: Check | None) -> str:
    if check is None:
        return '<p class="verdict"><b>Not checked</b></p>'
    lines = [check.reason] if check.reason else []
    if check.regions:
        lines += describe_regions(check.regions)
    if check.inputs:
        lines.append(f"Ran on {describe_runs(check)}.")
    lines += map(describe_runtime, check.runtimes)
    details = "".join(f"<br>{_text(line)}" for line in (*lines, *check.notes))
    return f'<p class="verdict {check.verdict}"><b>{check.verdict.capitalize()}</b>{details}</p>'


def _errors(check: Check) -> list[str]:
    def optional(value: float | None, style: str) -> str:
        return "" if value is None else format(value, style)

    rows = [
        (
            t.name,
            f"{t.max_abs_error:.1e}",
            f"{t.max_rel_error:.1e}",
            optional(t.cosine, ".6f"),
            optional(t.top1_agreement, ".0%"),
        )
        for t in check.tensors
        if t.role == "output"
    ]
    columns = [
        (
            Mark(t.error, t.error, f"{_text(t.name)}: error {t.error:.1e}"),
            Mark(t.limit, t.limit, f"{_text(t.name)}: limit {t.limit:.1e}"),
        )
        for t in check.tensors
    ]
    return [
        "<h2>Outputs</h2>",
        _table(("Output", "Largest error", "Relative", "Cosine", "Top-1"), rows),
        "<h2>Error against depth</h2>",
        '<p>The <b class="first">error</b> and the <b class="second">limit</b> of each tensor, in '
        "the channel that came closest to its limit. Hover for names.</p>",
        log_plot(columns, "compared tensors, from the input to the outputs"),
    ]


def _weights(ranges: Sequence[WeightRange]) -> list[str]:
    def mark(name: str, when: str, span: tuple[float, float]) -> Mark:
        return Mark(*span, f"{_text(name)} {when}: {span[0]:.1e} to {span[1]:.1e}")

    columns = [(mark(r.name, "after", r.after), mark(r.name, "before", r.before)) for r in ranges]
    return [
        "<h2>Weight range of each changed layer</h2>",
        "<p>From the channel with the smallest weights to the one with the largest, "
        '<b class="second">before</b> and <b class="first">after</b> the fold. Where a bar has '
        "grown long, quantize that layer per channel rather than per tensor.</p>",
        log_plot(columns, "changed layers, from the input to the outputs"),
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows)
    return f"<table><tr>{head}</tr>\n" + "".join(f"<tr>{row}</tr>\n" for row in body) + "</table>"


def _text(text: str) -> str:
    return escape(printable(text))
