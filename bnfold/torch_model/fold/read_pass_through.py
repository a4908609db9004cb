"""Read the ATen operations that pass a change on."""

import math
from typing import Any

import numpy as np
from torch import fx

from bnfold.engine.ir.graph import Node, NoRule
from bnfold.engine.ops import operators, pass_through
from bnfold.engine.ops.linear import Geometry
from bnfold.engine.ops.operators import PLAIN
from bnfold.engine.ops.pass_through import Join
from bnfold.torch_model.fold.context import Op, is_variable
from bnfold.torch_model.trace.aliasing import op_name


def copy(op: Op) -> Node:
    source = op.node.all_input_nodes[0]
    old, new = source.meta["val"], op.node.meta["val"]
    if op.arguments.get("train") or (old.dtype != new.dtype and old.device != new.device):
        raise NoRule
    if old.dtype == new.dtype:
        return PLAIN["copy"](op) if old.device == new.device else pass_through.Filter(*op.head)
    return operators.cast(op.head, op.precision_of([source]), op.precision_of([op.node]))


def clamp(op: Op) -> Node:
    roles = ("min_val", "max_val") if op.kind == "hardtanh" else ("min", "max")
    low, high = (0, 6) if op.kind == "relu6" else map(op.setting, roles)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not all(isinstance(bound, int | float) for bound in (low, high)):
        raise NoRule
    return operators.clamp(op.head, low, high, lambda: op.precision)


def hard_sigmoid(op: Op) -> Node:
    return operators.hard_sigmoid(op.head, 1 / 6, 0.5, op.precision)


def _values_only(op: Op) -> operators.Head:
    """A maximum may come with its positions. A zero scale would move them, so none may be read."""
    if not isinstance(op.node.meta["val"], tuple | list):
        return op.head
    if any(user.users for user in op.node.users if user.args[1:] != (0,)):
        raise NoRule("second_output")
    return op.name, op.kind, [op.x], op.pieces[:1]


def pool(op: Op) -> Node:
    head, given = _values_only(op), op.arguments
    is_diluted = given.get("count_include_pad") and np.any(op.setting("padding"))
    counts = bool(is_diluted or given.get("divisor_override"))
    count = int(op.kind[-2])
    window = None
    is_plain = not (given.get("ceil_mode") or given.get("divisor_override"))
    is_fixed = not any(map(is_variable, op.node.all_input_nodes[1:]))
    if op.kind.startswith("avg") and is_plain and is_fixed:
        taps, pads = (op.each_axis(name, count) for name in ("kernel_size", "padding"))
        strides = op.each_axis("stride", count) if given["stride"] else taps
        window = taps, Geometry(strides, (1,) * count, pads, pads)
    return operators.pooling(head, count, window, is_max="max" in op.kind, counts_padding=counts)


def reduce(op: Op) -> Node:
    if op.arguments.get("dtype") or "other" in op.arguments:
        raise NoRule
    listed = op.arguments.get("dim")
    axes = map(op.from_end, [listed] if isinstance(listed, int) else listed or range(op.rank))
    kind: Any = {"mean": "mean", "select": "mean", "sum": "sum"}.get(op.kind, "extreme")
    return operators.reduction(_values_only(op), axes, kind, keeps_axes=op.setting("keepdim"))


def upsample(op: Op) -> Node:
    return operators.resampling(op.head, frozenset(range(2 - op.rank, 0)))


def index(op: Op) -> Node:
    if op.kind == "index_select":
        return operators.picking(op.head, op.from_end(op.setting("dim")))
    *whole, last = op.arguments["indices"]
    if any(whole) or last is None or last.meta["val"].dim() != 1:
        raise NoRule
    return operators.picking(op.head, op.from_end(len(whole)))


def scatter(op: Op) -> Node:
    """A sum at given positions, into zeros."""
    zeros, source = op.node.args[0], op.input(op.node.args[3])
    assert isinstance(zeros, fx.Node)
    is_fresh = op_name(zeros) in ("zeros", "zeros_like", "new_zeros") and len(zeros.users) == 1
    if not is_fresh or op.arguments.get("reduce", "sum") not in ("sum", "mean"):
        raise NoRule
    axis = op.setting("dim")
    head = op.name, op.kind, [source], [op.y]
    return operators.scattered_sum(head, axis if axis < 0 else axis - len(source.shape or ()))


def pad(op: Op) -> Node:
    amounts = op.arguments["pad"]
    padded = {-1 - i // 2: tuple(amounts[i : i + 2]) for i in range(0, len(amounts), 2)}
    is_constant = op.arguments.get("mode", "constant") == "constant"
    fill = (op.setting("value") or 0.0) if is_constant and any(amounts) else None
    return operators.padding(op.head, padded, fill)


def permute(op: Op) -> Node:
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
    return pass_through.Transpose(*op.head, tuple(order))


def reshape(op: Op) -> Node:
    if "dtype" in op.arguments:
        raise NoRule
    return PLAIN["reshape"](op)


def pixel_shuffle(op: Op) -> Node:
    area = op.constant(op.node.args[1], "factor") ** 2
    return pass_through.PixelShuffle(*op.head, area, to_space=op.kind == "pixel_shuffle")


def cat(op: Op) -> Node:
    pieces = [op.input(piece) for piece in op.arguments["tensors"]]
    axis, rank = op.setting("dim"), len(op.y.shape or ())
    if any(len(piece.shape or ()) != rank for piece in pieces):
        raise NoRule
    # Pieces of different types are promoted, for which there is no rule.
    op.precision_of([op.node, *op.arguments["tensors"]])
    return Join(op.name, op.kind, pieces, [op.y], axis % rank - rank)


def split(op: Op) -> Node:
    return Join(op.name, op.kind, [op.x], op.pieces, op.from_end(op.setting("dim")), splits=True)


def slice_(op: Op) -> Node:
    bounds: list[Any] = [op.arguments[name] for name in ("start", "end", "step")]
    cut = slice(*bounds) if all(isinstance(bound, int | None) for bound in bounds) else None
    return operators.slicing(op.head, [(op.from_end(op.setting("dim")), cut)])
