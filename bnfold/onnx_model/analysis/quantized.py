"""Weights and biases that come out of a DequantizeLinear: read them, and write them back."""

import copy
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
    """None unless the tensor is constant, and integers with one scale for all or for each slice."""
    nodes = _quantizing_nodes(name, producers, constants)
    if not nodes:
        return None
    stored = nodes[0].input[0]
    header = constants.header(stored)
    scales, zeros = _scales_and_zeros(nodes[-1], constants)
    axes = {protos.attributes(node).get("axis", 1) % max(len(header.shape), 1) for node in nodes}
    if len(nodes) == 1:
        integer_type = header.dtype
    else:
        integer_type = np.dtype(np.uint8 if zeros is None else zeros.dtype)
    are_alike = all(map(np.array_equal, _scales_and_zeros(nodes[0], constants), (scales, zeros)))
    is_sound = scales.ndim < 2 and (scales > 0).all() and np.isfinite(scales).all()
    has_one_axis = scales.size == 1 or len(axes) == 1
    if not (are_alike and is_sound and has_one_axis and "int" in integer_type.name):
        return None
    along = [-1 if axis == min(axes) else 1 for axis in range(len(header.shape))]
    zero_points = (
        (np.zeros(scales.shape) if zeros is None else zeros).astype(np.int64).reshape(along)
    )
    limits = ml_dtypes.iinfo(integer_type)

    def integers() -> NDArray[np.int64]:
        if len(nodes) == 1:
            return constants[stored].astype(np.int64)
        rounded = (
            np.rint(constants[stored] / scales.reshape(along)).astype(np.float64) + zero_points
        )
        return np.clip(np.nan_to_num(rounded), limits.min, limits.max).astype(np.int64)

    quantization = Quantization(
        integers=integers,
        scales=scales.astype(np.float64).reshape(along),
        zero_points=zero_points,
        lowest=int(limits.min),
        highest=int(limits.max),
        rounding=_ROUNDING_UNITS * float(ml_dtypes.finfo(scales.dtype).eps),
    )
    return Quantized(
        quantization=quantization,
        shape=header.shape,
        float_type=scales.dtype,
        integer_type=integer_type,
        nodes=copy.deepcopy(nodes),
        scales_shape=scales.shape,
    )


def _quantizing_nodes(
    name: str, producers: dict[str, NodeProto], constants: Constants
) -> list[NodeProto]:
    """The DequantizeLinear that writes a tensor from constants, after its QuantizeLinear if any."""
    last = producers.get(name)
    if not last or protos.op_of(last) != "DequantizeLinear":
        return []
    first = producers.get(last.input[0])
    nodes = [first, last] if first and protos.op_of(first) == "QuantizeLinear" else [last]
    operands = [nodes[0].input[0], *(n for node in nodes for n in node.input[1:] if n)]
    is_usual = not any(_is_unusual(protos.attributes(node)) for node in nodes)
    return nodes if is_usual and all(n in constants for n in operands) else []


def requantized(
    old: Quantized,
    quantization: Quantization,
    fresh: Callable[[str], str],
    store: Callable[[str, NDArray[Any]], str],
) -> list[NodeProto]:
    """Nodes like the old ones. Floats are rounded to its integers, so that none can flip."""
    scales = quantization.scales.astype(old.float_type)
    stem = old.nodes[0].input[0]
    if len(old.nodes) == 1:
        values = quantization.integers().astype(old.integer_type)
    else:
        values = (quantization.integers() - quantization.zero_points).astype(
            old.float_type
        ) * scales
    x = store(stem, values)
    settings = [store(f"{stem}.scales", scales.reshape(old.scales_shape))]
    if any(old.nodes[-1].input[2:]):
        zeros = quantization.zero_points.astype(old.integer_type).reshape(old.scales_shape)
        settings.append(store(f"{stem}.zero_points", zeros))
    built = copy.deepcopy(old.nodes)
    for node in built:
        node.name, node.input[:] = fresh(node.name or node.op_type), [x, *settings]
        x = node.output[0] = fresh(node.output[0])
    return built


def _is_unusual(settings: dict[str, Any]) -> bool:
    return any(settings.get(name) for name in ("block_size", "output_dtype", "precision"))


def _scales_and_zeros(node: NodeProto, constants: Constants) -> tuple[Any, Any]:
    return constants[node.input[1]], constants[node.input[2]] if any(node.input[2:]) else None
