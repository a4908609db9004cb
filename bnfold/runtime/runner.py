"""What the check needs from a model, whatever its format."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]
Tensors = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
Run = Callable[[Tensors], Tensors]

# From the coarsest to the finest.
FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")


class CannotRun(Exception):
    """The runtime refused a model, or one input to it."""


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any]
    # A string names a dynamic size, and inputs that share the name share the size.
    shape: tuple[int | str, ...] | None

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(isinstance(d, str) or d == n for d, n in zip(self.shape, shape, strict=True))
        )

    def describe(self) -> str:
        dims = (d if isinstance(d, int) else "?" for d in self.shape or ())
        return "any shape" if self.shape is None else format_shape(list(dims))


@dataclass(frozen=True)
class Logits:
    """The tensor ahead of an output's saturating activation."""

    name: str
    op: str
    axis: int


@dataclass
class Runner:
    inputs: list[InputSpec]
    # The coarsest float type that it computes in.
    precision: str
    provider: str
    # None where only a run can tell.
    outputs: list[str] | None = None
    logits: dict[str, Logits] = field(default_factory=dict)
    constant_outputs: set[str] = field(default_factory=set)
    example: Tensors | None = None
    notes: list[str] = field(default_factory=list)

    def open(self, inner: Sequence[str] = ()) -> Run:
        """Run it as written, and return these inner tensors beside its outputs."""
        raise NotImplementedError

    def all_notes(self) -> list[str]:
        """What a report has to say of the runs so far."""
        return self.notes

    def state(self) -> list[str]:
        """The attributes and buffers through which one call changes the next."""
        return []

    def open_later(self) -> Run:
        """Run it as on a call that follows others."""
        return self.open()

    def open_deployed(self) -> Run | None:
        """Run it with the runtime's optimizer, if there is one."""
        return None

    def open_for_timing(self, threads: int) -> Run:
        """Run it as it would be deployed, with as little around it as possible."""
        raise NotImplementedError

    def nearest(self, feed: Tensors) -> Tensors:
        """The nearest input that it can be given."""
        return feed

    def as_given(self, feed: Tensors) -> Tensors:
        """The input as its graph takes it."""
        return feed

    def accepts(self, feed: Tensors) -> bool:
        """False for a shape that it is known and allowed to refuse."""
        return True


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name in FLOAT_TYPES


def epsilon(precision: str) -> float:
    return float(ml_dtypes.finfo(np.dtype(precision)).eps)


def coarsest(names: set[str]) -> str:
    return next((name for name in FLOAT_TYPES if name in names), "float32")


def common_precision(reference: Runner, candidate: Runner) -> str:
    """The reference's type decides, unless a float32 copy stands in for a finer candidate."""
    return coarsest({reference.precision} | ({candidate.precision} & {"float32"}))


def is_out_of_memory(error: BaseException) -> bool:
    """That says nothing about a model, so it must not count as a difference."""
    signs = "bad_alloc|failed to allocate|can't allocate|out ?of ?memory|alloc_failed|memoryalloc"
    return isinstance(error, MemoryError) or bool(re.search(signs, repr(error), re.IGNORECASE))


def failure(error: Exception, cause: str) -> Exception:
    return MemoryError() if is_out_of_memory(error) else CannotRun(cause)


def format_shape(shape: Sequence[int | str]) -> str:
    return "x".join(map(str, shape)) or "scalar"
