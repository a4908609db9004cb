"""Read ATen operations as nodes of the engine's view."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import fx

from bnfold.engine import carriers
from bnfold.engine.affine import Affine, Origin, arithmetic_map, batch_norm_map
from bnfold.engine.carriers import Filter, Join, Product, Sum
from bnfold.engine.change import ZERO
from bnfold.engine.graph import Node, NoRule, Observer, Value
from bnfold.engine.kernels import padding_clause
from bnfold.engine.linear import Folded, Geometry, Layout, Linear, Weight
from bnfold.engine.outcome import RUN_TIME_STATISTICS, TRAINING_MODE, Unfoldable
from bnfold.engine.precision import PRECISIONS
from bnfold.torch_model.aliasing import op_name
from bnfold.torch_model.arrays import to_numpy
from bnfold.torch_model.context import Op, arguments, is_variable

NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def _batch_norm(op: Op) -> Node:
    given = op.arguments
    if given.get("use_input_stats"):
        return _run_time_norm(op)
    try:
        if given.get("training"):
            return Unfoldable(op.name, op.kind, [], [op.y], "batch_norm", TRAINING_MODE)
        shape = op.floats(given["running_mean"], "mean").shape
        starts = np.ones(shape), np.zeros(shape), None, None
        parameters = [
            start if given[role] is None and start is not None else op.floats(given[role], role)
            for role, start in zip(NORM_PARAMETERS, starts, strict=True)
        ]
        state = batch_norm_map(op.name, op.x, parameters, given["eps"])
        return Affine(*op.head, state, op.precision, [Origin(op.name, "batch_norm")])
    except NoRule as clause:
        return Unfoldable(op.name, op.kind, [], [op.y], "batch_norm", clause.as_sentence())


def _run_time_norm(op: Op) -> Node:
    reason = f"{op.kind}: {RUN_TIME_STATISTICS}"
    return Unfoldable(op.name, op.kind, [], [op.y], "run_time_norm", reason)


def _arithmetic(op: Op) -> Node:
    left, right = op.node.args[:2]
    if op.arguments.get("alpha", 1) != 1 or op.arguments.get("rounding_mode"):
        raise NoRule
    kind, precision = op.kind.removeprefix("r").title(), op.precision
    if op.kind == "rsub":
        left, right = right, left
    if is_variable(left) and is_variable(right):
        head = op.name, op.kind, [op.input(left), op.input(right)], [op.y]
        if kind == "Div":
            raise NoRule
        return Product(*head) if kind == "Mul" else Sum(*head, [1, -1 if kind == "Sub" else 1])
    x, constant = (left, right) if is_variable(left) else (right, left)
    value = op.input(x)
    state = arithmetic_map(kind, value, op.floats(constant, "constant"), constant_first=x is right)
    if not state:
        raise NoRule("which is no scale or shift for each channel")
    origins = [Origin(op.name, "arithmetic")]
    return Affine(op.name, op.kind, [value], [op.y], state, precision, origins)


def _layer(op: Op, layout: Layout) -> Linear:
    given = layer_arguments(op.node)
    op.x, op.precision  # noqa: B018 - these raise NoRule before any weight is computed
    if is_variable(given["weight"]):
        raise NoRule("whose weight is computed or changed at run time")
    shape = tuple(given["weight"].meta["val"].shape)
    if len(shape) < 2 or 0 in shape:
        raise NoRule("whose weight is not a matrix")
    program = op.scope.program
    weight = Weight(
        lambda: to_numpy(program.evaluate(given["weight"])), shape, layout, given.get("groups", 1)
    )
    bias = ZERO if given["bias"] is None else op.floats(given["bias"], "bias").reshape(-1)
    return Linear(*op.head, weight, op.precision, 1 - len(shape), Folded(bias))


def layer_arguments(node: fx.Node) -> dict[str, Any]:
    """The second operand of a plain product is its weight."""
    return {"weight": node.args[1], "bias": None} if is_matmul(node) else arguments(node)


def is_matmul(node: fx.Node) -> bool:
    return op_name(node) in ("matmul", "mm")


def _matmul(op: Op) -> Node:
    weight = layer_arguments(op.node)["weight"]
    if is_variable(weight) or weight.meta["val"].dim() != 2:
        raise NoRule
    return _layer(op, Layout.IN_OUT)


def _linear(op: Op) -> Node:
    return _layer(op, Layout.OUT_IN)


def _convolution(op: Op) -> Node:
    if "transpose" in op.kind or op.arguments.get("transposed"):
        layer = _layer(op, Layout.IN_OUT)
        layer.no_input_shift = "which would spread a shift unevenly"
        return layer
    layer = _layer(op, Layout.OUT_IN)
    kernel = layer.weight.shape[2:]

    def each_axis(name: str) -> tuple[int, ...]:
        return tuple(np.broadcast_to(op.setting(name), len(kernel)).tolist())

    if isinstance(mode := op.arguments["padding"], str):
        spans = zip(kernel, each_axis("dilation"), strict=True)
        totals = [(taps - 1) * step * (mode == "same") for taps, step in spans]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    else:
        before = after = each_axis("padding")
    layer.geometry = Geometry(each_axis("stride"), each_axis("dilation"), before, after)
    layer.no_input_shift = padding_clause(layer.geometry)
    return layer


def _copy(op: Op) -> Node:
    if (
        op.arguments.get("train")
        or op.node.meta["val"].dtype != op.node.all_input_nodes[0].meta["val"].dtype
    ):
        raise NoRule
    return Filter(*op.head)


def _relu(op: Op) -> Node:
    return carriers.rectifier(*op.head)


def _values_only(op: Op) -> tuple[str, str, list[Value], list[Value]]:
    """A maximum may come with its positions. A zero scale would move them, so none may be read."""
    if not isinstance(op.node.meta["val"], tuple | list):
        return op.head
    if any(user.users for user in op.node.users if user.args[1:] != (0,)):
        raise NoRule("which has a second output")
    return op.name, op.kind, [op.x], op.pieces[:1]


def _pool(op: Op) -> Node:
    count, given = int(op.kind[-2]), op.arguments
    node = Filter(*_values_only(op), frozenset(range(-count, 0)), compares="max" in op.kind)
    is_diluted = given.get("count_include_pad") and np.any(op.setting("padding"))
    if is_diluted or given.get("divisor_override"):
        node.no_shift = carriers.COUNTS_PADDING
    return node


def _reduce(op: Op) -> Node:
    if op.arguments.get("dtype") or "other" in op.arguments:
        raise NoRule
    listed = op.arguments.get("dim")
    axes = frozenset(
        map(op.from_end, [listed] if isinstance(listed, int) else listed or range(op.rank))
    )
    head, compares = _values_only(op), op.kind not in ("mean", "select", "sum")
    no_shift = carriers.ADDS_UP if op.kind == "sum" else None
    if op.arguments.get("keepdim"):
        return Filter(*head, axes, compares, no_shift)
    return carriers.Reduction(*head, axes, compares, no_shift, rank=op.rank)


def _recurrent(op: Op) -> Node:
    """The input weights of the first layer's gates and directions are one matrix."""
    if "input" not in op.arguments:
        raise NoRule("whose input is packed")
    weights, biases = (
        [op.constant(op.arguments["params"][at], "weight") for at in places]
        for places in input_parameters(op.arguments)
    )
    matrix = np.concatenate([to_numpy(weight) for weight in weights])
    bias = np.concatenate([op.floats(b, "bias") for b in biases]) if biases else ZERO
    weight, precision = Weight(lambda: matrix, matrix.shape), PRECISIONS[matrix.dtype.name]
    layer = Linear(*op.head, weight, precision, -1, Folded(bias))
    layer.no_output_change = "whose output is not linear"
    layer.no_bias = None if biases else "which has no bias"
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
    axes = frozenset(-1 - index // 2 for index, amount in enumerate(amounts) if amount != 0)
    is_constant = op.arguments.get("mode", "constant") == "constant"
    fill = (op.setting("value") or 0.0) if is_constant and axes else None
    return carriers.padding(*op.head, axes, fill)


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
    return carriers.Reshape(*op.head)


def _pixel_shuffle(op: Op) -> Node:
    area = op.constant(op.node.args[1], "factor") ** 2
    return carriers.PixelShuffle(*op.head, area, to_space=op.kind == "pixel_shuffle")


def _negation(op: Op) -> Node:
    return Sum(*op.head, [-1])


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
    axis = op.from_end(op.setting("dim"))
    bounds: list[Any] = [op.arguments[name] for name in ("start", "end", "step")]
    size = op.x.dim(axis)
    is_known = isinstance(size, int) and all(isinstance(b, int | None) for b in bounds)
    cut = range(size)[slice(*bounds)] if is_known and isinstance(size, int) else None
    return carriers.Slice(*op.head, {axis: cut})


def _observer(op: Op) -> Node:
    return Observer(*op.head)


_TABLE: dict[str, Callable[[Op], Node]] = {
    "batch_norm instance_norm": _batch_norm,
    "layer_norm group_norm rms_norm native_layer_norm native_group_norm": _run_time_norm,
    "add sub rsub mul div": _arithmetic,
    "linear": _linear,
    "matmul mm": _matmul,
    "lstm gru rnn_tanh rnn_relu": _recurrent,
    "convolution conv1d conv2d conv3d": _convolution,
    "conv_transpose1d conv_transpose2d conv_transpose3d": _convolution,
    "alias clone contiguous detach to type_as dropout feature_dropout": _copy,
    "relu leaky_relu prelu": _relu,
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
    "neg": _negation,
    "cat concat": _cat,
    "split split_with_sizes chunk": _split,
    "slice": _slice,
    "sym_size sym_numel": _observer,
}
RULES = {op: rule for ops, rule in _TABLE.items() for op in ops.split()}
