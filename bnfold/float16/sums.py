"""The nodes that stay in float32 because a GPU cannot compute them in float16, on some input."""

import math
from collections.abc import Sequence

from onnx import NodeProto

from bnfold.float16.layout import Layout, Reasons
from bnfold.onnx_model import protos
from bnfold.onnx_model.passes.transposes import transposed_products
from bnfold.report.messages import Stays

# CUDA and WebGPU hold their sums in the node's own type, and a sum grows with the input.
_SUMS = {
    "CumSum", "GlobalAveragePool", "GlobalLpPool", "LpNormalization", "LpPool", "ReduceL1",
    "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceProd", "ReduceSum",
    "ReduceSumSquare",
}  # fmt: skip
_SMALL_WINDOW = 16
# CUDA has no float16 kernel for the first, and only in new releases for the second.
_SAMPLERS = ("GridSample", "RoiAlign")

# The operand that must not be rounded to zero.
_SINGULAR = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "Sqrt": 0}
# What may lie between a square and its use: arithmetic, and changes of shape.
_CARRIERS = {
    "Add", "AveragePool", "Cast", "Clip", "Div", "Expand", "Flatten", "Gather", "Identity", "Max",
    "Mul", "Pad", "Pow", "Relu", "Reshape", "Slice", "Sqrt", "Squeeze", "Sub", "Sum", "Transpose",
    "Unsqueeze",
}  # fmt: skip
# Such as a bank of mel filters.
_FILTERS = ("Conv", "Gemm", "MatMul")
_LONGEST_SPAN = 10
_LARGEST_EPSILON = 1e-3


def beyond_gpus(layout: Layout) -> Reasons:
    found: Reasons = {}
    for position, node in enumerate(layout.nodes):
        if node.op_type in _SAMPLERS:
            found[position] = Stays.NO_KERNEL()
        elif _is_sum(node):
            found[position] = Stays.SUM()
    for position, node in enumerate(layout.nodes):
        if node.op_type in _SINGULAR and not _is_square(layout, node):
            span = _span(layout, node.input[_SINGULAR[node.op_type]], _LONGEST_SPAN)
            found = dict.fromkeys([*span, position] if span else (), Stays.SPAN()) | found
    for pair in transposed_products(layout.model.proto):
        nodes = (layout.producers.get(node.output[0]) for node in (pair.transpose, pair.product))
        found |= {position: Stays.CRASHES() for position in nodes if position is not None}
    return found


def _is_sum(node: NodeProto) -> bool:
    if node.op_type == "AveragePool":
        return math.prod(protos.attributes(node).get("kernel_shape", ())) > _SMALL_WINDOW
    return node.op_type in _SUMS


def _span(layout: Layout, name: str, room: int, *, needs_square: bool = False) -> set[int]:
    """The nodes that compute a tensor from a square, a sum or an epsilon, if any do."""
    position = layout.producers.get(name)
    if position is None or not room or not layout.is_float(name):
        return set()
    node = layout.nodes[position]
    if _is_square(layout, node):
        return {position}
    is_filter = node.op_type in _FILTERS and not needs_square
    if not (is_filter or node.op_type in _CARRIERS or _is_sum(node)):
        return set()
    needs_square |= is_filter
    earlier = (_span(layout, x, room - 1, needs_square=needs_square) for x in node.input)
    span = set[int]().union(*earlier)
    starts = not needs_square and (_is_sum(node) or _has_epsilon(layout, node))
    return span | {position} if span or starts else set()


def _is_square(layout: Layout, node: NodeProto) -> bool:
    if node.op_type == "Pow":
        return any(exponent >= 1 for exponent in _scalars(layout, node.input[1:]))
    return node.op_type == "Mul" and node.input[0] == node.input[1]


def _has_epsilon(layout: Layout, node: NodeProto) -> bool:
    numbers = [*_scalars(layout, node.input), protos.attributes(node).get("min", 0)]
    is_bound = node.op_type in ("Add", "Clip", "Max")
    return is_bound and any(0 < number <= _LARGEST_EPSILON for number in numbers)


def _scalars(layout: Layout, names: Sequence[str]) -> list[float]:
    constants = layout.constants
    single = (n for n in names if n in constants and math.prod(constants.header(n).shape) == 1)
    return [float(constants[name].item()) for name in single]
