"""What a fold does to a model, in terms that need no knowledge of how it was planned."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bnfold.engine.ir.change import Array, Component, per_channel
from bnfold.engine.ir.graph import Graph, Node, Value
from bnfold.engine.ops.activations import HardActivation
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.linear import Geometry, Linear
from bnfold.engine.ops.pass_through import Filter, Join, Subsample, Sum
from bnfold.engine.ops.quantization import Quantization


class TensorName(NamedTuple):
    name: str
    # Zero for a tensor of the original model. Any other needs a new name, made from `name`.
    version: int = 0


class Parameter(NamedTuple):
    """Computed on demand, so that a writer need hold only one at a time."""

    role: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    compute: Callable[[], NDArray[Any]]


class NewNode(NamedTuple):
    """A new node. Its first operand is the result of the one before."""

    op: Literal[
        "BatchNorm", "Conv", "Dense", "Mul", "Add", "Sub", "HardSigmoid", "HardSwish", "Identity",
        "Moved", "Concat", "Split", "Subsample",
    ]  # fmt: skip
    operands: tuple[TensorName | Parameter, ...] = ()
    epsilon: float = 0.0
    geometry: Geometry | None = None
    groups: int = 1
    # The node of the original model whose weight a new one is modelled on, or that has moved.
    template: Any = None
    slope: float = 0.0
    # Of its input, if that is known.
    rank: int | None = None
    # Those that a moved node now has.
    channels: int = 0
    # Of a Concat or a Split, and all results of that with their sizes.
    axis: int = 0
    pieces: tuple[tuple[TensorName, int], ...] = ()


class Rename(NamedTuple):
    old: str
    new: TensorName


class Remove(NamedTuple):
    sources: list[Any]


class Reweigh(NamedTuple):
    """A layer stays where it is, with other parameters."""

    name: str
    sources: list[Any]
    weight: Parameter
    bias: Parameter
    # Where its output has the channels.
    axis: int
    has_new_weight: bool
    has_bias: bool
    bias_needs_a_node: bool
    # For a quantized weight, what takes the place of `weight`.
    quantization: Quantization | None


class Replace(NamedTuple):
    """New nodes from `x` to `y` replace any sources, and go where `place` stood."""

    name: str
    sources: list[Any]
    place: Any
    x: TensorName
    y: TensorName
    nodes: list[NewNode]


Edit = Rename | Remove | Reweigh | Replace


def list_edits(graph: Graph) -> list[Edit]:
    """The renames, and then the other edits in running order."""
    versions: dict[Value, int] = {}

    def name_of(value: Value) -> TensorName:
        value = value.final
        version = versions.setdefault(value, len(versions) + 1) if value.altered else 0
        return TensorName(value.name, version)

    edits: list[Edit] = [
        Rename(name, name_of(value))
        for name, value in graph.values.items()
        if value.merged_into or (value.altered and value.producer and not value.producer.removed)
    ]
    for index, node in enumerate(graph.nodes):
        if node.removed:
            if node.sources:
                edits.append(Remove(node.sources))
        elif node.rewritten and isinstance(node, Linear) and not node.is_rebuilt:
            edits.append(_reweighed(node))
        elif node.rewritten:
            # A new node has no place of its own, and goes before the one that it replaces.
            later = (graph.nodes[at] for at in range(index, len(graph.nodes)))
            place = next(other.sources[-1] for other in later if other.sources)
            x, y = name_of(node.inputs[0]), name_of(node.outputs[0])
            edits.append(Replace(node.name, node.sources, place, x, y, _new_nodes(node, name_of)))
    return edits


def _weight_and_bias(layer: Linear) -> tuple[Parameter, Parameter]:
    weight, dtype = layer.weight, layer.precision.dtype
    return (
        Parameter("weight", weight.shape, dtype, layer.folded_weight),
        Parameter("bias", layer.bias.shape, dtype, layer.folded_bias),
    )


def _reweighed(layer: Linear) -> Reweigh:
    weight, bias = _weight_and_bias(layer)
    return Reweigh(
        name=layer.name,
        sources=layer.sources,
        weight=weight,
        bias=bias,
        axis=layer.axis,
        has_new_weight=layer.has_new_weight,
        has_bias=bool(layer.bias.any()),
        bias_needs_a_node=bool(layer.added_nodes),
        quantization=layer.folded_quantization() if layer.weight.quantization else None,
    )


def _plain_layer(layer: Linear) -> NewNode:
    """Its weight is `(out, in / groups, *kernel)`."""
    weight, bias = _weight_and_bias(layer)
    template = (layer.before_merging or layer).sources[0]
    if layer.axis < -1:
        return NewNode(
            "Conv",
            (weight, bias),
            geometry=layer.geometry,
            groups=layer.weight.groups,
            template=template,
        )
    operands = (weight, bias) if layer.bias.any() else (weight,)
    shape = layer.inputs[0].shape
    return NewNode("Dense", operands, template=template, rank=None if shape is None else len(shape))


def _join(node: Join, name_of: Callable[[Value], TensorName]) -> NewNode:
    # Old opsets take no axis that counts from the end.
    axis = node.axis + len(node.whole.shape or ())
    if not node.splits:
        return NewNode("Concat", tuple(map(name_of, node.inputs[1:])), axis=axis)
    sizes = np.diff(node.borders or ()).tolist()
    return NewNode(
        "Split", axis=axis, pieces=tuple(zip(map(name_of, node.outputs), sizes, strict=True))
    )


def _new_nodes(node: Node, name_of: Callable[[Value], TensorName]) -> list[NewNode]:
    if isinstance(node, Sum):
        operands = zip(node.inputs[1:], node.signs[1:], strict=True)
        return [NewNode("Add" if sign > 0 else "Sub", (name_of(x),)) for x, sign in operands]
    if isinstance(node, Join):
        return [_join(node, name_of)]
    if isinstance(node, Subsample):
        geometry = replace(Geometry.plain(len(node.strides)), strides=node.strides)
        return [NewNode("Subsample", geometry=geometry)]
    if isinstance(node, Linear):
        return [_plain_layer(node)]
    if isinstance(node, Filter) and node.template is not None:
        _, channels, *_ = node.outputs[0].shape or ()
        assert isinstance(channels, int)
        return [NewNode("Moved", template=node.template, channels=channels)]
    if isinstance(node, HardActivation):
        return [NewNode("HardSwish" if node.op == "HardSwish" else "HardSigmoid", slope=node.slope)]
    assert isinstance(node, Affine)
    state, precision = node.state, node.precision

    def stored(role: str, values: Array) -> Parameter:
        return Parameter(role, values.shape, precision.dtype, lambda: precision.round(values))

    if (known := state.statistics) and node.form == "conv":
        scale, shift = (per_channel(x, known.channels) for x in (state.scale, state.shift))
        geometry = Geometry.plain(-known.axis - 1)
        kernel = stored("weight", scale.reshape(-1, 1, *geometry.strides)), stored("bias", shift)
        return [NewNode("Conv", kernel, geometry=geometry, groups=known.channels)]
    if state.statistics and not node.form:
        parameters = map(
            stored, ("gamma", "beta", "mean", "variance"), state.batch_norm_parameters()
        )
        return [NewNode("BatchNorm", tuple(parameters), state.statistics.epsilon)]
    nodes = []
    if state.has(Component.SCALE):
        nodes.append(NewNode("Mul", (stored("scale", state.scale),)))
    if state.has(Component.SHIFT):
        nodes.append(NewNode("Add", (stored("shift", state.shift),)))
    return nodes or [NewNode("Identity")]
