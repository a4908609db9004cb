"""Inputs near a given one. How far a model moves under them tells noise from difference."""

import numpy as np
from numpy.random import Generator

from bnfold.arrays import Array, Arrays, is_float


def nudged(feed: Arrays, step: float, seed: int, *, together: bool = False) -> Arrays:
    """Move each float by about `step` of itself: in random directions, or all the same way."""
    rng = np.random.default_rng(seed)

    def nudge(x: Array) -> Array:
        signs = 1 if together else rng.integers(0, 2, x.shape, np.int8) * 2 - 1
        return np.asarray(x.astype(np.float64) * (1 + step * signs)).astype(x.dtype)

    return {name: nudge(x) if is_float(x.dtype) else x for name, x in feed.items()}


def jittered(x: Array, step: float, rng: Generator) -> Array:
    """Move each value by a random share of itself. With signs alone, two terms could cancel."""
    return np.asarray(x * (1 + step * rng.standard_normal(x.shape))).astype(x.dtype)


def dithered(feed: Arrays, seed: int) -> Arrays:
    """Move floats and bytes by up to one step of eight bits, so that quantizers round anew."""
    rng = np.random.default_rng(seed)

    def dither(x: Array) -> Array:
        if x.dtype == np.uint8:
            return np.clip(x + rng.integers(-1, 2, x.shape), 0, 255).astype(np.uint8)
        if not is_float(x.dtype) or not x.size:
            return x
        values = x.astype(np.float64)
        step = (np.ptp(values) or np.abs(values).max()) / 256
        return np.asarray(values + step * rng.uniform(-1, 1, x.shape)).astype(x.dtype)

    return {name: dither(x) for name, x in feed.items()}


def with_live_channels(x: Array, rng: Generator) -> Array:
    """Values like these, in which no channel is dead.

    They stay in the range that these span, since a tool may rightly rely on what a ReLU or a
    Sigmoid cannot return.
    """
    if not is_float(x.dtype) or not x.size:
        return x
    values: Array = np.asarray(x, np.float64 if x.dtype == np.float64 else np.float32)
    if not np.isfinite(values).all():
        values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    low, high = values.min(), values.max()
    other_axes = tuple(axis for axis in range(x.ndim) if axis != 1)
    sizes = np.sqrt(np.square(values).mean(other_axes, keepdims=True))
    usual_size = np.median(sizes[sizes > 0]) if sizes.any() else 1
    sizes = np.where(sizes > 0, sizes, usual_size)
    values = values + sizes * (2 * rng.random(x.shape, np.float32) - 1)
    if low >= 0:
        values = np.abs(values)
    if low < high:
        values = np.clip(values, low, high)
    return np.asarray(values, x.dtype)


def shuffled(feed: Arrays) -> Arrays:
    """Another input of the same kind. A tensor that does not respond to it was not exercised."""
    rng = np.random.default_rng(0)
    has_float_tensors = any(is_float(x.dtype) and x.size > 1 for x in feed.values())
    are_all_sorted = all(map(_is_sorted, feed.values()))

    def shuffle(x: Array) -> Array:
        if not x.size:
            return x
        others = rng.permutation(x.reshape(-1)).reshape(x.shape)
        if is_float(x.dtype):
            # Within the input's own range of values, which may be all that the model accepts.
            blend = 0.7 * x.astype(np.float64) + 0.2 * others.astype(np.float64)
            return np.asarray(blend).astype(x.dtype)
        # Beside other integers, sorted ones may be offsets into those.
        if has_float_tensors or (_is_sorted(x) and not are_all_sorted):
            return x
        mixed = np.where(rng.random(x.shape) < 0.5, others, x)
        # In a short tensor, every value may happen to stay in its place.
        return np.roll(x, 1) if np.array_equal(mixed, x) else mixed

    return {name: shuffle(x) for name, x in feed.items()}


def _is_sorted(x: Array) -> bool:
    return x.ndim < 2 and bool(np.array_equal(np.sort(x, axis=None), x.reshape(-1)))
