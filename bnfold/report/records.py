"""Plain records of what a fold and a check found. Their fields are the keys of the JSON report."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from bnfold.report.text import describe_check, describe_report

FORMAT = 1
_FOR_TEXT = ("cause", "is_like_a_norm")

Kind = Literal["batch_norm", "run_time_norm", "arithmetic"]
Verdict = Literal["equivalent", "different", "undecided"]
# "logits" is the tensor ahead of an output's Sigmoid, Tanh or Softmax.
Role = Literal["output", "logits", "inner"]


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
    # Arithmetic that is a BN in all but name, which a summary lists. It is not in the JSON either.
    is_like_a_norm: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True)
class WeightRange:
    """The smallest and the largest of a layer's per-channel weight peaks."""

    name: str
    before: tuple[float, float]
    after: tuple[float, float]

    @property
    def ratio_before(self) -> float:
        return _ratio(*self.before)

    @property
    def ratio_after(self) -> float:
        return _ratio(*self.after)


@dataclass(frozen=True)
class Size:
    nodes: int
    convolutions: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class TensorError:
    """One tensor of the two models, on the input where it came closest to its limit."""

    name: str
    role: Role
    input: str
    # Some input exercised it.
    live: bool
    max_abs_error: float
    # Relative to the reference's largest value.
    max_rel_error: float
    # The channel that came closest to its limit, with its own error and limit.
    channel: int | None = None
    error: float
    limit: float
    cosine: float | None = None
    top1_agreement: float | None = None

    @property
    def share_of_limit(self) -> float:
        if self.limit:
            return self.error / self.limit
        return math.inf if self.error else 0.0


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

    def __bool__(self) -> bool:
        return self.verdict == "equivalent"

    def __str__(self) -> str:
        return describe_check(self)


@dataclass(frozen=True)
class WideNode:
    name: str
    op: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Float16:
    """What a conversion to float16 did. The figures are None where nothing ran."""

    kept_in_float32: tuple[WideNode, ...]
    # The float16 tensor that came closest to the end of the range, and how close.
    largest_activation: str | None
    share_of_range: float | None
    # The outputs' largest error against float32, relative to their largest value.
    error: float | None = None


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

    def __str__(self) -> str:
        return describe_report(self)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **_jsonable(dataclasses.asdict(self))}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


def _ratio(low: float, high: float) -> float:
    return high / low if low else 1.0


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items() if key not in _FOR_TEXT}
    if isinstance(value, tuple):
        return [_jsonable(item) for item in value]
    # JSON has no infinity.
    return None if isinstance(value, float) and not math.isfinite(value) else value
