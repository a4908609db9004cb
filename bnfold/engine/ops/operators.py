"""What each kind of operator does to channels, said once. Both readers build their nodes here."""

import math
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from bnfold.engine.ir.change import ONE, ZERO, Array, Shape, along, compact, varying_axes
from bnfold.engine.ir.graph import Node, NoRule, Observer, Value
from bnfold.engine.ir.precision import Precision
from bnfold.engine.ir.reasons import Cause
from bnfold.engine.ops import pass_through
from bnfold.engine.ops.activations import Activation, Clamp, Leaky, Relu
from bnfold.engine.ops.affine import Affine, Map, Origin, Statistics
from bnfold.engine.ops.casts import Cast
from bnfold.engine.ops.kernels import padding_of
from bnfold.engine.ops.linear import Absorbed, Geometry, Layout, Linear, Table, Weight, Window
from bnfold.engine.ops.pass_through import Filter
from bnfold.errors import InputError
from bnfold.report.entries import Kind

# A node's name, its operator, and the tensors that it reads and writes.
Head = tuple[str, str, list[Value], list[Value]]
# Exporters write this for a clamp without an upper bound.
_LARGEST_FLOAT32 = 3.4e38


class Site(Protocol):
    """A node of either format, as far as the simplest rules need to know it."""

    @property
    def head(self) -> Head: ...


def _input(head: Head) -> Value:
    _, _, inputs, _ = head
    return inputs[0]


def _quantizer(op: Site) -> Node:
    raise NoRule("quantized", "tensor")


# Rules that need nothing but a node's tensors, for both readers' tables.
PLAIN: dict[str, Callable[[Site], Node]] = {
    "copy": lambda op: pass_through.Copy(*op.head),
    "relu": lambda op: Relu(*op.head, compares=True, no_shift=Cause("not_linear")),
    "rectifier": lambda op: Filter(*op.head, compares=True, no_shift=Cause("not_linear")),
    "leaky": lambda op: Leaky(*op.head, compares=True, no_shift=Cause("not_linear")),
    "activation": lambda op: Activation(*op.head),
    "negation": lambda op: pass_through.Sum(*op.head, [-1]),
    "reshape": lambda op: pass_through.Reshape(*op.head),
    "observer": lambda op: Observer(*op.head),
    "quantizer": _quantizer,
}


@dataclass(eq=False)
class Unfoldable(Node):
    """A normalization that is no affine map, or whose numbers the reader could not get."""

    kind: Kind
    reason: Cause


def run_time_norm(name: str, op: str, outputs: list[Value]) -> Node:
    return Unfoldable(name, op, [], outputs, "run_time_norm", Cause("run_time_norm", op))


def norm_parameters(
    head: Head, gamma: Weight, beta: Array, precision: Precision, axis: int
) -> Linear:
    """The scale and the bias that a run-time normalization ends with, as a depthwise layer."""
    count = math.prod(gamma.shape)
    if count < 2 or beta.size not in (1, count):
        raise NoRule("unsupported", "gamma")
    weight = replace(gamma, shape=(count, 1), groups=count)
    return Linear(*_with_hidden_input(head), weight, precision, axis, Absorbed(beta.reshape(-1)))


def embedding(head: Head, table: Weight, precision: Precision) -> Linear:
    if len(table.shape) != 2:
        raise NoRule("unsupported", "table")
    weight = replace(table, layout=Layout.IN_OUT)
    return Table(*_with_hidden_input(head), weight, precision, -1, Absorbed())


def _with_hidden_input(head: Head) -> Head:
    """The layer is linear in a tensor inside the operator, which no change can reach."""
    name, op, _, outputs = head
    return name, op, [Value("")], outputs


def clamp(head: Head, low: float, high: float, precision: Callable[[], Precision]) -> Node:
    """A ReLU in disguise passes a change whatever its type, which need not be known."""
    if low == 0 and high >= _LARGEST_FLOAT32:
        return Relu(*head, compares=True, no_shift=Cause("not_linear"))
    if not low < high < math.inf:
        raise NoRule
    return Clamp(*head, low, high, precision())


def hard_sigmoid(head: Head, slope: float, middle: float, precision: Precision) -> Node:
    return Clamp(*head, 0.0, 1.0, precision, Map(np.array(slope), np.array(middle)))


def cast(head: Head, source: Precision, target: Precision) -> Node:
    return Cast(*head, source=source, target=target)


def batch_norm(head: Head, parameters: list[Array], epsilon: float, precision: Precision) -> Node:
    """`scale = gamma / sqrt(var + epsilon)` and `shift = beta - scale * mean`, along axis 1."""
    name, _, (x,), (y,) = head
    assert x.shape is not None
    axis, channels = 1 - len(x.shape), parameters[0].size
    x.learn_dim(axis, channels)
    y.shape = x.shape
    for label, array in zip(("gamma", "beta", "mean", "variance"), parameters, strict=True):
        if array.size != x.dim(axis):
            raise InputError(
                f"BN {name}: its {label} has length {array.size}, "
                f"but its input has {x.dim(axis)} channels"
            )
        if not np.isfinite(array).all():
            raise InputError(f"BN {name}: its {label} is not finite")
    gamma, beta, mean, variance = (along(axis, array) for array in parameters)
    if not (variance + epsilon > 0).all():
        raise InputError(f"BN {name}: its variance plus epsilon is not positive")
    deviation = np.sqrt(variance + epsilon)
    scale = gamma / deviation
    statistics = Statistics(mean, deviation, epsilon, channels, axis)
    state = Map(compact(scale), compact(beta - scale * mean), statistics)
    return Affine(*head, state, precision, [Origin(name, "batch_norm")])


def with_constant(
    head: Head, kind: str, constant: Array, precision: Precision, first: bool
) -> Node:
    """Mul, Div, Add or Sub of a tensor and a constant, which may be the `first` operand."""
    name, _, (x,), (y,) = head
    axes = varying_axes(constant)
    fits = constant.ndim <= len(x.shape or ()) and all(x.dim(a) == constant.shape[a] for a in axes)
    is_usable = np.isfinite(constant).all() and (kind != "Div" or (constant.all() and not first))
    if len(axes) > 1 or not (fits and constant.size and is_usable):
        raise NoRule("not_per_channel")
    constant = compact(constant)
    y.shape = x.shape
    if kind in ("Mul", "Div"):
        state = Map(scale=constant if kind == "Mul" else compact(1 / constant))
    elif kind == "Sub" and first:
        state = Map(-ONE, constant)
    else:
        state = Map(shift=constant if kind == "Add" else np.asarray(-constant))
    return Affine(*head, state, precision, [Origin(name, "arithmetic")])


def of_tensors(head: Head, kind: str) -> Node:
    """Add, Sum, Sub, Mul or Div of run-time tensors."""
    if kind == "Div":
        raise NoRule
    if kind == "Mul":
        return pass_through.Product(*head)
    return pass_through.Sum(*head, [1, -1] if kind == "Sub" else [1] * len(head[2]))


def convolution(
    head: Head, weight: Weight, bias: Array, precision: Precision, geometry: Geometry | None
) -> Linear:
    """`geometry` is None where it depends on run-time sizes, or the layer is transposed."""
    layer = Linear(*head, weight, precision, 1 - len(weight.shape), Absorbed(bias))
    is_transposed = weight.layout is Layout.IN_OUT
    layer.no_input_shift = Cause("uneven_shift") if is_transposed else padding_of(geometry)
    # Quantized kernels cannot be added up.
    layer.geometry = None if weight.quantization else geometry
    return layer


def dense(
    head: Head,
    weight: Weight,
    bias: Array,
    precision: Precision,
    gain: float = 1,
    input_axis: int = -1,
) -> Linear:
    """`gain * W x + bias`, along the last axis of the output."""
    layer = Linear(*head, weight, precision, -1, Absorbed(out_scale=ZERO + gain), input_axis)
    if varying_axes(bias) <= {-1}:
        layer.state = replace(layer.state, bias=bias.reshape(-1))
        layer.geometry = None if weight.quantization or input_axis != -1 else Geometry.plain(0)
    elif gain:
        layer.row_bias = bias / gain
    else:
        raise NoRule("unsupported", "bias")
    return layer


def product_from_the_left(head: Head, weight: Weight, precision: Precision) -> Linear:
    if len(_input(head).shape or ()) < 2:
        raise NoRule("unknown", "input's rank")
    return Linear(*head, weight, precision, -2, Absorbed(), bias_costs_a_node=True)


def contraction(
    head: Head, equation: str, weight_at: int, matrix: Weight, precision: Precision
) -> Linear:
    """An einsum in which a matrix turns one axis into another, and all other axes only move."""
    x, labels, y = _spelled_out(equation, weight_at, _input(head).shape)
    old, new = set(x) - set(y), set(y) - set(x)
    is_unique = len(set(x)) == len(x) == len(y) == len(set(y))
    if not (is_unique and len(old) == 1 and set(labels) == old | new and len(matrix.shape) == 2):
        raise NoRule("unsupported", "equation")
    weight = replace(matrix, layout=Layout.IN_OUT if labels[0] in old else Layout.OUT_IN)
    (ins,), (outs,) = old, new
    input_axis, axis = x.index(ins) - len(x), y.index(outs) - len(y)
    size = _input(head).dim(input_axis)
    if size != weight.in_channels and 1 in (size, weight.in_channels):
        raise NoRule("broadcasts")
    is_pointwise = x.index(ins) == 1 and len(x) <= 5 and precision.dtype != np.float64
    if x.replace(ins, outs) != y or not (axis == -1 or is_pointwise):
        return Linear(
            *head, weight, precision, axis, Absorbed(), input_axis, bias_costs_a_node=True
        )
    # An einsum has no bias, but the convolution or dense layer that computes the same has one.
    geometry = Geometry.plain(-1 - axis)
    plain = Weight(
        lambda: np.ascontiguousarray(weight.view(weight.load())),
        (weight.out_channels, weight.in_channels, *geometry.strides),
    )
    return Linear(*head, plain, precision, axis, Absorbed(), geometry=geometry, is_rebuilt=True)


def _spelled_out(equation: str, weight_at: int, shape: Shape | None) -> tuple[str, str, str]:
    """The labels of the input, the weight and the output, with digits for an ellipsis."""
    left, arrow, y = equation.replace(" ", "").partition("->")
    operands = left.split(",")
    labels, x = operands[weight_at], operands[1 - weight_at]
    if not arrow:
        y = "".join(sorted(c for c in left if left.count(c) == 1 and c != ","))
        if "..." in x:
            y = f"...{y}"
    if "..." in x and shape is None:
        raise NoRule("unknown", "input's rank")
    digits = string.digits[: len(shape or ()) - len(x) + 3]
    return x.replace("...", digits), labels, y.replace("...", digits)


def recurrent(head: Head, weight: Weight, bias: Array, precision: Precision) -> Linear:
    """The input weights of all gates and directions are one matrix."""
    return Linear(*head, weight, precision, -1, Absorbed(bias), is_recurrent=True)


def pooling(
    head: Head, axis_count: int, window: Window | None, *, is_max: bool, counts_padding: bool
) -> Node:
    """`window` is None unless every output is taken over the same number of taps."""
    no_shift = Cause("counts_padding") if counts_padding else None
    if is_max or (window and window[1].is_padded and not counts_padding):
        window = None
    node = Filter(*head, frozenset(range(-axis_count, 0)), is_max, no_shift, window=window)
    node.is_resampling = not (is_max or counts_padding)
    return node


def reduction(
    head: Head, axes: Iterable[int], kind: Literal["mean", "sum", "extreme"], *, keeps_axes: bool
) -> Node:
    """Picking one position is a mean of one value."""
    reduced, compares = frozenset(axes), kind == "extreme"
    no_shift = Cause("adds_up") if kind == "sum" else None
    if keeps_axes:
        return Filter(*head, reduced, compares, no_shift)
    return pass_through.Reduction(
        *head, reduced, compares, no_shift, rank=len(_input(head).shape or ())
    )


def picking(head: Head, axis: int) -> Node:
    """Some positions along an axis, by an index that keeps the rank."""
    return Filter(*head, frozenset([axis]))


def scattered_sum(head: Head, axis: int) -> Node:
    """Its input is added into zeros, at positions along an axis: a sum over neighbours."""
    return Filter(*head, frozenset([axis]), no_shift=Cause("adds_up"))


def resampling(head: Head, axes: frozenset[int]) -> Node:
    """A Resize: each result is a weighted mean of some pixels of its own channel."""
    return Filter(*head, axes, is_resampling=True)


def padding(head: Head, amounts: Mapping[int, tuple[Any, Any]], fill: float | None) -> Node:
    """For each axis, how much goes before and after. `fill` is None if the input's values do."""
    cause = None if fill is None else Cause("pads", f"{fill:g}" if fill else "zeros")
    axes = frozenset(axis for axis, sides in amounts.items() if sides != (0, 0))
    node = Filter(*head, axes, no_shift=cause, no_scale=cause if fill else None)
    spatial = range(2 - len(_input(head).shape or ()), 0)
    before, after = (tuple(amounts.get(a, (0, 0))[side] for a in spatial) for side in (0, 1))
    is_known = all(isinstance(n, int) and n >= 0 for n in before + after)
    if fill == 0 and spatial and axes <= set(spatial) and is_known:
        geometry = replace(Geometry.plain(len(spatial)), pads_before=before, pads_after=after)
        node.window = geometry.strides, geometry
    return node


def slicing(head: Head, cuts: Sequence[tuple[int, slice | None]]) -> Node:
    """For each axis, what is taken of it, or None if that is only known at run time."""
    sized = ((axis, cut, _input(head).dim(axis)) for axis, cut in cuts)
    taken = {a: range(n)[cut] if cut and isinstance(n, int) else None for a, cut, n in sized}
    return pass_through.Slice(*head, taken)
