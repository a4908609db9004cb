"""The records within a report and a check. Their fields are keys of the JSON report."""

import math
from dataclasses import dataclass, field
from typing import Literal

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


@dataclass(frozen=True)
class RuntimeResult:
    """What the file has done in another runtime than onnxruntime."""

    name: str
    verdict: Verdict
    # Of the outputs, if it is equivalent there.
    max_rel_error: float | None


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


def _ratio(low: float, high: float) -> float:
    return high / low if low else 1.0
