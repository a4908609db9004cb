"""An example call for a module that came without one."""

import os
from typing import Any

import numpy as np

from bnfold.errors import InputError
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.samples import first_arrays
from bnfold.options import InputOptions
from bnfold.report.messages import Refuse
from bnfold.torch_model.calling import Calling
from bnfold.torch_model.model import SourceModule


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
    rng = np.random.default_rng(0)
    shapes = inputs.shapes or ((None, source.shape or ()),)
    if all(name for name, _ in shapes):
        return {name: rng.standard_normal(shape) for name, shape in reversed(shapes)}
    # More shapes than the model has inputs are further sizes to check.
    count = Calling.required_count(source.module) or len(shapes)
    return tuple(rng.standard_normal(shape) for _, shape in shapes[:count])
