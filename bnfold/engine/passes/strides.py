"""Move a stride upstream, so that the pixels which it skips are never computed.

A pointwise layer with a stride reads every n-th pixel. Elementwise nodes commute with that, and a
convolution that has the stride itself computes just those pixels, whatever the input's size is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from bnfold.engine.ir.graph import Graph, Node, Value, remove
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.kernels import Kernel, in_place_of, kernel_of
from bnfold.engine.ops.linear import Linear
from bnfold.engine.ops.pass_through import Subsample, Sum
from bnfold.options import FoldOptions


@dataclass
class _Upstream:
    """All that is computed for nothing but the strided layers."""

    values: list[Value] = field(default_factory=list)
    layers: list[Kernel] = field(default_factory=list)
    # What others read too, and the sum that will read a subsampled copy of it.
    shared: list[tuple[Value, Sum]] = field(default_factory=list)


def move_strides(graph: Graph, options: FoldOptions) -> bool:
    for x in dict.fromkeys(layer.inputs[0] for layer in graph.remaining(Linear)):
        kernels = list(filter(None, map(_strided_pointwise, x.readers)))
        are_alike = len({kernel.geometry.strides for kernel in kernels}) == 1
        if are_alike and len(kernels) == len(x.readers) and (new := _moved(x, kernels)):
            graph.insert(new)
            return True
    return False


def _strided_pointwise(node: Node) -> Kernel | None:
    kernel = _own_kernel(node)
    is_strided = kernel and any(stride > 1 for stride in kernel.geometry.strides)
    return (
        kernel
        if kernel and is_strided and {*kernel.taps} == {1} and not kernel.geometry.is_padded
        else None
    )


def _own_kernel(node: Node) -> Kernel | None:
    return kernel_of(node) if isinstance(node, Linear) and not node.weight.is_shared else None


def _moved(x: Value, readers: list[Kernel]) -> dict[Node, list[Node]]:
    """The new nodes, by the old node that they go ahead of."""
    strides = readers[0].geometry.strides
    found = _upstream(x, {kernel.layers[0] for kernel in readers}, len(strides))
    if not found or len(found.shared) > len(found.layers):
        return {}
    new: dict[Node, list[Node]] = {}
    changed = [(k, strides) for k in found.layers] + [(k, (1,) * len(strides)) for k in readers]
    for kernel, own in changed:
        (old,) = kernel.layers
        new[old] = [
            in_place_of(old, replace(kernel, geometry=replace(kernel.geometry, strides=own)))
        ]
        remove(old)
    for value, total in found.shared:
        small = Value(value.name, _subsampled(value, strides), altered=True)
        value.readers.remove(total)
        small.readers.append(total)
        total.inputs[total.inputs.index(value)], total.rewritten = small, True
        pool = Subsample(total.name, "MaxPool", [value], [small], strides, rewritten=True)
        new.setdefault(total, []).append(pool)
    for value in found.values:
        value.shape, value.altered = _subsampled(value, strides), True
    return new


def _upstream(x: Value, readers: set[Node], axis_count: int) -> _Upstream | None:
    found, inside, pending = _Upstream(), set(readers), [x]
    while value := next((v for v in pending if _can_shrink(v, inside, axis_count)), None):
        pending.remove(value)
        found.values.append(value)
        assert value.producer
        if kernel := _own_kernel(value.producer):
            found.layers.append(kernel)
        else:
            inside.add(value.producer)
            pending += [v for v in dict.fromkeys(value.producer.inputs) if v not in pending]
    for value in pending:
        if len(value.shape or ()) != axis_count + 2:
            return None
        for node in [] if _is_one_pixel(value) else _readers_among(value, inside):
            if not isinstance(node, Sum) or len(node.inputs) < 2:
                return None
            found.shared.append((value, node))
    return found if found.layers else None


def _readers_among(value: Value, nodes: set[Node]) -> Iterator[Node]:
    return (node for node in value.readers if node in nodes)


def _can_shrink(value: Value, inside: set[Node], axis_count: int) -> bool:
    node = value.producer
    if value.fixed or not node or node.locked or not inside.issuperset(value.readers):
        return False
    if len(value.shape or ()) != axis_count + 2 or _is_one_pixel(value):
        return False
    if kernel := _own_kernel(node):
        # Runtimes are slow at larger strides, and many cannot combine one with a dilation.
        return {*kernel.geometry.strides, *kernel.geometry.dilations} == {1}
    return node.is_elementwise or (
        isinstance(node, Affine) and node.state.axes <= {-1 - axis_count}
    )


def _is_one_pixel(value: Value) -> bool:
    return set((value.shape or ())[2:]) == {1}


def _subsampled(value: Value, strides: tuple[int, ...]) -> tuple[int | str | None, ...]:
    assert value.shape
    sides = zip(value.shape[2:], strides, strict=True)
    return *value.shape[:2], *(-(-n // step) if isinstance(n, int) else None for n, step in sides)
