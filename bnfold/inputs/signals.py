"""Seeded inputs of several kinds, since any one kind leaves some model dead."""

import math
import string
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from bnfold.errors import InputError
from bnfold.runtime.runner import (
    CannotRun,
    InputSpec,
    Shapes,
    Tensor,
    Tensors,
    format_shape,
    is_float,
)

MAX_GENERATED_VALUES = 2**27
_MAX_CANVAS = 1024
_MAX_CHANNELS_LAST = 4

Pattern = Callable[[Generator, tuple[int, ...]], Tensor]


@dataclass(frozen=True)
class Signal:
    name: str
    pattern: Pattern
    # The pattern's 0 and 1 become these.
    low: float
    high: float
    # Integers index something, so they start small.
    integer_limit: int = 2


def _normal(rng: Generator, shape: tuple[int, ...]) -> Tensor:
    return rng.standard_normal(shape, np.float32)


def _uniform(rng: Generator, shape: tuple[int, ...]) -> Tensor:
    return rng.random(shape, np.float32)


def _picture(draw: Callable[[Generator, int, int], Image.Image]) -> Pattern:
    def pattern(rng: Generator, shape: tuple[int, ...]) -> Tensor:
        if len(shape) < 3:
            return _uniform(rng, shape)
        last = -2 if shape[-1] <= _MAX_CHANNELS_LAST < shape[-3] else -1
        height, width = shape[last - 1], shape[last]
        canvas = draw(rng, min(width, _MAX_CANVAS), min(height, _MAX_CANVAS))
        plane = np.asarray(canvas.resize((width, height)), np.float32) / 255
        plane = plane if last == -1 else plane[..., None]
        # A tint for each channel and sample, and grain, so that no two are alike.
        tints = list(shape)
        tints[last - 1] = tints[last] = 1
        return plane * (0.97 - 0.2 * _uniform(rng, tuple(tints))) + 0.03 * _uniform(rng, shape)

    return pattern


def _text(rng: Generator, width: int, height: int) -> Image.Image:
    canvas = Image.new("L", (width, height), "white")
    size = int(np.clip(0.6 * height, 6, 26))
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(size)
    letters = list(string.ascii_letters + string.digits + " " * 10)
    for top in range(size // 4, max(height - size, size // 4 + 1), 2 * size):
        line = "".join(rng.choice(letters, 2 * width // size + 1))
        draw.text((size // 4, top), line, fill="black", font=font)
    return canvas


def _clouds(rng: Generator, width: int, height: int) -> Image.Image:
    coarse = Image.fromarray(rng.integers(0, 256, (6, 6), np.uint8))
    return coarse.resize((width, height), Image.Resampling.BICUBIC)


def _blocks(rng: Generator, width: int, height: int) -> Image.Image:
    canvas = _clouds(rng, width, height)
    draw = ImageDraw.Draw(canvas)
    for figure in (draw.rectangle, draw.ellipse) * 8:
        left, top, wide, tall = rng.random(4) * (width, height, width / 2, height / 2)
        figure((left, top, left + wide, top + tall), fill=int(rng.integers(256)))
    return canvas


LOUD = Signal("loud noise", _normal, 0, 30)
SIGNALS = (
    Signal("signed noise", _normal, 0, 1),
    Signal("text in [-1, 1]", _picture(_text), -1, 1, 10),
    Signal("smooth picture in [0, 1]", _picture(_clouds), 0, 1, 100),
    Signal("standardized shapes", _picture(_blocks), -2.1, 2.6, 1000),
    Signal("faint noise", _normal, 0, 0.05),
    Signal("shapes in [0, 255]", _picture(_blocks), 0, 255, 256),
    LOUD,
)
# These have ever wider integers.
INTEGER_SIGNALS = SIGNALS[:4]


def require_generable(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_GENERATED_VALUES:
        raise InputError(
            f"input {name} would be {format_shape(shape)}, and the check generates at most "
            f"{MAX_GENERATED_VALUES:,} values; pass an array with --inputs"
        )


def generate(
    specs: list[InputSpec], shapes: Shapes, signal: Signal, example: Tensors | None = None
) -> Tensors:
    rng = np.random.default_rng(SIGNALS.index(signal))
    feed = {}
    for spec in specs:
        shape = shapes[spec.name]
        values: Tensor
        require_generable(spec.name, shape)
        if is_float(spec.dtype):
            values = signal.low + (signal.high - signal.low) * signal.pattern(rng, shape)
        elif spec.dtype == np.uint8:
            values = np.clip(signal.pattern(rng, shape) * 255, 0, 255)
        elif example:
            values = _like(example[spec.name], shape, rng)
        elif spec.dtype.kind in "iub":
            values = _integers(
                2 if spec.dtype == bool else signal.integer_limit, shape, signal, rng
            )
        else:
            raise CannotRun(f"no values can be generated for input {spec.name}; pass --inputs")
        feed[spec.name] = np.asarray(values).astype(spec.dtype)
    return feed


def _like(example: Tensor, shape: tuple[int, ...], rng: Generator) -> Tensor:
    """Only the user knows which ids and masks are valid, unless the example is a blank."""
    if np.unique(example).size > 1 or example.dtype.kind not in "iub":
        return np.resize(example, shape)
    return rng.integers(0, int(example.max(initial=1)) + 1, shape)


def _integers(limit: int, shape: tuple[int, ...], signal: Signal, rng: Generator) -> Tensor:
    if math.prod(shape) > 2:
        return rng.integers(0, limit, shape)
    # A flag or a count is too few draws to leave to chance: it goes 1, 0, 3, 2 and so on.
    return np.full(shape, (SIGNALS.index(signal) ^ 1) % limit)


def nudged(feed: Tensors, step: float, seed: int, *, together: bool = False) -> Tensors:
    """Move each float by about `step` of itself: in random directions, or all the same way."""
    rng = np.random.default_rng(seed)

    def nudge(x: Tensor) -> Tensor:
        signs = 1 if together else rng.integers(0, 2, x.shape, np.int8) * 2 - 1
        return np.asarray(x.astype(np.float64) * (1 + step * signs)).astype(x.dtype)

    return {name: nudge(x) if is_float(x.dtype) else x for name, x in feed.items()}


def perturbed(x: Tensor, rng: Generator) -> Tensor:
    """Values like these in which no channel is dead. They stay in the range that these span,
    since a tool may rightly rely on what a ReLU or a Softmax cannot return."""
    if not is_float(x.dtype) or not x.size:
        return x
    values: Tensor = np.asarray(x, np.float64 if x.dtype == np.float64 else np.float32)
    if not np.isfinite(values).all():
        values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    low, high = values.min(), values.max()
    others = tuple(axis for axis in range(x.ndim) if axis != 1)
    sizes = np.sqrt(np.square(values).mean(others, keepdims=True))
    sizes = np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1)
    values = values + sizes * (2 * rng.random(x.shape, np.float32) - 1)
    values = np.abs(values) if low >= 0 else values
    return np.asarray(np.clip(values, low, high) if low < high else values, x.dtype)


def shaken(feed: Tensors) -> Tensors:
    """A nearby input. A tensor that does not respond to it was not exercised."""
    rng = np.random.default_rng(0)
    has_floats = any(is_float(x.dtype) and x.size > 1 for x in feed.values())

    def shake(x: Tensor) -> Tensor:
        if not x.size:
            return x
        others = rng.permutation(x.reshape(-1)).reshape(x.shape)
        if not is_float(x.dtype):
            mixed = np.where(rng.random(x.shape) < 0.5, others, x)
            # In a short tensor, chance may leave every value in its place.
            return x if has_floats else np.roll(x, 1) if np.array_equal(mixed, x) else mixed
        # Within the input's own range of values, which may be all that the model accepts.
        return np.asarray(0.7 * x.astype(np.float64) + 0.2 * others.astype(np.float64)).astype(
            x.dtype
        )

    return {name: shake(x) for name, x in feed.items()}
