"""An example call for a module that came without one."""

import math
import os
from collections.abc import Sequence
from itertools import islice, product
from typing import Any

import numpy as np
from torch import nn

from bnfold.arrays import Array
from bnfold.errors import InputError
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.samples import first_arrays
from bnfold.options import InputOptions, NamedShape
from bnfold.report.messages import Refuse
from bnfold.torch_model.calling import Calling
from bnfold.torch_model.model import SourceModule, TorchModel

_MAX_TRIES = 32


def has_example(source: SourceModule, inputs: InputOptions) -> bool:
    has_shapes = bool(source.shape or inputs.shapes)
    return has_shapes or source.example is not None or inputs.samples is not None


def implied_example(source: SourceModule, inputs: InputOptions) -> Any:
    """The first sample, or else noise in the given shapes, or what the model says of itself."""
    if not has_example(source, inputs):
        raise InputError(Refuse.NEEDS_EXAMPLE())
    if inputs.samples is not None:
        first = inputs.samples
        if isinstance(first, list) and first:
            first = first[0]
        if isinstance(first, str | os.PathLike):
            return first_arrays(first, ImageFormat.of(inputs, source.shape))
        return first
    if source.example is not None and not inputs.shapes:
        return source.example
    shapes = inputs.shapes or (NamedShape(None, source.shape or ()),)
    if all(shape.name for shape in shapes):
        names = [shape.name for shape in shapes]
        shapes = tuple(shapes[names.index(name)] for name in dict.fromkeys(names))
    else:
        # More shapes than the model has inputs are further sizes to check.
        shapes = shapes[: Calling.required_count(source.module) or len(shapes)]
    return _first_that_runs(source.module, shapes)


def _first_that_runs(module: nn.Module, shapes: Sequence[NamedShape]) -> Any:
    """Only the model knows which integers are valid."""
    names = [shape.name for shape in shapes]
    sizes = {n for shape in shapes if not _is_integer(shape) for n in shape.sizes[1:]}
    choices = [_choices(shape, sorted(sizes, reverse=True)) for shape in shapes]
    examples = [
        dict(zip(names, arrays, strict=True)) if all(names) else arrays
        for arrays in islice(product(*choices), _MAX_TRIES)
    ]
    for example in examples if len(examples) > 1 else ():
        if TorchModel.of(module, example).returns:
            return example
    return examples[0]


def _is_integer(shape: NamedShape) -> bool:
    return (shape.dtype or "").startswith("int")


def _choices(shape: NamedShape, sizes: list[int]) -> list[Array]:
    """The likeliest first. `sizes` are those of the float inputs, which lengths may go by."""
    rng, count = np.random.default_rng(0), math.prod(shape.sizes)
    choices: list[Array]
    if _is_integer(shape):
        indices = [np.arange(count) % 2, np.zeros(count), np.ones(count)]
        lengths = [np.ceil(size * np.linspace(1, 0.75, count)) for size in sizes]
        choices = lengths + indices if "len" in (shape.name or "") else indices + lengths
    elif shape.dtype == "bool":
        # Whether true means "keep" or "pad", no row is then masked whole.
        choices = [np.arange(count) % 2 == 0]
    elif shape.dtype == "uint8":
        choices = [rng.integers(0, 256, count)]
    elif (shape.dtype or "").startswith("complex"):
        choices = [rng.standard_normal(2 * count).view(np.complex128)]
    else:
        choices = [rng.standard_normal(count)]
    return [np.reshape(x, shape.sizes).astype(shape.dtype or np.float64) for x in choices]
