"""Seeded inputs of several kinds, since any one kind leaves some model dead."""

import math
import string
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from bnfold.arrays import Array, Arrays, InputSpec, Shapes, format_shape, is_float
from bnfold.errors import CannotRun, InputError
from bnfold.report.messages import Refuse, Undecided

MAX_GENERATED_VALUES = 2**27
_MAX_CANVAS = 1024
_MAX_CHANNELS_LAST = 4

Pattern = Callable[[Generator, tuple[int, ...]], Array]


@dataclass(frozen=True)
class Signal:
    name: str
    pattern: Pattern
    # The pattern's 0 and 1 become these.
    low: float
    high: float
    # Integers index something, so they start small.
    integer_limit: int = 2
    # It is far past any real input, and only tried on an output that nothing else has moved.
    is_extreme: bool = False

    @property
    def is_large(self) -> bool:
        """It is far past what a model for normalized data gets."""
        return self.high >= LARGE.high


def _normal(rng: Generator, shape: tuple[int, ...]) -> Array:
    return rng.standard_normal(shape, np.float32)


def _uniform(rng: Generator, shape: tuple[int, ...]) -> Array:
    return rng.random(shape, np.float32)


def _image(draw: Callable[[Generator, int, int], Image.Image]) -> Pattern:
    def pattern(rng: Generator, shape: tuple[int, ...]) -> Array:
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


LARGE = Signal("large noise", _normal, 0, 30)
PIXELS = Signal("shapes in [0, 255]", _image(_blocks), 0, 255, 256)
SIGNALS = (
    Signal("signed noise", _normal, 0, 1),
    Signal("text in [-1, 1]", _image(_text), -1, 1, 10),
    Signal("smooth image in [0, 1]", _image(_clouds), 0, 1, 100),
    Signal("standardized shapes", _image(_blocks), -2.1, 2.6, 1000),
    Signal("faint noise", _normal, 0, 0.05),
    PIXELS,
    LARGE,
    Signal("noise of size 1e4", _normal, 0, 1e4, is_extreme=True),
    Signal("noise of size 1e8", _normal, 0, 1e8, is_extreme=True),
    Signal("noise of size 1e12", _normal, 0, 1e12, is_extreme=True),
)
# These are in the ranges that most models are made for, and have ever wider integers.
USUAL_SIGNALS = SIGNALS[:4]
# For a model that is known to take images.
IMAGES = (
    Signal("an image of text", _image(_text), 0, 1),
    Signal("a smooth image", _image(_clouds), 0, 1),
    Signal("an image of shapes", _image(_blocks), 0, 1),
)


def require_generable(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_GENERATED_VALUES:
        raise InputError(
            Refuse.TOO_LARGE_TO_GENERATE(
                name=name, shape=format_shape(shape), most=MAX_GENERATED_VALUES
            )
        )


def generate(
    specs: list[InputSpec], shapes: Shapes, signal: Signal, example: Arrays | None = None
) -> Arrays:
    rng = np.random.default_rng(_number_of(signal))
    feed = {}
    for spec in specs:
        shape = shapes[spec.name]
        values: Array
        require_generable(spec.name, shape)
        if is_float(spec.dtype):
            values = signal.low + (signal.high - signal.low) * signal.pattern(rng, shape)
        elif spec.dtype == np.uint8:
            values = np.clip(signal.pattern(rng, shape) * 255, 0, 255)
        elif example:
            values = _like(example, spec.name, shapes, rng)
        elif spec.dtype.kind in "iub":
            limit = 2 if spec.dtype == bool else signal.integer_limit
            values = _integers(limit, shape, signal, rng)
        else:
            raise CannotRun(Undecided.NO_GENERATED_VALUES(name=spec.name))
        feed[spec.name] = np.asarray(values).astype(spec.dtype)
    return feed


def repeated(specs: list[InputSpec], shapes: Shapes, given: Arrays) -> Arrays:
    """The given values at other sizes, each in its own channel. Lengths follow the sizes."""
    rng, feed = np.random.default_rng(0), {}
    for spec in specs:
        x, shape = given[spec.name], shapes[spec.name]
        require_generable(spec.name, shape)
        if not (x.size and x.ndim == len(shape) and (is_float(x.dtype) or x.dtype == np.uint8)):
            feed[spec.name] = np.asarray(_like(given, spec.name, shapes, rng), x.dtype)
            continue
        tiled = x[np.ix_(*(np.arange(new) % old for new, old in zip(shape, x.shape, strict=True)))]
        if x.ndim and np.unique(x).size > 2:
            # Among equal rows, it would not show that a model mixes them. A mask stays one.
            tiled[len(x) :] = 0.9 * tiled[len(x) :]
        feed[spec.name] = np.asarray(tiled)
    return feed


def _like(example: Arrays, name: str, shapes: Shapes, rng: Generator) -> Array:
    """Only the user knows which ids and masks are valid, unless the example is a blank."""
    given, shape = example[name], shapes[name]
    if given.dtype.kind not in "iub":
        return np.resize(given, shape)
    top = int(given.max(initial=1))
    # Lengths go up to a size of another input, and indices to one less. Both follow that size.
    new_tops = [
        new - old + top
        for other, x in example.items()
        for old, new in zip(x.shape, shapes[other], strict=False)
        if other != name and top > 1 and top in (old, old - 1)
    ]
    if new_tops:
        scaled = np.resize(np.ceil(given * (new_tops[-1] / top) - 1e-9), shape)
        scaled.flat[scaled.argmax()] = new_tops[-1]
        return scaled
    if np.unique(given).size > 1:
        return np.resize(given, shape)
    return rng.integers(0, top + 1, shape)


def _integers(limit: int, shape: tuple[int, ...], signal: Signal, rng: Generator) -> Array:
    if math.prod(shape) > 2:
        return rng.integers(0, limit, shape)
    # A flag or a count is too few draws to leave to randomness: it goes 1, 0, 3, 2 and so on.
    return np.full(shape, (_number_of(signal) ^ 1) % limit)


def _number_of(signal: Signal) -> int:
    return (*SIGNALS, *IMAGES).index(signal)
