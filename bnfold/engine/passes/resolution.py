"""Move a pointwise layer to the side of a Resize or an average pooling that has fewer pixels.

The layer mixes the channels of each pixel, and the other averages the pixels of each channel, so
the two commute. Over a Concat, the layer is the sum of one layer for each piece.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from bnfold.engine.ir.graph import Graph, Node, Value, remove
from bnfold.engine.ops.kernels import Kernel, as_layer, pointwise_kernel_of
from bnfold.engine.ops.pass_through import Filter, Join, SizedResize, Sum
from bnfold.options import FoldOptions

# A value that is resampled or added costs about this many multiplications, being bound by memory.
_PER_VALUE = 8
# A move has to leave no more than this share of the work.
_CLEARLY_LESS = 0.6


@dataclass(frozen=True)
class _Piece:
    """One operand of a Concat, from ahead of its Resize if that is to go after the layer."""

    x: Value
    channels: int
    resize: Filter | None = None
    # Its pixels, as a share of the layer's.
    share: float = 1


def move_pointwise_layers(graph: Graph, options: FoldOptions) -> bool:
    has_moved_back = graph.rewire(partial(_ahead_of_upsampling, graph))
    return graph.rewire(partial(_after_downsampling, graph)) or has_moved_back


def _after_downsampling(graph: Graph, pool: Node) -> Iterator[Node]:
    if not (isinstance(pool, Filter) and pool.is_resampling and pool.inputs[0].is_private):
        return
    (between,), (y,) = pool.inputs, pool.outputs
    layer = between.producer
    if not (layer and (kernel := pointwise_kernel_of(layer)) and _spares(pool, kernel.axis)):
        return
    share = _pixel_ratio(graph, [y], [between], kernel.axis)
    before = kernel.merged_work + _PER_VALUE * kernel.outs
    if (
        share is None
        or share * kernel.merged_work + _PER_VALUE * kernel.ins > _CLEARLY_LESS * before
    ):
        return
    pooled = _with_channels(y, kernel.axis, kernel.ins)
    if moved := as_layer(kernel, pooled, y, keeps_weight=True):
        remove(layer)
        remove(pool)
        yield _copy(pool, layer.inputs[0], pooled)
        yield moved


def _ahead_of_upsampling(graph: Graph, layer: Node) -> Iterator[Node]:
    kernel = pointwise_kernel_of(layer)
    if not kernel or not (x := layer.inputs[0]).is_private:
        return
    join = x.producer
    if not (
        isinstance(join, Join) and not (join.splits or join.locked) and join.axis == kernel.axis
    ):
        join = None
    values = join.inputs if join else [x]
    pieces = [_piece(graph, value, [*values, x, *layer.outputs], kernel.axis) for value in values]
    if not any(piece.resize for piece in pieces) or sum(p.channels for p in pieces) != kernel.ins:
        return
    if not all(piece.channels for piece in pieces) or not _pays(pieces, kernel):
        return
    if nodes := _sum_of_pieces(pieces, kernel, layer.outputs[0]):
        for old in filter(None, [layer, join, *(piece.resize for piece in pieces)]):
            remove(old)
        yield from nodes


def _piece(graph: Graph, value: Value, alike: list[Value], axis: int) -> _Piece:
    """`alike` are tensors with its pixels, of which one may have known sizes."""
    resize, channels = value.producer, value.dim(axis)
    if isinstance(resize, Filter) and resize.is_resampling and not resize.locked:
        (x,) = resize.inputs
        if value.is_private and axis not in resize.axes and isinstance(own := x.dim(axis), int):
            share = _pixel_ratio(graph, [x], alike, axis)
            keeps_channels = channels == own or not isinstance(channels, int)
            if share is not None and share <= 1 and keeps_channels:
                return _Piece(x, own, resize, share)
    return _Piece(value, channels if isinstance(channels, int) else 0)


def _pays(pieces: list[_Piece], kernel: Kernel) -> bool:
    resized = [piece for piece in pieces if piece.resize]
    before = kernel.merged_work + _PER_VALUE * sum(piece.channels for piece in resized)
    after = sum(piece.share * piece.channels for piece in pieces) * kernel.outs
    after += _PER_VALUE * kernel.outs * (len(resized) + len(pieces) - 1)
    return after <= _CLEARLY_LESS * before


def _sum_of_pieces(pieces: list[_Piece], kernel: Kernel, y: Value) -> list[Node] | None:
    nodes: list[Node] = []
    terms = (
        [y] if len(pieces) == 1 else [_with_channels(y, kernel.axis, kernel.outs) for _ in pieces]
    )
    starts = accumulate((piece.channels for piece in pieces), initial=0)
    for piece, start, term in zip(pieces, starts, terms, strict=False):
        mixed = _with_channels(piece.x, kernel.axis, kernel.outs) if piece.resize else term
        part = kernel.of_inputs(start, piece.channels, with_bias=not start)
        if not (layer := as_layer(part, piece.x, mixed, keeps_weight=True)):
            return None
        nodes += [layer, _copy(piece.resize, mixed, term)] if piece.resize else [layer]
    if len(terms) > 1:
        nodes.append(
            Sum(kernel.layers[0].name, "Add", terms, [y], [1] * len(terms), rewritten=True)
        )
    return nodes


def _spares(node: Filter, axis: int) -> bool:
    """It leaves the channels alone."""
    before, after = (value.dim(axis) for value in node.ports)
    return axis not in node.axes and (before == after or not isinstance(node, SizedResize))


def _pixel_ratio(graph: Graph, these: list[Value], those: list[Value], axis: int) -> float | None:
    """By the first of each whose sizes are known, or else known for an ordinary input."""
    for shape_of in (lambda v: v.shape), (lambda v: graph.usual_shape(v.name)):
        ours, theirs = (_pixels(map(shape_of, values), axis) for values in (these, those))
        if ours and theirs:
            return ours / theirs
    return None


def _pixels(shapes: Iterator[tuple[object, ...] | None], axis: int) -> int:
    for shape in filter(None, shapes):
        sides = [size for size in shape[axis + 1 :] if isinstance(size, int)]
        if len(sides) == -1 - axis:
            return math.prod(sides)
    return 0


def _with_channels(like: Value, axis: int, channels: int) -> Value:
    shape = like.shape and (*like.shape[:axis], channels, *like.shape[axis + 1 :])
    return Value(like.name, shape, altered=True)


def _copy(node: Filter, x: Value, y: Value) -> Filter:
    template = node.sources[0] if node.sources else node.template
    return replace(
        node, inputs=[x], outputs=[y], sources=[], template=template, removed=False, rewritten=True
    )
