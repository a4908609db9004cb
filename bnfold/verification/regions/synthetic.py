"""Values for an ONNX region that no run of the model reaches."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product

import numpy as np
from onnx import TensorProto, helper

from bnfold.inputs.signals import MAX_GENERATED_VALUES
from bnfold.onnx_model.analysis.shapes import TensorType
from bnfold.runtime.runner import Tensor, Tensors, is_float
from bnfold.verification.regions.graph import Step

_RANKS = (4, 3, 2, 5)
_SIDES = (16, 64, 256, 7, 1)
_MAX_CHOICES = 400


def make_up(
    types: Mapping[str, TensorType],
    steps: Sequence[Step],
    stored: Mapping[str, TensorProto],
    read: Callable[[TensorProto], Tensor],
) -> Iterator[Tensors]:
    """What is not known of a shape is tried: the sizes of the region's constants as channels."""
    floats = (t.data_type for t in stored.values() if is_float(_dtype(t.data_type)))
    usual_type = next(floats, TensorProto.FLOAT)
    widths = list(dict.fromkeys(n for tensor in stored.values() for n in tensor.dims if n > 1))
    norms = (s for s in steps if s.op == "BatchNormalization" and stored.keys() >= {*s.inputs[3:]})
    statistics = {s.inputs[0]: [stored[name] for name in s.inputs[3:5]] for s in norms}
    seen, rng = set(), np.random.default_rng(0)
    for side, rank, width, axis in islice(
        product(_SIDES, _RANKS, [*widths, 3], (1, -1)), _MAX_CHOICES
    ):
        shapes = tuple(_filled(known, side, rank, width, axis) for known in types.values())
        if shapes in seen or max(map(math.prod, shapes), default=0) > MAX_GENERATED_VALUES // 16:
            continue
        seen.add(shapes)
        feed = {}
        for (name, known), shape in zip(types.items(), shapes, strict=True):
            dtype = _dtype(known.elem_type or usual_type)
            values = rng.standard_normal(shape) if is_float(dtype) else rng.integers(0, 2, shape)
            if name in statistics and shape[1:2] == tuple(statistics[name][0].dims):
                ones = (1,) * (len(shape) - 2)
                mean, variance = (
                    read(t).astype(float).reshape(-1, *ones) for t in statistics[name]
                )
                values = mean + np.sqrt(np.abs(variance)) * values
            feed[name] = np.asarray(values).astype(dtype)
        yield feed


def _dtype(elem_type: int) -> np.dtype[np.generic]:
    return helper.tensor_dtype_to_np_dtype(elem_type)


def _filled(known: TensorType, side: int, rank: int, width: int, axis: int) -> tuple[int, ...]:
    dims = (None,) * rank if known.shape is None else known.shape
    guesses = [2, *[side] * (len(dims) - 1)]
    if len(dims) > 1:
        guesses[axis] = width
    return tuple(d if isinstance(d, int) else n for d, n in zip(dims, guesses, strict=False))
