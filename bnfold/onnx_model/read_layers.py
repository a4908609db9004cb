"""Read the ONNX nodes that have parameters: normalization, arithmetic and linear layers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bnfold.engine.affine import Affine, Origin, arithmetic_map, batch_norm_map
from bnfold.engine.carriers import Product, Sum
from bnfold.engine.change import ZERO, Array, varying_axes
from bnfold.engine.graph import Node, NoRule
from bnfold.engine.kernels import padding_clause
from bnfold.engine.linear import Folded, Geometry, Layout, Linear, Weight
from bnfold.engine.outcome import RUN_TIME_STATISTICS, TRAINING_MODE, Unfoldable
from bnfold.errors import InputError
from bnfold.onnx_model.context import Op
from bnfold.report import Kind

# The default, which like every attribute is a float32.
_EPSILON = float(np.float32(1e-5))


def unfoldable(op: Op, kind: Kind, reason: str) -> Unfoldable:
    return Unfoldable(op.name, op.proto.op_type, [], op.outputs, kind, reason)


def run_time_norm(op: Op) -> Node:
    return unfoldable(op, "run_time_norm", f"{op.proto.op_type}: {RUN_TIME_STATISTICS}")


def batch_norm(op: Op) -> Node:
    settings = op.attributes
    is_test = op.scope.opset > 6 or settings.get("is_test")
    if settings.get("training_mode") or len(op.outputs) > 1 or not is_test:
        return unfoldable(op, "batch_norm", TRAINING_MODE)
    try:
        roles = enumerate(("gamma", "beta", "mean", "variance"), start=1)
        parameters = [op.floats(index, role) for index, role in roles]
        op.x.shape = op.y.shape if op.x.shape is None else op.x.shape
        if op.rank < 2 or (not settings.get("spatial", 1) and op.rank > 2):
            raise NoRule("whose parameters are not one for each channel")
        state = batch_norm_map(op.name, op.x, parameters, settings.get("epsilon", _EPSILON))
        op.y.shape = op.x.shape
        return Affine(*op.head, state, op.precision_of(0), [Origin(op.name, "batch_norm")])
    except NoRule as clause:
        return unfoldable(op, "batch_norm", clause.as_sentence())


def arithmetic(op: Op) -> Node:
    kind = op.proto.op_type
    if op.scope.opset < 7:
        raise NoRule("which broadcasts by the rules of opset 6")
    if kind != "Sum" and (op.is_constant(0) or op.is_constant(1)):
        at = 0 if op.is_constant(0) else 1
        x, precision = op.input(1 - at), op.precision_of(at)
        state = arithmetic_map(kind, x, op.floats(at, "constant"), constant_first=at == 0)
        if not state:
            raise NoRule("which is no scale or shift for each channel")
        op.y.shape = x.shape
        return Affine(op.name, kind, [x], [op.y], state, precision, [Origin(op.name, "arithmetic")])
    operands = [op.input(index) for index in range(len(op.proto.input))]
    if kind == "Div":
        raise NoRule
    if kind == "Mul":
        return Product(op.name, kind, operands, [op.y])
    return Sum(op.name, kind, operands, [op.y], [1, -1] if kind == "Sub" else [1] * len(operands))


def convolution(op: Op) -> Node:
    is_transposed = op.proto.op_type == "ConvTranspose"
    layout, groups = (
        Layout.IN_OUT if is_transposed else Layout.OUT_IN,
        op.attributes.get("group", 1),
    )
    weight = replace(_weight(op, 1, layout), groups=groups)
    if len(weight.shape) < 3 or groups < 1 or weight.shape[0] % groups:
        raise InputError(f"{op.name}: a weight of shape {weight.shape} cannot have {groups} groups")
    for value in (op.x, op.y):
        value.shape = value.shape or (None,) * len(weight.shape)
    bias = _vector(op, op.floats(2, "bias"), weight) if op.has(2) else ZERO
    layer = Linear(*op.head, weight, op.precision_of(1), 1 - len(weight.shape), Folded(bias))
    if is_transposed:
        layer.no_input_shift = "which would spread a shift unevenly"
    else:
        layer.geometry = _geometry(op, weight.shape[2:])
        layer.no_input_shift = padding_clause(layer.geometry)
    return layer


def gemm(op: Op) -> Node:
    settings = op.attributes
    weight = _matrix(op, 1, Layout.OUT_IN if settings.get("transB") else Layout.IN_OUT)
    op.x.shape, op.y.shape = op.x.shape or (None, None), op.y.shape or (None, None)
    bias = op.floats(2, "bias") * settings.get("beta", 1.0) if op.has(2) else ZERO
    if varying_axes(bias) - {-1}:
        raise NoRule("whose bias differs from row to row")
    state = Folded(_vector(op, bias, weight), out_scale=ZERO + settings.get("alpha", 1.0))
    input_axis = -2 if settings.get("transA") else -1
    return Linear(*op.head, weight, op.precision_of(1), -1, state, input_axis=input_axis)


def matmul(op: Op) -> Node:
    if op.is_constant(0):
        at, layout, axis = 0, Layout.OUT_IN, -2
    else:
        at, layout, axis = 1, Layout.IN_OUT, -1
    weight, x = _matrix(op, at, layout), op.input(1 - at)
    if len(x.shape or ()) < 2 and axis == -2:
        raise NoRule("whose input may be a vector")
    layer = Linear(op.name, "MatMul", [x], [op.y], weight, op.precision_of(at), axis, Folded())
    layer.bias_costs_a_node = not can_be_gemm(layer)
    return layer


def can_be_gemm(layer: Linear) -> bool:
    return layer.axis == -1 and len(layer.inputs[0].shape or ()) == 2


def recurrent(op: Op) -> Node:
    """The input weights of all gates and directions are one matrix."""
    stacked = _weight(op, 1, Layout.OUT_IN)
    directions, rows, columns = stacked.shape
    weight = replace(stacked, shape=(directions * rows, columns))
    bias = ZERO
    if op.has(3):
        halves = op.floats(3, "bias")
        if halves.shape != (directions, 2 * rows):
            raise ValueError("its bias does not fit its weight")
        bias = halves[:, :rows].reshape(-1)
    layer = op.name, op.proto.op_type, [op.x], op.outputs, weight, op.precision_of(1), -1
    return Linear(*layer, Folded(bias), no_output_change="whose output is not linear")


def _weight(op: Op, index: int, layout: Layout) -> Weight:
    name, constants = op.constant_name(index, "weight"), op.scope.constants
    shape = constants.header(name).shape
    if 0 in shape:
        raise NoRule("whose weight is empty")
    return Weight(lambda: constants[name], shape, layout)


def _matrix(op: Op, index: int, layout: Layout) -> Weight:
    weight = _weight(op, index, layout)
    if len(weight.shape) != 2:
        raise NoRule("whose weight is not a matrix")
    return weight


def _vector(op: Op, bias: Array, weight: Weight) -> Array:
    if bias.size not in (1, weight.out_channels):
        raise InputError(f"{op.name}: {bias.size} biases for {weight.out_channels} channels")
    return bias.reshape(-1)


def _geometry(op: Op, kernel: tuple[int, ...]) -> Geometry | None:
    """None if the padding depends on a size that is only known at run time."""
    count = len(kernel)
    strides = tuple(op.attributes.get("strides", [1] * count))
    dilations = tuple(op.attributes.get("dilations", [1] * count))
    mode = op.attributes.get("auto_pad", b"NOTSET")
    if not mode.startswith(b"SAME"):
        pads = tuple(op.attributes.get("pads", [0] * 2 * count))
        return Geometry(strides, dilations, pads[:count], pads[count:])
    totals = []
    for axis, (taps, stride, step) in enumerate(zip(kernel, strides, dilations, strict=True)):
        size = op.x.dim(axis - count)
        if stride > 1 and taps > 1 and not isinstance(size, int):
            return None
        unused = (size - 1) % stride if isinstance(size, int) else 0
        # With a stride wider than the kernel, runtimes disagree on where the first window starts.
        if unused > (taps - 1) * step + 1 or (stride > 2 and not isinstance(size, int)):
            return None
        totals.append(max((taps - 1) * step - unused, 0))
    less, more = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    before, after = (less, more) if mode == b"SAME_UPPER" else (more, less)
    return Geometry(strides, dilations, before, after)
