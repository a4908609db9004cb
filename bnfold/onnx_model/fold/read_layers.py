"""Read the ONNX nodes that have parameters: normalization, arithmetic and linear layers."""

from dataclasses import replace
from functools import partial

import numpy as np

from bnfold.engine.ir.change import ZERO, Array
from bnfold.engine.ir.graph import Node, NoRule
from bnfold.engine.ir.reasons import Cause
from bnfold.engine.ops import operators
from bnfold.engine.ops.computed import Step, is_normalized
from bnfold.engine.ops.linear import Geometry, Layout, Linear, Weight
from bnfold.errors import BadGraph
from bnfold.onnx_model.fold.context import Op, Scope

# The default, which like every attribute is a float32.
_EPSILON = float(np.float32(1e-5))


def run_time_norm(op: Op) -> Node:
    """It stays, but a scale and a bias with one entry for each channel can absorb a change."""
    kind = op.proto.op_type
    op.scope.view.add(operators.run_time_norm(op.name, kind, []))
    if kind == "GroupNormalization" and op.scope.opset < 21:
        raise NoRule("unsupported", "gamma")
    gamma, beta = _weight(op, 1, Layout.OUT_IN), op.floats(2, "beta") if op.has(2) else ZERO
    if len(gamma.shape) != 1 or beta.ndim > 1 or gamma.quantization:
        raise NoRule("unsupported", "gamma")
    axis = -1 if kind in ("LayerNormalization", "RMSNormalization") else 1 - op.rank
    layer = operators.norm_parameters(op.head, gamma, beta, op.precision_of(1), axis)
    layer.no_bias = Cause("no_bias") if kind == "RMSNormalization" else None
    return layer


def decomposed_gamma(op: Op) -> Node:
    """The Mul of a decomposed normalization stays in place, and the Add after it is its bias."""
    at = 0 if op.is_constant(0) else 1
    gamma = _weight(op, at, Layout.OUT_IN)
    axis = gamma.shape.index(max(gamma.shape)) - len(gamma.shape)
    head = op.name, "Mul", [op.input(1 - at)], [op.y]
    layer = operators.norm_parameters(head, gamma, ZERO, op.precision_of(at), axis)
    layer.bias_costs_a_node = True
    return layer


def embedding(op: Op) -> Node:
    if op.attributes.get("axis", 0) not in (0, -2):
        raise NoRule
    # A table that another layer reads too would have to be stored twice.
    if not op.scope.is_read_once(op.proto.input[0]):
        raise NoRule("tied")
    head = op.name, "Gather", [op.input(1)], [op.y]
    return operators.embedding(head, _weight(op, 0, Layout.IN_OUT), op.precision_of(0))


def batch_norm(op: Op) -> Node:
    settings = op.attributes
    is_test = op.scope.opset > 6 or settings.get("is_test")
    try:
        if settings.get("training_mode") or len(op.outputs) > 1 or not is_test:
            raise NoRule("training", "statistics of its input")
        roles = enumerate(("gamma", "beta", "mean", "variance"), start=1)
        parameters = [op.floats(index, role) for index, role in roles]
        op.x.shape = op.y.shape if op.x.shape is None else op.x.shape
        if op.rank < 2 or (not settings.get("spatial", 1) and op.rank > 2):
            raise NoRule("unsupported", "gamma")
        epsilon = settings.get("epsilon", _EPSILON)
        # Behind a custom operator, its type is not known. Before opset 15 it is that of gamma.
        is_typed = op.scope.element_type(op.x.name) or op.scope.element_type(op.y.name)
        precision = op.precision_of(1 if not is_typed and op.scope.opset < 15 else 0)
        return operators.batch_norm(op.head, parameters, epsilon, precision)
    except NoRule as refusal:
        head = op.name, op.proto.op_type
        return operators.Unfoldable(*head, [], op.outputs, "batch_norm", refusal.cause)


def arithmetic(op: Op) -> Node:
    kind = op.proto.op_type
    if op.scope.opset < 7:
        raise NoRule("unsupported", "broadcasting, by the rules of opset 6,")
    if kind != "Sum" and (op.is_constant(0) or op.is_constant(1)):
        at = 0 if op.is_constant(0) else 1
        head = op.name, kind, [op.input(1 - at)], [op.y]
        precision = op.precision_of(at)
        return operators.with_constant(head, kind, op.floats(at, "constant"), precision, at == 0)
    return operators.of_tensors((op.name, kind, op.inputs, [op.y]), kind)


def convolution(op: Op) -> Node:
    is_transposed = op.proto.op_type == "ConvTranspose"
    layout = Layout.IN_OUT if is_transposed else Layout.OUT_IN
    groups = op.attributes.get("group", 1)
    weight = replace(_weight(op, 1, layout), groups=groups)
    if len(weight.shape) < 3 or groups < 1 or weight.shape[0] % groups:
        raise BadGraph(f"{op.name}: a weight of shape {weight.shape} cannot have {groups} groups")
    for value in (op.x, op.y):
        value.shape = value.shape or (None,) * len(weight.shape)
    if op.proto.op_type == "DeformConv":
        # Its taps may fall outside the input, as they do in padding.
        return operators.convolution(
            op.head, weight, _bias(op, 3, weight), op.precision_of(1), None
        )
    bias = _bias(op, 2, weight)
    geometry = None if is_transposed else geometry_of(op, weight.shape[2:])
    return operators.convolution(op.head, weight, bias, op.precision_of(1), geometry)


def gemm(op: Op) -> Node:
    settings = op.attributes
    weight = _matrix(op, 1, Layout.OUT_IN if settings.get("transB") else Layout.IN_OUT)
    op.x.shape, op.y.shape = op.x.shape or (None, None), op.y.shape or (None, None)
    bias = op.bias(2) * settings.get("beta", 1.0) if op.has(2) else ZERO
    if bias.ndim > 2 or bias.shape[-1:] not in ((), (1,), (weight.out_channels,)):
        raise BadGraph(f"{op.name}: {bias.shape[-1]} biases for {weight.out_channels} channels")
    gain = settings.get("alpha", 1.0)
    input_axis = -2 if settings.get("transA") else -1
    layer = operators.dense(op.head, weight, bias, op.precision_of(1), gain, input_axis)
    return _as_onnx_has_it(op, layer)


def matmul(op: Op) -> Node:
    if op.is_constant(0):
        head = op.name, "MatMul", [op.input(1)], [op.y]
        weight = _matrix(op, 0, Layout.OUT_IN)
        return operators.product_from_the_left(head, weight, op.precision_of(0))
    weight = _matrix(op, 1, Layout.IN_OUT)
    return _as_onnx_has_it(op, operators.dense(op.head, weight, ZERO, op.precision_of(1)))


def einsum(op: Op) -> Node:
    if len(op.proto.input) != 2:
        raise NoRule
    at = 0 if op.is_constant(0) else 1
    head = op.name, "Einsum", [op.input(1 - at)], [op.y]
    matrix = _matrix(op, at, Layout.OUT_IN)
    if matrix.quantization:
        raise NoRule("quantized", "weight")
    equation = op.attributes["equation"].decode()
    return _as_onnx_has_it(
        op, operators.contraction(head, equation, at, matrix, op.precision_of(at))
    )


def _as_onnx_has_it(op: Op, layer: Linear) -> Linear:
    """Only a product of matrices can be a Gemm, which has a bias of its own."""
    layer.bias_costs_a_node |= layer.axis == -1 and len(layer.inputs[0].shape or ()) != 2
    # Before opset 7, a new layer's bias would not be broadcast.
    layer.geometry = layer.geometry if op.scope.opset >= 7 else None
    return layer


def recurrent(op: Op) -> Node:
    stacked = _weight(op, 1, Layout.OUT_IN)
    directions, rows, columns = stacked.shape
    weight = replace(stacked, shape=(directions * rows, columns))
    bias = ZERO
    if op.has(3):
        halves = op.floats(3, "bias")
        if halves.shape != (directions, 2 * rows):
            raise BadGraph(f"{op.name}: its bias does not fit its weight")
        bias = halves[:, :rows].reshape(-1)
    head = op.name, op.proto.op_type, [op.x], op.outputs
    return operators.recurrent(head, weight, bias, op.precision_of(1))


def _weight(op: Op, index: int, layout: Layout) -> Weight:
    quantized = op.has(index) and op.scope.quantized(op.proto.input[index])
    if quantized and all(quantized.shape) and op.proto.op_type not in ("LSTM", "GRU", "RNN"):
        return Weight(
            quantized.quantization.values,
            quantized.shape,
            layout,
            quantization=quantized.quantization,
        )
    name, constants = op.constant_name(index, "weight"), op.scope.constants
    header = constants.header(name)
    if 0 in header.shape:
        raise NoRule("unsupported", "weight")
    weight = Weight(lambda: constants[name], header.shape, layout)
    weight.is_shared = len(header.shape) > 1 and _is_shared(op.scope, name)
    if not constants.is_stored(name):
        weight.is_normalized = is_normalized(name, header.byte_count, partial(_step, op.scope))
    return weight


def _is_shared(scope: Scope, name: str) -> bool:
    """Also by way of nodes that only lay it out for each layer."""
    node = scope.use_def.producers.get(name)
    is_laid_out = node and node.op_type in ("Reshape", "Squeeze", "Transpose", "Unsqueeze")
    is_read_again = len(scope.use_def.readers(name)) > 1
    return is_read_again or bool(node and is_laid_out and _is_shared(scope, node.input[0]))


def _step(scope: Scope, name: str) -> Step:
    node, is_stored = scope.use_def.producers.get(name), scope.constants.is_stored(name)
    readers = [reader.output[0] for reader in scope.use_def.readers(name)]
    if any(value.name == name for value in scope.proto.output) or not scope.owns(name):
        readers.append("")
    op = node.op_type if node else ""
    is_source = is_stored and op != "Identity"
    return Step(
        operands=list(filter(None, node.input)) if node else [],
        readers=readers,
        divides=op in ("Div", "Reciprocal", "Pow") or op.endswith("Normalization"),
        stored_bytes=scope.constants.header(name).byte_count if is_source else 0,
    )


def _matrix(op: Op, index: int, layout: Layout) -> Weight:
    weight = _weight(op, index, layout)
    if len(weight.shape) != 2:
        raise NoRule("unsupported", "weight")
    return weight


def _bias(op: Op, index: int, weight: Weight) -> Array:
    bias = op.bias(index) if op.has(index) else ZERO
    if bias.size not in (1, weight.out_channels):
        raise BadGraph(f"{op.name}: {bias.size} biases for {weight.out_channels} channels")
    return bias.reshape(-1)


def geometry_of(op: Op, kernel: tuple[int, ...]) -> Geometry | None:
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
