"""Read the ATen operations that are affine, or that have weights to absorb a change."""

from functools import partial
from typing import Any

import numpy as np
from torch import fx

from bnfold.engine.ir.change import ZERO, Array
from bnfold.engine.ir.graph import Node, NoRule
from bnfold.engine.ir.precision import PRECISIONS, Precision
from bnfold.engine.ir.reasons import Cause
from bnfold.engine.ops import operators
from bnfold.engine.ops.computed import Step, is_normalized
from bnfold.engine.ops.linear import Geometry, Layout, Weight
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.fold.context import Op, arguments, is_variable
from bnfold.torch_model.trace.aliasing import op_name

NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
QUANTIZERS = (
    "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine "
    "fused_moving_avg_obs_fake_quant"
)
DEFORMABLE = "deform_conv2d.default()"
_MAX_STEPS_TO_A_WEIGHT = 16


def batch_norm(op: Op) -> Node:
    given = op.arguments
    if given.get("use_input_stats"):
        return run_time_norm(op)
    try:
        if given.get("training"):
            raise NoRule("training", "statistics of its input")
        shape = op.floats(given["running_mean"], "mean").shape
        starts = np.ones(shape), np.zeros(shape), None, None
        parameters = [
            start if given[role] is None and start is not None else op.floats(given[role], role)
            for role, start in zip(NORM_PARAMETERS, starts, strict=True)
        ]
        return operators.batch_norm(op.head, parameters, given["eps"], op.precision)
    except NoRule as refusal:
        return operators.Unfoldable(op.name, op.kind, [], [op.y], "batch_norm", refusal.cause)


def run_time_norm(op: Op) -> Node:
    """It stays, but a scale and a bias with one entry for each channel can absorb a change."""
    op.scope.view.add(operators.run_time_norm(op.name, op.kind, []))
    given, is_trailing = op.arguments, "normalized_shape" in op.arguments
    axis = -1 if is_trailing else 1 - op.rank
    count, precision = op.y.dim(axis), op.precision
    if len(given.get("normalized_shape", ())) > 1:
        raise NoRule("unsupported", "gamma")
    if given["weight"] is not None:
        gamma = op.floats(given["weight"], "gamma")
    elif isinstance(count, int):
        gamma = np.ones(count)
    else:
        raise NoRule("unknown", "channel count")
    beta = ZERO if given.get("bias") is None else op.floats(given["bias"], "beta")
    weight = Weight(gamma.copy, gamma.shape)
    layer = operators.norm_parameters(op.head, weight, beta, precision, axis)
    layer.no_bias = None if "bias" in given else Cause("no_bias")
    return layer


def arithmetic(op: Op) -> Node:
    left, right = op.node.args[1::-1] if op.kind == "rsub" else op.node.args[:2]
    if op.arguments.get("alpha", 1) != 1 or op.arguments.get("rounding_mode"):
        raise NoRule
    kind, precision = op.kind.removeprefix("r").title(), op.precision
    if is_variable(left) and is_variable(right):
        return operators.of_tensors(
            (op.name, op.kind, [*map(op.input, (left, right))], [op.y]), kind
        )
    x, constant = (left, right) if is_variable(left) else (right, left)
    head = op.name, op.kind, [op.input(x)], [op.y]
    return operators.with_constant(
        head, kind, op.floats(constant, "constant"), precision, x is right
    )


def _parameters(op: Op, layout: Layout) -> tuple[Weight, Array, Precision]:
    given = layer_arguments(op.node)
    precision = op.precision_of([op.node]) if op.kind == "embedding" else op.precision
    if _is_quantized(given["weight"]):
        raise NoRule("quantized", "weight")
    if is_variable(given["weight"]):
        raise NoRule("run_time", "weight")
    shape = tuple(given["weight"].meta["val"].shape)
    if len(shape) < 2 or 0 in shape:
        raise NoRule("unsupported", "weight")
    compute = op.scope.program.recipe(given["weight"])
    weight = Weight(lambda: to_numpy(compute()), shape, layout, given.get("groups", 1))
    weight.is_shared = len(given["weight"].users) > 1
    weight.is_normalized = is_normalized(given["weight"], _bytes(given["weight"]), _step)
    bias = ZERO if given["bias"] is None else op.floats(given["bias"], "bias")
    return weight, bias, precision


def _step(node: fx.Node) -> Step:
    op = op_name(node)
    return Step(
        operands=node.all_input_nodes,
        readers=list(node.users),
        divides=op in ("div", "rsqrt", "reciprocal") or op.endswith("_norm"),
        stored_bytes=_bytes(node) if node.op == "get_attr" else 0,
    )


def _bytes(node: fx.Node) -> int:
    traced = node.meta["val"]
    return traced.numel() * traced.element_size()


def _is_quantized(weight: fx.Node) -> bool:
    """A fold would replace the quantizer by its result, which training or conversion then lacks."""
    pending, seen = [weight], set[fx.Node]()
    while pending and len(seen) < _MAX_STEPS_TO_A_WEIGHT:
        seen.add(node := pending.pop(0))
        if op_name(node) in (*QUANTIZERS.split(), "round") or "dequantize" in op_name(node):
            return True
        pending += [other for other in node.all_input_nodes if other not in seen]
    return False


def layer_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of any layer, with its `input`, `weight` and `bias` under these names."""
    given, kind = arguments(node), op_name(node)
    given.setdefault("bias", None)
    if kind == "addmm":
        return given | {"input": given["mat1"], "weight": given["mat2"], "bias": given["self"]}
    if is_product(node):
        operands: Any = given["tensors"] if kind == "einsum" else node.args
        # Of two run-time operands, the second may be a weight that is quantized on the way.
        x, weight = operands if is_variable(operands[0]) else operands[::-1]
        return given | {"input": x, "weight": weight, "weight_at": int(x is operands[0])}
    if kind == DEFORMABLE and op_name(given["bias"]) == "zeros":
        return given | {"bias": None}
    return given


def is_product(node: fx.Node) -> bool:
    """A layer that a forward method writes out, rather than calling a module."""
    return op_name(node) in ("matmul", "mm", "addmm", "einsum")


def product(op: Op) -> Node:
    if len(op.arguments.get("tensors", "ab")) != 2:
        raise NoRule
    given = layer_arguments(op.node)
    is_weight = not is_variable(given["weight"]) or _is_quantized(given["weight"])
    if not is_weight or given["weight"].meta["val"].dim() != 2:
        raise NoRule
    head = op.name, op.kind, [op.input(given["input"])], [op.y]
    at = given.get("weight_at", 1)
    weight, bias, precision = _parameters(op, Layout.IN_OUT if at else Layout.OUT_IN)
    if op.kind == "einsum":
        return operators.contraction(head, given["equation"], at, weight, precision)
    if not at:
        return operators.product_from_the_left(head, weight, precision)
    if (given.get("alpha", 1), given.get("beta", 1)) != (1, 1):
        raise NoRule
    return operators.dense(head, weight, bias, precision)


def linear(op: Op) -> Node:
    return operators.dense(op.head, *_parameters(op, Layout.OUT_IN))


def embedding(op: Op) -> Node:
    table, _, precision = _parameters(op, Layout.IN_OUT)
    # A table that another layer reads too would have to be stored twice.
    if not op.scope.program.is_read_once(op.arguments["weight"]):
        raise NoRule("tied")
    return operators.embedding((op.name, op.kind, [], [op.y]), table, precision)


def deformable(op: Op) -> Node:
    """Its taps may fall outside the input, as they do in padding."""
    return operators.convolution(op.head, *_parameters(op, Layout.OUT_IN), None)


def convolution(op: Op) -> Node:
    if "transpose" in op.kind or op.arguments.get("transposed"):
        return operators.convolution(op.head, *_parameters(op, Layout.IN_OUT), None)
    head, parameters = op.head, _parameters(op, Layout.OUT_IN)
    kernel = parameters[0].shape[2:]
    each_axis = partial(op.each_axis, count=len(kernel))
    if isinstance(mode := op.arguments["padding"], str):
        spans = zip(kernel, each_axis("dilation"), strict=True)
        totals = [(taps - 1) * step if mode == "same" else 0 for taps, step in spans]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    else:
        before = after = each_axis("padding")
    geometry = Geometry(each_axis("stride"), each_axis("dilation"), before, after)
    return operators.convolution(head, *parameters, geometry)


def recurrent(op: Op) -> Node:
    """Only its first layer reads the input."""
    if "input" not in op.arguments:
        raise NoRule("unsupported", "packed input")
    weights, biases = (
        [op.constant(op.arguments["params"][at], "weight") for at in places]
        for places in input_parameters(op.arguments)
    )
    matrix = np.concatenate([to_numpy(weight) for weight in weights])
    bias = np.concatenate([op.floats(b, "bias") for b in biases]) if biases else ZERO
    weight, precision = Weight(lambda: matrix, matrix.shape), PRECISIONS[matrix.dtype.name]
    layer = operators.recurrent(op.head, weight, bias, precision)
    layer.no_bias = None if biases else Cause("no_bias")
    return layer


def input_parameters(given: dict[str, Any]) -> tuple[range, range]:
    """Where a recurrent layer's list of parameters has its input weights, and their biases."""
    directions = 2 if given["bidirectional"] else 1
    step = len(given["params"]) // (given["num_layers"] * directions)
    end = step * directions
    return range(0, end, step), range(2, end, step) if given["has_biases"] else range(0)
