"""Sizes to try for dynamic dimensions."""

import math
from collections.abc import Iterator, Sequence

from bnfold.arrays import InputSpec, Shapes, format_shape
from bnfold.errors import CannotRun, InputError
from bnfold.options import NamedShape
from bnfold.report.messages import Undecided

# The last dynamic axis takes the second number, and the others the first.
_USUAL = (
    (224, 224), (96, 160), (48, 320), (32, 160), (64, 64), (32, 32), (16, 24), (8, 8), (28, 28),
    (112, 112), (128, 128), (256, 256), (299, 299), (384, 384), (512, 512), (640, 640),
    (80, 16000), (1, 1),
)  # fmt: skip
_MAX_USUAL_VALUES = 2**21


def assign_shapes(specs: list[InputSpec], given: Sequence[NamedShape]) -> list[Shapes]:
    """Group shapes into sets. Unnamed ones go to the inputs in order; a repeat starts a new set."""
    by_name = {spec.name: spec for spec in specs}
    sets = [Shapes()]
    for name, shape, dtype in given:
        name = name or next((n for n in by_name if n not in sets[-1]), next(iter(by_name), ""))
        if name not in by_name:
            raise InputError(f"the model has no input {name!r}; it has {', '.join(by_name)}")
        if not by_name[name].admits(shape):
            raise InputError(
                f"input {name} takes {by_name[name].describe()}, not {format_shape(shape)}"
            )
        if dtype and dtype != by_name[name].dtype.name:
            raise InputError(f"input {name} takes {by_name[name].dtype}, not {dtype}")
        if name in sets[-1]:
            sets.append({})
        sets[-1][name] = shape
    return sets


def first_choices(specs: list[InputSpec], given: Shapes) -> Iterator[Shapes]:
    """Shapes for all inputs that agree with the given ones, the likeliest first."""
    options = [
        _fill(specs, given, batch, channels, size)
        for batch, channels in ((1, 3), (1, 1), (2, 3), (1, None))
        for size in _USUAL
    ]
    modest = [shapes for shapes in options if _count(shapes) <= _MAX_USUAL_VALUES]
    return _distinct(modest or [min(options, key=_count)])


def second_choices(specs: list[InputSpec], first: Shapes) -> Iterator[Shapes]:
    """Shapes that differ from `first`, in as many dynamic dimensions as possible."""
    options = [
        _varied(specs, first, new_batch, grown_axes)
        for new_batch in (True, False)
        for grown_axes in (3, 1, 0)
    ]
    return _distinct([shapes for shapes in options if shapes != first])


def _varied(specs: list[InputSpec], first: Shapes, new_batch: bool, grown_axes: int) -> Shapes:
    """Grow the last few axes by 32, which suits strided networks, unless they hold channels."""
    sizes: dict[int | str, int] = {}
    shapes = dict(first)
    for spec in specs:
        old = first[spec.name]
        for axis, (dim, size) in enumerate(zip(spec.shape or (), old, strict=False)):
            if isinstance(dim, str) and axis == 0 and new_batch:
                size = 1 if size > 1 else 2
            elif isinstance(dim, str) and axis >= max(len(old) - grown_axes, 1) and size > 4:
                size += 32
            sizes.setdefault(dim, size)
        shapes[spec.name] = tuple(sizes[dim] for dim in spec.shape) if spec.shape else old
    return shapes


def _fill(
    specs: list[InputSpec], given: Shapes, batch: int, channels: int | None, size: tuple[int, int]
) -> Shapes:
    sizes: dict[int | str, int] = {}
    for spec in specs:
        sizes.update(zip(spec.shape or (), given.get(spec.name, ()), strict=False))
    shapes = dict(given)
    for spec in specs:
        if spec.name in given:
            continue
        if spec.shape is None:
            raise CannotRun(Undecided.NO_DECLARED_SHAPE(name=spec.name))
        rank = len(spec.shape)
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, int):
                usual = dim
            elif axis == 0 and (rank > 1 or len(specs) > 1):
                usual = batch
            elif axis == 1 and rank > 3 and channels:
                usual = channels
            else:
                usual = size[1] if axis == rank - 1 else size[0]
            sizes.setdefault(dim, usual)
        shapes[spec.name] = tuple(sizes[dim] for dim in spec.shape)
    return shapes


def _count(shapes: Shapes) -> int:
    return max(map(math.prod, shapes.values()), default=0)


def _distinct(options: list[Shapes]) -> Iterator[Shapes]:
    return (shapes for index, shapes in enumerate(options) if shapes not in options[:index])
