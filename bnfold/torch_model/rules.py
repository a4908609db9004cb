"""Read ATen operations as nodes of the engine's view."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import fx

from bnfold.engine import carriers, operators
from bnfold.engine.carriers import Filter, Join
from bnfold.engine.change import ZERO, Array
from bnfold.engine.graph import Node, NoRule
from bnfold.engine.linear import Geometry, Layout, Weight
from bnfold.engine.operators import PLAIN
from bnfold.engine.precision import PRECISIONS, Precision
from bnfold.engine.reasons import Cause
from bnfold.torch_model.aliasing import op_name
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.context import Op, arguments, is_variable
from bnfold.torch_model.recurrent import RECURRENT

NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
_QUANTIZERS = (
    "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine "
    "fused_moving_avg_obs_fake_quant"
)
_DEFORMABLE = "deform_conv2d.default()"
_MAX_STEPS_TO_A_WEIGHT = 16


def _batch_norm(op: Op) -> Node:
    given = op.arguments
    if given.get("use_input_stats"):
        return _run_time_norm(op)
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


def _run_time_norm(op: Op) -> Node:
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


def _arithmetic(op: Op) -> Node:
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
    program = op.scope.program
    weight = Weight(
        lambda: to_numpy(program.evaluate(given["weight"])), shape, layout, given.get("groups", 1)
    )
    bias = ZERO if given["bias"] is None else op.floats(given["bias"], "bias")
    return weight, bias, precision


def _is_quantized(weight: fx.Node) -> bool:
    """A fold would replace the quantizer by its result, which training or conversion then lacks."""
    pending, seen = [weight], set[fx.Node]()
    while pending and len(seen) < _MAX_STEPS_TO_A_WEIGHT:
        seen.add(node := pending.pop(0))
        if op_name(node) in (*_QUANTIZERS.split(), "round") or "dequantize" in op_name(node):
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
    if kind == _DEFORMABLE and op_name(given["bias"]) == "zeros":
        return given | {"bias": None}
    return given


def is_product(node: fx.Node) -> bool:
    """A layer that a forward method writes out, rather than calling a module."""
    return op_name(node) in ("matmul", "mm", "addmm", "einsum")


def _product(op: Op) -> Node:
    if len(op.arguments.get("tensors", "ab")) != 2:
        raise NoRule
    given = layer_arguments(op.node)
    is_weight = not is_variable(given["weight"]) or _is_quantized(given["weight"])
    if not is_weight or given["weight"].meta["val"].dim() != 2:
        raise NoRule
    head, at = (op.name, op.kind, [op.input(given["input"])], [op.y]), given.get("weight_at", 1)
    weight, bias, precision = _parameters(op, Layout.IN_OUT if at else Layout.OUT_IN)
    if op.kind == "einsum":
        return operators.contraction(head, given["equation"], at, weight, precision)
    if not at:
        return operators.product_from_the_left(head, weight, precision)
    if (given.get("alpha", 1), given.get("beta", 1)) != (1, 1):
        raise NoRule
    return operators.dense(head, weight, bias, precision)


def _linear(op: Op) -> Node:
    return operators.dense(op.head, *_parameters(op, Layout.OUT_IN))


def _embedding(op: Op) -> Node:
    table, _, precision = _parameters(op, Layout.IN_OUT)
    # A table that another layer reads too would have to be stored twice.
    if not op.scope.program.is_read_once(op.arguments["weight"]):
        raise NoRule("tied")
    return operators.embedding((op.name, op.kind, [], [op.y]), table, precision)


def _deformable(op: Op) -> Node:
    """Its taps may fall outside the input, as they do in padding."""
    return operators.convolution(op.head, *_parameters(op, Layout.OUT_IN), None)


def _convolution(op: Op) -> Node:
    if "transpose" in op.kind or op.arguments.get("transposed"):
        return operators.convolution(op.head, *_parameters(op, Layout.IN_OUT), None)
    head, parameters = op.head, _parameters(op, Layout.OUT_IN)
    kernel = parameters[0].shape[2:]
    each_axis = partial(_each_axis, op, count=len(kernel))
    if isinstance(mode := op.arguments["padding"], str):
        spans = zip(kernel, each_axis("dilation"), strict=True)
        totals = [(taps - 1) * step * (mode == "same") for taps, step in spans]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    else:
        before = after = each_axis("padding")
    geometry = Geometry(each_axis("stride"), each_axis("dilation"), before, after)
    return operators.convolution(head, *parameters, geometry)


def _each_axis(op: Op, name: str, count: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(op.setting(name), count).tolist())


def _copy(op: Op) -> Node:
    source = op.node.all_input_nodes[0]
    old, new = source.meta["val"], op.node.meta["val"]
    if op.arguments.get("train") or (old.dtype != new.dtype and old.device != new.device):
        raise NoRule
    if old.dtype == new.dtype:
        return PLAIN["copy"](op)
    return operators.cast(op.head, op.precision_of([source]), op.precision_of([op.node]))


def _clamp(op: Op) -> Node:
    roles = ("min_val", "max_val") if op.kind == "hardtanh" else ("min", "max")
    low, high = (0, 6) if op.kind == "relu6" else map(op.setting, roles)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not all(isinstance(bound, int | float) for bound in (low, high)):
        raise NoRule
    return operators.clamp(op.head, low, high, lambda: op.precision)


def _hard_sigmoid(op: Op) -> Node:
    return operators.hard_sigmoid(op.head, 1 / 6, 0.5, op.precision)


def _values_only(op: Op) -> operators.Head:
    """A maximum may come with its positions. A zero scale would move them, so none may be read."""
    if not isinstance(op.node.meta["val"], tuple | list):
        return op.head
    if any(user.users for user in op.node.users if user.args[1:] != (0,)):
        raise NoRule("second_output")
    return op.name, op.kind, [op.x], op.pieces[:1]


def _pool(op: Op) -> Node:
    head, given = _values_only(op), op.arguments
    is_diluted = given.get("count_include_pad") and np.any(op.setting("padding"))
    counts = bool(is_diluted or given.get("divisor_override"))
    count, window = int(op.kind[-2]), None
    is_plain = not (given.get("ceil_mode") or given.get("divisor_override"))
    is_fixed = not any(map(is_variable, op.node.all_input_nodes[1:]))
    if op.kind.startswith("avg") and is_plain and is_fixed:
        taps, pads = (_each_axis(op, name, count) for name in ("kernel_size", "padding"))
        strides = _each_axis(op, "stride", count) if given["stride"] else taps
        window = taps, Geometry(strides, (1,) * count, pads, pads)
    return operators.pooling(head, count, window, is_max="max" in op.kind, counts_padding=counts)


def _reduce(op: Op) -> Node:
    if op.arguments.get("dtype") or "other" in op.arguments:
        raise NoRule
    listed = op.arguments.get("dim")
    axes = map(op.from_end, [listed] if isinstance(listed, int) else listed or range(op.rank))
    kind: Any = {"mean": "mean", "select": "mean", "sum": "sum"}.get(op.kind, "extreme")
    return operators.reduction(_values_only(op), axes, kind, keeps_axes=op.setting("keepdim"))


def _recurrent(op: Op) -> Node:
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


def _upsample(op: Op) -> Node:
    return Filter(*op.head, frozenset(range(2 - op.rank, 0)))


def _pad(op: Op) -> Node:
    amounts = op.arguments["pad"]
    padded = {-1 - i // 2: tuple(amounts[i : i + 2]) for i in range(0, len(amounts), 2)}
    is_constant = op.arguments.get("mode", "constant") == "constant"
    fill = (op.setting("value") or 0.0) if is_constant and any(amounts) else None
    return operators.padding(op.head, padded, fill)


def _permute(op: Op) -> Node:
    order = list(range(op.rank))
    if op.kind == "permute":
        order = [order[axis] for axis in op.setting("dims")]
    elif op.kind in ("t", "numpy_T"):
        order.reverse()
    elif op.kind in ("movedim", "moveaxis"):
        # NumPy does it to an array whose sizes are the numbers of its axes.
        moves = op.setting("source"), op.setting("destination")
        order = list(np.moveaxis(np.empty(order), *moves).shape)
    else:
        a, b = (-2, -1) if op.kind == "mT" else (op.constant(n, "axis") for n in op.node.args[1:])
        order[a], order[b] = order[b], order[a]
    return carriers.Transpose(*op.head, tuple(order))


def _reshape(op: Op) -> Node:
    if "dtype" in op.arguments:
        raise NoRule
    return PLAIN["reshape"](op)


def _pixel_shuffle(op: Op) -> Node:
    area = op.constant(op.node.args[1], "factor") ** 2
    return carriers.PixelShuffle(*op.head, area, to_space=op.kind == "pixel_shuffle")


def _cat(op: Op) -> Node:
    pieces = [op.input(piece) for piece in op.arguments["tensors"]]
    axis, rank = op.setting("dim"), len(op.y.shape or ())
    if any(len(piece.shape or ()) != rank for piece in pieces):
        raise NoRule
    op.precision  # noqa: B018 - pieces of different types are promoted
    return Join(op.name, op.kind, pieces, [op.y], axis % rank - rank)


def _split(op: Op) -> Node:
    return Join(op.name, op.kind, [op.x], op.pieces, op.from_end(op.setting("dim")), splits=True)


def _slice(op: Op) -> Node:
    bounds: list[Any] = [op.arguments[name] for name in ("start", "end", "step")]
    cut = slice(*bounds) if all(isinstance(bound, int | None) for bound in bounds) else None
    return operators.slicing(op.head, [(op.from_end(op.setting("dim")), cut)])


_TABLE: dict[str, Callable[[Op], Node]] = {
    "batch_norm instance_norm": _batch_norm,
    "layer_norm group_norm rms_norm native_layer_norm native_group_norm": _run_time_norm,
    "add sub rsub mul div": _arithmetic,
    "linear": _linear,
    "matmul mm addmm einsum": _product,
    "embedding": _embedding,
    _DEFORMABLE: _deformable,
    " ".join(RECURRENT): _recurrent,
    "convolution conv1d conv2d conv3d": _convolution,
    "conv_transpose1d conv_transpose2d conv_transpose3d": _convolution,
    "alias clone contiguous detach to type_as dropout feature_dropout": _copy,
    "relu leaky_relu prelu": PLAIN["rectifier"],
    "clamp clip hardtanh relu6": _clamp,
    "hardsigmoid": _hard_sigmoid,
    "avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d": _pool,
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": _pool,
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d": _pool,
    "mean sum amax amin max min select": _reduce,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _upsample,
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d": _upsample,
    "pad constant_pad_nd": _pad,
    "permute transpose swapaxes swapdims movedim moveaxis t mT numpy_T": _permute,
    "view _unsafe_view reshape reshape_as view_as flatten unflatten squeeze unsqueeze": _reshape,
    "pixel_shuffle pixel_unshuffle": _pixel_shuffle,
    "neg": PLAIN["negation"],
    "cat concat": _cat,
    "split split_with_sizes chunk": _split,
    "slice": _slice,
    _QUANTIZERS: PLAIN["quantizer"],
    "sym_size sym_numel": PLAIN["observer"],
}
RULES = {op: rule for ops, rule in _TABLE.items() for op in ops.split()}
