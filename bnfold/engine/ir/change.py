"""Changes to what a tensor holds, and their algebra.

A change is a float64 array that broadcasts against its tensor, as small as it can be: an axis
along which it does not vary has length one, and leading axes of length one are left out. Axes are
counted from the end throughout the engine, so a change means the same whatever the rank.
"""

import math
from enum import Enum
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
# A string names a size that is only known at run time: equal strings are equal sizes.
Dim = int | str | None
Shape = tuple[Dim, ...]

ONE: Array = np.array(1.0)
ZERO: Array = np.array(0.0)
ROUNDING = 1e-12
# No layer has this many channels, so nothing could absorb a larger change.
MAX_CHANGE_SIZE = 2**24


class Component(Enum):
    """Under a scale k a tensor holds `k * old`, and under a shift d it holds `old + d`."""

    SCALE = "scale"
    SHIFT = "shift"

    @property
    def neutral(self) -> Array:
        return ONE if self is Component.SCALE else ZERO


def compact(values: ArrayLike) -> Array:
    change = np.asarray(values, np.float64)
    for axis, size in enumerate(change.shape):
        if size > 1 and (change == (first := change.take([0], axis))).all():
            change = first
    leading = next((axis for axis, size in enumerate(change.shape) if size != 1), change.ndim)
    return change.reshape(change.shape[leading:])


def along(axis: int, vector: ArrayLike) -> Array:
    return np.asarray(vector, np.float64).reshape((-1,) + (1,) * (-axis - 1))


def varying_axes(change: Array) -> set[int]:
    return {axis - change.ndim for axis, size in enumerate(change.shape) if size != 1}


def per_channel(change: Array, channels: int) -> Array:
    """One number for each channel, from a change that varies along one axis at most."""
    return np.broadcast_to(change.reshape(-1), (channels,))


def with_rank(change: Array, rank: int) -> Array:
    return change.reshape((1,) * (rank - change.ndim) + change.shape)


def spelled_out(change: Array, axis: int, size: int) -> Array:
    """The change with one entry for each position along `axis`."""
    shape = list(with_rank(change, max(change.ndim, -axis)).shape)
    shape[axis] = size
    return np.broadcast_to(change, shape)


def close(a: Array, b: Array) -> NDArray[np.bool_]:
    return (a == b) | (np.abs(a - b) < ROUNDING * np.minimum(np.abs(a), np.abs(b)))


def same(a: Array, b: Array) -> bool:
    return a is b or bool(close(a, b).all())


def combine(held: Array, wanted: Array, component: Component) -> Array | None:
    """Both changes at once, or None if they disagree. A neutral entry is one not yet decided."""
    if held is component.neutral:
        return wanted
    undecided = held == component.neutral
    if not (undecided | (wanted == component.neutral) | close(held, wanted)).all():
        return None
    return compact(np.where(undecided, wanted, held))


def reshaped(change: Array, source: Shape, target: Shape) -> Array | None:
    """The same change after a reshape, or None if the known sizes do not tell where it lands."""
    if not change.ndim:
        return change
    axes = [axis for axis, dim in enumerate(target) if dim != 1]
    lengths = [
        n for n, dim in zip(with_rank(change, len(source)).shape, source, strict=True) if dim != 1
    ]
    old, new = [dim for dim in source if dim != 1], [target[axis] for axis in axes]
    change = change.reshape(lengths)
    landed = _regroup(change, old, new, "C")
    if landed is None:
        # Reversing all axes turns the sizes known at the back into sizes known at the front.
        mirrored = _regroup(change.T, old[::-1], new[::-1], "F")
        if mirrored is None:
            return None
        landed = mirrored.T
    shape = [1] * len(target)
    for axis, length in zip(axes, landed.shape, strict=True):
        shape[axis] = length
    return compact(landed.reshape(shape))


def _regroup(
    change: Array, old: list[Dim], new: list[Dim], order: Literal["C", "F"]
) -> Array | None:
    """Line both shapes up from their first axes: the slowest in order C, the fastest in F."""
    varying = [axis for axis, length in enumerate(change.shape) if length != 1]
    start = 0
    while start < min(varying[0], len(new)) and old[start] is not None and old[start] == new[start]:
        start += 1
    block = [dim for dim in old[start : varying[-1] + 1] if isinstance(dim, int)]
    if len(block) != varying[-1] + 1 - start or 0 in block:
        return None
    count = math.prod(block)
    covering: list[int] = []
    for dim in new[start:]:
        if not isinstance(dim, int) or not 0 < math.prod(covering) * dim <= MAX_CHANGE_SIZE:
            return None
        covering.append(dim)
        copies, remainder = divmod(math.prod(covering), count)
        if not remainder:
            full = np.broadcast_to(change.reshape(change.shape[start : varying[-1] + 1]), block)
            flat = (np.repeat if order == "C" else np.tile)(full.ravel(order), copies)
            shape = [1] * start + covering + [1] * (len(new) - start - len(covering))
            return flat.reshape(shape, order=order)
    return None
