"""Named arrays, as models take and return them, and their float types."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]

# From the coarsest to the finest.
FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any]
    # A string names a dynamic size, and inputs that share the name share the size.
    shape: tuple[int | str, ...] | None

    def admits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        return all(isinstance(d, str) or d == n for d, n in zip(self.shape, shape, strict=True))

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def describe(self) -> str:
        if self.shape is None:
            return "any shape"
        return format_shape([size if isinstance(size, int) else "?" for size in self.shape])


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name in FLOAT_TYPES


def has_floats(feed: Arrays) -> bool:
    return any(is_float(x.dtype) for x in feed.values())


def epsilon(precision: str) -> float:
    """One unit in the last place of 1."""
    return float(ml_dtypes.finfo(np.dtype(precision)).eps)


def coarsest(type_names: Iterable[str | None]) -> str | None:
    """The float type with the fewest digits, if there is one among them."""
    present = set(type_names)
    return next((name for name in FLOAT_TYPES if name in present), None)


def shapes_of(feed: Arrays) -> Shapes:
    return {name: x.shape for name, x in feed.items()}


def format_shape(shape: Sequence[int | str]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def agree(wanted: Array, found: Array) -> bool:
    """To half of their digits. That tells two computations apart, and no verdict rests on it."""
    if wanted.shape != found.shape or is_float(wanted.dtype) != is_float(found.dtype):
        return False
    if not is_float(wanted.dtype):
        return np.array_equal(wanted, found)
    ours, theirs = wanted.astype(np.float64), found.astype(np.float64)
    limit = epsilon(wanted.dtype.name) ** 0.5 * np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return np.allclose(ours, theirs, rtol=0, atol=limit, equal_nan=True)
