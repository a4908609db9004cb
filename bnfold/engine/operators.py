"""What each kind of operator does to channels, said once. Both readers build their nodes here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from bnfold.engine import carriers
from bnfold.engine.affine import Affine, Map, Origin, Statistics
from bnfold.engine.carriers import Filter
from bnfold.engine.change import ONE, Array, along, compact, varying_axes
from bnfold.engine.graph import Node, NoRule, Observer, Value
from bnfold.engine.kernels import padding_of
from bnfold.engine.linear import Absorbed, Geometry, Layout, Linear, Weight
from bnfold.engine.precision import Precision
from bnfold.engine.reasons import Cause
from bnfold.errors import InputError
from bnfold.report import Kind

# A node's name, its operator, and the tensors that it reads and writes.
Head = tuple[str, str, list[Value], list[Value]]


class Site(Protocol):
    """A node of either format, as far as the simplest rules need to know it."""

    @property
    def head(self) -> Head: ...


def _quantizer(op: Site) -> Node:
    raise NoRule("quantized", "tensor")


# Rules that need nothing but a node's tensors, for both readers' tables.
PLAIN: dict[str, Callable[[Site], Node]] = {
    "copy": lambda op: Filter(*op.head),
    "rectifier": lambda op: Filter(*op.head, compares=True, no_shift=Cause("not_linear")),
    "negation": lambda op: carriers.Sum(*op.head, [-1]),
    "reshape": lambda op: carriers.Reshape(*op.head),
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
    scale, statistics = gamma / deviation, Statistics(mean, deviation, epsilon, channels, axis)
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
    constant, y.shape = compact(constant), x.shape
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
        return carriers.Product(*head)
    return carriers.Sum(*head, [1, -1] if kind == "Sub" else [1] * len(head[2]))


def convolution(
    head: Head, weight: Weight, bias: Array, precision: Precision, geometry: Geometry | None
) -> Linear:
    """`geometry` is None where it depends on run-time sizes, or the layer is transposed."""
    layer = Linear(*head, weight, precision, 1 - len(weight.shape), Absorbed(bias))
    is_transposed = weight.layout is Layout.IN_OUT
    layer.no_input_shift = Cause("uneven_shift") if is_transposed else padding_of(geometry)
    # Quantized kernels cannot be added up.
    layer.geometry = None if weight.grid else geometry
    return layer


def recurrent(head: Head, weight: Weight, bias: Array, precision: Precision) -> Linear:
    """The input weights of all gates and directions are one matrix."""
    return Linear(*head, weight, precision, -1, Absorbed(bias), is_recurrent=True)


def pooling(head: Head, axis_count: int, *, is_max: bool, counts_padding: bool) -> Node:
    no_shift = Cause("counts_padding") if counts_padding else None
    return Filter(*head, frozenset(range(-axis_count, 0)), is_max, no_shift)


def reduction(
    head: Head, axes: Iterable[int], kind: Literal["mean", "sum", "extreme"], *, keeps_axes: bool
) -> Node:
    """Picking one position is a mean of one value."""
    rule = frozenset(axes), kind == "extreme", Cause("adds_up") if kind == "sum" else None
    if keeps_axes:
        return Filter(*head, *rule)
    return carriers.Reduction(*head, *rule, rank=len(head[2][0].shape or ()))


def padding(head: Head, axes: Iterable[int], fill: float | None) -> Node:
    """`fill` is None where the padding repeats the input's own values."""
    cause = None if fill is None else Cause("pads", f"{fill:g}" if fill else "zeros")
    return Filter(*head, frozenset(axes), no_shift=cause, no_scale=cause if fill else None)


def slicing(head: Head, cuts: Sequence[tuple[int, slice | None]]) -> Node:
    """For each axis, what is taken of it, or None if that is only known at run time."""
    sized = ((axis, cut, head[2][0].dim(axis)) for axis, cut in cuts)
    taken = {a: range(n)[cut] if cut and isinstance(n, int) else None for a, cut, n in sized}
    return carriers.Slice(*head, taken)
