"""What the check needs from a model, whatever its format."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from numpy.random import Generator

from bnfold.arrays import Array, Arrays, InputSpec, coarsest
from bnfold.errors import GUARD_PREFIX, CannotRun, GuardError, GuardTripped, first_line
from bnfold.report.messages import Message

Run = Callable[[Arrays], Arrays]

# What an operator can do to an error. "jump" and "quantize" can turn a rounding error into a whole
# step, and "choose" into another order. "clip" can hide a difference in its input, and "normalize"
# can rightly cancel one. "size" reads nothing but a shape.
Effect = Literal["size", "jump", "choose", "quantize", "clip", "normalize"]
TIE_EFFECTS: frozenset[Effect] = frozenset(["jump", "choose", "quantize"])


@dataclass(frozen=True)
class Lineage:
    """What a tensor has been through, on its way from the inputs."""

    # The coarsest float type, if there was one.
    precision: str | None = None
    effects: frozenset[Effect] = frozenset()
    # It is known not to depend on the values of the inputs.
    is_constant: bool = False
    # Some of the way could not be seen.
    is_partial: bool = False

    @staticmethod
    def merged(lineages: Iterable[Lineage]) -> Lineage:
        lineages = list(lineages)
        return Lineage(
            coarsest(lineage.precision for lineage in lineages),
            frozenset(effect for lineage in lineages for effect in lineage.effects),
            all(lineage.is_constant for lineage in lineages),
        )

    @property
    def can_tie(self) -> bool:
        return not self.effects.isdisjoint(TIE_EFFECTS)


@dataclass(frozen=True)
class Logits:
    """The tensor ahead of an output's saturating activation."""

    name: str
    op: str
    axis: int


@dataclass(frozen=True)
class Operation:
    """One step of a module's run, on the way from its inputs to its outputs."""

    module: str
    op: str
    # The user's line of code, after a line break, or nothing for one of torch's own layers.
    line: str
    result: Array
    # The positions of the earlier operations that it read.
    operands: tuple[int, ...]


class Overflow(NamedTuple):
    name: str
    peak: float


class Runner:
    def __init__(self, inputs: list[InputSpec], outputs: list[str] | None, provider: str) -> None:
        """`outputs` is None where only a run can tell."""
        self.inputs, self.outputs, self.provider = inputs, outputs, provider
        self.logits: dict[str, Logits] = {}
        self.example: Arrays | None = None
        # A fixed pattern stands in for its random numbers.
        self.has_fixed_draws = False

    def open(self, inner: Sequence[str] = ()) -> Run:
        """Run it as written, and return these inner tensors beside its outputs."""
        raise NotImplementedError

    def lineage(self, output: str) -> Lineage:
        raise NotImplementedError

    def open_jittered(self, step: float, rng: Generator) -> Run | None:
        """Run a copy with each term moved by about `step` of itself, if one is affordable."""
        return None

    def open_exact(self) -> Run | None:
        """Run it in float64, where that can be done."""
        return None

    def rounded(self) -> Runner | None:
        """A copy with its weights and every result rounded to the digits of float16."""
        return None

    def open_optimized(self) -> Run | None:
        """Run it with the runtime's optimizer, if there is one."""
        return None

    def open_later(self) -> Run:
        """Run it as on a call that follows others."""
        return self.open()

    def open_for_timing(self, threads: int) -> Run:
        """Run it as it would be deployed, with as little around it as possible."""
        raise NotImplementedError

    def on_cpu(self) -> Runner:
        """The same model on onnxruntime's CPU provider, if onnxruntime runs it."""
        return self

    def notes(self) -> list[Message]:
        """What a report has to say of the runs so far."""
        return []

    def state(self) -> list[str]:
        """The attributes and buffers through which one call changes the next."""
        return []

    def operations(self, feed: Arrays) -> list[Operation]:
        """For a module, what it computes on this input, in order."""
        return []

    def all_tensors(self, feed: Arrays) -> Arrays:
        """For a graph, what each node computes on this input."""
        return {}

    def first_overflow(self, feed: Arrays) -> Overflow | None:
        """The first tensor that float16 cannot hold on this input, where that can be seen."""
        return None

    def is_random(self, feed: Arrays) -> bool:
        """It is known to draw numbers that the other model cannot draw alike."""
        return False

    def nearest(self, feed: Arrays) -> Arrays:
        """The nearest input that it can be given."""
        return feed

    def graph_feed(self, feed: Arrays) -> Arrays:
        """The input as its graph takes it."""
        return feed


def failure(error: Exception, explain: Callable[[Exception], str] = first_line) -> Exception:
    """Running out of memory says nothing about a model, so it must not count as a difference.

    onnxruntime, and torch on the CPU, say so in words alone.
    """
    signs = "bad_alloc|failed to allocate|can't allocate|out ?of ?memory|alloc_failed|memoryalloc"
    if isinstance(error, MemoryError) or re.search(signs, repr(error), re.IGNORECASE):
        return MemoryError()
    # The last is how a module from torch.export refuses a shape.
    if isinstance(error, GuardError) or re.search(f"'{GUARD_PREFIX} |^Guard failed", str(error)):
        return GuardTripped(explain(error))
    return CannotRun(explain(error))
