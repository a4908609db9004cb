"""Plain records of what a fold and a check found."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1

Kind = Literal["batch_norm", "run_time_norm", "arithmetic"]
Verdict = Literal["equivalent", "different", "undecided"]


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Kind
    status: Literal["folded", "kept"]
    reason: str | None = None
    # The reason without the names in it, by which a terminal groups layers. It is not in the JSON.
    cause: str | None = field(default=None, repr=False, compare=False)
    # "conv" or "arithmetic", for a BN that was kept in such a form.
    form: str | None = None


@dataclass(frozen=True)
class WeightRange:
    """The smallest and the largest of a layer's per-channel weight peaks."""

    name: str
    before: tuple[float, float]
    after: tuple[float, float]

    @property
    def widths(self) -> tuple[float, float]:
        """The largest peak over the smallest, before and after."""
        before, after = (high / low if low else 1.0 for low, high in (self.before, self.after))
        return before, after


@dataclass(frozen=True)
class Size:
    nodes: int
    convolutions: int
    bytes: int


@dataclass(frozen=True)
class Comparison:
    """One tensor of the two models, on the input where it came closest to its limit."""

    name: str
    # "logits" is the tensor ahead of an output's Sigmoid, Tanh or Softmax.
    role: Literal["output", "logits", "inner"]
    input: str
    # Some input exercised it.
    live: bool
    max_abs_error: float
    # Relative to the reference's largest value.
    max_rel_error: float
    # The channel that came closest to its limit, with its own error and limit.
    channel: int | None
    error: float
    limit: float
    cosine: float | None = None
    top1_agreement: float | None = None

    @property
    def share_of_limit(self) -> float:
        return self.error / self.limit if self.limit else math.inf if self.error else 0.0


@dataclass(frozen=True)
class Skipped:
    """A region that differs and was not shown to agree, by the first tensor that it writes."""

    name: str
    reason: str


@dataclass(frozen=True)
class Regions:
    """The parts between the tensors that both models share. Those that are the same need no run."""

    total: int
    changed: int
    run: int
    not_run: tuple[Skipped, ...] = ()

    def __str__(self) -> str:
        run = "run on both providers" if self.run > self.changed else "of them run"
        lines = [f"regions: {self.changed} of {self.total} differ, {self.run} {run}"]
        return "\n    ".join(lines + [f"not run: {s.name}: {s.reason}" for s in self.not_run[:5]])


@dataclass(frozen=True)
class Check:
    """The result of comparing two models. It is true only if they are equivalent."""

    verdict: Verdict
    provider: str
    reason: str | None = None
    first_divergence: str | None = None
    inputs: tuple[str, ...] = ()
    tensors: tuple[Comparison, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()
    regions: Regions | None = None
    # The sizes outside which the candidate is, or may be, wrong.
    holds_for: tuple[str, ...] = ()
    reference_provider: str | None = None

    @property
    def providers(self) -> str:
        if self.reference_provider in (None, self.provider):
            return self.provider
        return f"{self.provider}, against {self.reference_provider}"

    def __bool__(self) -> bool:
        return self.verdict == "equivalent"

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.reason}" if self.reason else self.verdict]
        for tensor in self.tensors:
            if tensor.role == "output":
                lines.append(_describe_output(tensor))
        lines += [str(self.regions)] if self.regions else []
        lines += [f"ran on {self.providers}: {'; '.join(self.inputs)}"] if self.inputs else []
        return "\n  ".join(lines + [f"note: {note}" for note in self.notes])


@dataclass(frozen=True)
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
    # The layers that were equalized, before and after that.
    equalized: tuple[WeightRange, ...] = ()

    def __str__(self) -> str:
        return self.summary()

    def summary(self, *, with_layers: bool = True) -> str:
        groups = [
            ("BatchNorm", [layer for layer in self.layers if layer.kind == "batch_norm"]),
            ("arithmetic", list(self.arithmetic)),
        ]
        lines = [
            f"{title:<11}{_tally(layers)}"
            for title, layers in groups
            if self.before and (layers or title == "BatchNorm")
        ]
        if self.before and self.after:
            for title, key in ("nodes", "nodes"), ("convs", "convolutions"), ("bytes", "bytes"):
                old, new = getattr(self.before, key), getattr(self.after, key)
                if old != new or key != "convolutions":
                    lines.append(f"{title:<11}{old:,} -> {new:,}")
        if self.parts is not None:
            lines.append(f"in parts   {some(self.parts) or 'none'}")
        if self.equalized:
            before, after = map(max, zip(*(layer.widths for layer in self.equalized), strict=True))
            widest = f"largest over smallest channel {before:,.1f} -> {after:,.1f} at most"
            lines.append(f"equalized  {len(self.equalized)} layers, {widest}")
        lines += [f"exporter   {self.exporter}"] if self.exporter else []
        lines += _describe_kept(self.layers) if with_layers else []
        lines += [f"warning: {warning}" for warning in self.warnings]
        if self.check is not None:
            lines.append(str(self.check))
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **_jsonable(dataclasses.asdict(self))}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items() if key != "cause"}
    if isinstance(value, tuple):
        return [_jsonable(item) for item in value]
    # JSON has no infinity.
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _tally(layers: list[Layer]) -> str:
    kept = sum(layer.status == "kept" for layer in layers)
    return f"{len(layers)} found, {len(layers) - kept} folded, {kept} kept"


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f", and {len(names) - 2} more" if names[2:] else "")


def _describe_kept(layers: tuple[Layer, ...]) -> Iterator[str]:
    by_cause: dict[str | None, list[Layer]] = {}
    for layer in layers:
        if layer.status == "kept":
            by_cause.setdefault(layer.cause or layer.reason, []).append(layer)
    for cause, (first, *others) in by_cause.items():
        if not others:
            yield f"kept  {first.name}  {first.reason}"
            continue
        start, names = f"kept  {len(others) + 1}  ", some([x.name for x in (first, *others)])
        yield f"{start}{cause}\n{' ' * len(start)}{names}"


def _describe_output(tensor: Comparison) -> str:
    facts = [f"largest error {tensor.max_abs_error:.1e} ({tensor.max_rel_error:.1e} relative)"]
    if tensor.cosine is not None:
        facts.append(f"cosine {tensor.cosine:.6f}")
    if tensor.top1_agreement is not None:
        facts.append(f"top-1 {tensor.top1_agreement:.0%}")
    worst = "worst" if tensor.channel is None else f"worst channel ({tensor.channel})"
    return (
        f"{tensor.name}: {', '.join(facts)}\n"
        f"    {worst}: error {tensor.error:.1e}, limit {tensor.limit:.1e}"
    )
