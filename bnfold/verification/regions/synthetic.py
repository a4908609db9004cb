"""Values for an ONNX region that no run of the model reaches."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product

import numpy as np
from onnx import TensorProto, helper

from bnfold.arrays import Array, Arrays, is_float
from bnfold.inputs.signals import MAX_GENERATED_VALUES
from bnfold.onnx_model.analysis.shapes import TensorType
from bnfold.verification.regions.graph import Node

_RANKS = (4, 3, 2, 5)
_SIDES = (16, 64, 256, 7, 1)
_MAX_CHOICES = 400


def synthetic_feeds(
    types: Mapping[str, TensorType],
    nodes: Sequence[Node],
    stored: Mapping[str, TensorProto],
    read: Callable[[TensorProto], Array],
) -> Iterator[Arrays]:
    """What is not known of a shape is tried: the sizes of the region's constants as channels."""
    floats = (t.data_type for t in stored.values() if is_float(_dtype(t.data_type)))
    usual_type = next(floats, TensorProto.FLOAT)
    widths = list(dict.fromkeys(n for tensor in stored.values() for n in tensor.dims if n > 1))
    statistics = {
        node.inputs[0]: [read(stored[name]).astype(float) for name in node.inputs[3:5]]
        for node in nodes
        if node.op == "BatchNormalization" and stored.keys() >= set(node.inputs[3:])
    }
    rng = np.random.default_rng(0)
    for shapes in _shape_choices(list(types.values()), widths):
        feed = {}
        for (name, known), shape in zip(types.items(), shapes, strict=True):
            dtype = _dtype(known.elem_type or usual_type)
            values = rng.standard_normal(shape) if is_float(dtype) else rng.integers(0, 2, shape)
            if name in statistics and shape[1:2] == statistics[name][0].shape:
                mean, variance = (x.reshape(-1, *[1] * (len(shape) - 2)) for x in statistics[name])
                values = mean + np.sqrt(np.abs(variance)) * values
            feed[name] = np.asarray(values).astype(dtype)
        yield feed


def _shape_choices(types: list[TensorType], widths: list[int]) -> Iterator[list[tuple[int, ...]]]:
    seen = []
    guesses = product(_SIDES, _RANKS, [*widths, 3], (1, -1))
    for side, rank, width, axis in islice(guesses, _MAX_CHOICES):
        shapes = [_filled(known, side, rank, width, axis) for known in types]
        is_modest = max(map(math.prod, shapes), default=0) <= MAX_GENERATED_VALUES // 16
        if is_modest and shapes not in seen:
            seen.append(shapes)
            yield shapes


def _dtype(elem_type: int) -> np.dtype[np.generic]:
    return helper.tensor_dtype_to_np_dtype(elem_type)


def _filled(known: TensorType, side: int, rank: int, width: int, axis: int) -> tuple[int, ...]:
    dims = (None,) * rank if known.shape is None else known.shape
    guesses = [2, *[side] * (len(dims) - 1)]
    if len(dims) > 1:
        guesses[axis] = width
    return tuple(d if isinstance(d, int) else n for d, n in zip(dims, guesses, strict=False))
