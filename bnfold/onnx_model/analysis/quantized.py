"""Weights and biases that come out of a DequantizeLinear: read them, and write them back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from bnfold.engine.ops.quantization import Quantization
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.constants import Constants

# A scale and its inverse are a few roundings apart, in units of the last place.
_ROUNDING_UNITS = 8


@dataclass(frozen=True)
class Quantized:
    quantization: Quantization
    shape: tuple[int, ...]
    float_type: np.dtype[Any]
    integer_type: np.dtype[Any]
    # The QuantizeLinear, if the weight is stored as floats, and then the DequantizeLinear.
    nodes: list[NodeProto]
    scales_shape: tuple[int, ...]


def find_quantized(
    name: str, producers: dict[str, NodeProto], constants: Constants
) -> Quantized | None:
    """None unless the tensor is constant, and integers on one quantization with one step for each slice."""
    if not (last := producers.get(name)) or protos.op_of(last) != "DequantizeLinear":
        return None
    first = producers.get(last.input[0])
    nodes = [first, last] if first and protos.op_of(first) == "QuantizeLinear" else [last]
    operands = [nodes[0].input[0], *(n for node in nodes for n in node.input[1:] if n)]
    settings = [protos.attributes(node) for node in nodes]
    if not all(n in constants for n in operands) or any(map(_is_unusual, settings)):
        return None
    source, parameters = (
        constants.header(operands[0]),
        [_scales_and_zeros(n, constants) for n in nodes],
    )
    (scales, zeros), axes = (
        parameters[-1],
        {s.get("axis", 1) % max(len(source.shape), 1) for s in settings},
    )
    integer_type = (
        source.dtype if len(nodes) == 1 else np.dtype(np.uint8 if zeros is None else zeros.dtype)
    )
    is_one_quantization = all(map(np.array_equal, parameters[0], parameters[-1])) and (
        scales.size == 1 or len(axes) == 1
    )
    is_sound = scales.ndim < 2 and (scales > 0).all() and np.isfinite(scales).all()
    if not (is_one_quantization and is_sound and "int" in integer_type.name):
        return None
    along = [-1 if axis == min(axes) else 1 for axis in range(len(source.shape))]
    zero_points = np.zeros(scales.shape) if zeros is None else zeros
    zero_points, limits = zero_points.astype(np.int64).reshape(along), ml_dtypes.iinfo(integer_type)

    def integers() -> NDArray[np.int64]:
        stored = constants[operands[0]]
        if len(nodes) == 1:
            return stored.astype(np.int64)
        rounded = np.rint(stored / scales.reshape(along)).astype(np.float64) + zero_points
        return np.clip(np.nan_to_num(rounded), limits.min, limits.max).astype(np.int64)

    rounding = _ROUNDING_UNITS * float(ml_dtypes.finfo(scales.dtype).eps)
    wide = scales.astype(np.float64).reshape(along)
    quantization = Quantization(
        integers, wide, zero_points, int(limits.min), int(limits.max), rounding
    )
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    return Quantized(quantization, source.shape, scales.dtype, integer_type, copies, scales.shape)


def requantized(
    old: Quantized,
    quantization: Quantization,
    fresh: Callable[[str], str],
    store: Callable[[str, NDArray[Any]], str],
) -> list[NodeProto]:
    """Nodes like the old ones, for a new quantization. Floats are put on it, so that no code can flip."""
    scales, stem = quantization.scales.astype(old.float_type), old.nodes[0].input[0]
    if len(old.nodes) == 1:
        values = quantization.integers().astype(old.integer_type)
    else:
        values = (quantization.integers() - quantization.zero_points).astype(
            old.float_type
        ) * scales
    x, settings = store(stem, values), [store(f"{stem}.steps", scales.reshape(old.scales_shape))]
    if any(old.nodes[-1].input[2:]):
        zeros = quantization.zero_points.astype(old.integer_type).reshape(old.scales_shape)
        settings.append(store(f"{stem}.zero_points", zeros))
    built = []
    for node in old.nodes:
        name, y = fresh(node.name or node.op_type), fresh(node.output[0])
        built.append(
            NodeProto(
                op_type=node.op_type,
                name=name,
                input=[x, *settings],
                output=[y],
                attribute=node.attribute,
            )
        )
        x = y
    return built


def _is_unusual(settings: dict[str, Any]) -> bool:
    return any(settings.get(name) for name in ("block_size", "output_dtype", "precision"))


def _scales_and_zeros(node: NodeProto, constants: Constants) -> tuple[Any, Any]:
    return constants[node.input[1]], constants[node.input[2]] if any(node.input[2:]) else None
