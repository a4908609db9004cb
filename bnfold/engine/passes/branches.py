"""Merge the terms of a sum that are linear in one tensor into one layer, or one BN."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from bnfold.engine.ir.change import ONE, ZERO, Array, compact, varying_axes
from bnfold.engine.ir.graph import Blocked, Graph, Node, Value, connect, remove
from bnfold.engine.ops.affine import Affine, Map
from bnfold.engine.ops.kernels import Kernel, as_layer, composed, identity_like, kernel_of, summed
from bnfold.engine.ops.linear import Linear
from bnfold.engine.ops.pass_through import Sum
from bnfold.options import FoldOptions

# Real blocks nest two or three deep. The bound keeps long chains from costing quadratic time.
MAX_NESTING = 16


@dataclass
class Form:
    """`sum(branches)(source) + identity * source + constant`, and the nodes that compute it."""

    source: Value
    # Each is a kernel, and the factor on its output.
    branches: list[tuple[Kernel, Array]] = field(default_factory=list)
    identity: Array | None = None
    constant: Array = field(default_factory=lambda: ZERO)
    nodes: list[Node] = field(default_factory=list)

    def mapped(self, state: Map) -> Form:
        return Form(
            self.source,
            [(kernel, factor * state.scale) for kernel, factor in self.branches],
            None if self.identity is None else self.identity * state.scale,
            self.constant * state.scale + state.shift,
            self.nodes,
        )

    def __add__(self, other: Form) -> Form:
        identities = [form.identity for form in (self, other) if form.identity is not None]
        return Form(
            self.source,
            self.branches + other.branches,
            np.asarray(sum(identities)) if identities else None,
            self.constant + other.constant,
            self.nodes + other.nodes,
        )

    @property
    def axes(self) -> set[int]:
        arrays = [self.identity, self.constant, *(factor for _, factor in self.branches)]
        varying = (varying_axes(array) for array in arrays if array is not None)
        return {kernel.axis for kernel, _ in self.branches}.union(*varying)

    def kernel(self) -> Kernel | None:
        """All of it as one, if it has a branch and its parts line up."""
        if not self.branches or len(self.axes) > 1:
            return None
        parts = self.branches.copy()
        if self.identity is not None:
            parts.append((identity_like(parts[0][0]), self.identity))
        total = summed([kernel.mapped(factor, ZERO) for kernel, factor in parts], self.source)
        return total and total.mapped(ONE, self.constant)


@dataclass(eq=False)
class Term:
    value: Value
    sign: int
    form: Form


def merge_branches(graph: Graph, options: FoldOptions) -> bool:
    return graph.rewire(_merge_terms)


def _merge_terms(node: Node) -> Iterator[Node]:
    if isinstance(node, Sum) and not _is_inner_sum(node.outputs[0]):
        while not node.removed and (replacement := _merge_once(node)):
            yield replacement


def _is_inner_sum(value: Value) -> bool:
    ends = value.producer, *value.readers
    return value.is_private and all(isinstance(n, Sum) and not n.locked for n in ends)


def _flatten(root: Sum) -> tuple[list[tuple[Value, int]], list[Node]]:
    """The operands of a tree of Add and Sub nodes with their signs, and its inner nodes."""
    operands: list[tuple[Value, int]] = []
    inner: list[Node] = []
    pending = list(zip(root.inputs, root.signs, strict=True))[::-1]
    while pending:
        value, sign = pending.pop()
        if isinstance(node := value.producer, Sum) and _is_inner_sum(value):
            inner.append(node)
            pending += [(x, sign * s) for x, s in zip(node.inputs, node.signs, strict=True)][::-1]
        else:
            operands.append((value, sign))
    return operands, inner


def _form(value: Value, depth: int = 0) -> Form:
    node = value.producer
    itself = Form(value, identity=ONE)
    if not node or node.locked or not value.is_private or depth > MAX_NESTING:
        return itself
    if last := kernel_of(node):
        inner = _form(node.inputs[0], depth + 1)
        is_sequence = len(inner.branches) == 1 and inner.identity is None
        if is_sequence and (first := inner.kernel()) and (sequence := composed(first, last)):
            return Form(inner.source, [(sequence, ONE)], nodes=[*inner.nodes, node])
        return Form(node.inputs[0], [(last, ONE)], nodes=[node])
    if isinstance(node, Affine) and not node.read_only:
        form = _form(node.inputs[0], depth + 1).mapped(node.state)
    elif isinstance(node, Sum):
        parts = [
            _signed(_form(x, depth + 1), s) for x, s in zip(node.inputs, node.signs, strict=True)
        ]
        if not _are_addable(parts):
            return itself
        form = sum(parts[1:], parts[0])
    else:
        return itself
    return replace(form, nodes=[*form.nodes, node])


def _signed(form: Form, sign: int) -> Form:
    return form if sign > 0 else form.mapped(Map(scale=-ONE))


def _are_addable(forms: list[Form]) -> bool:
    """They read one tensor and have as many channels, so that none is broadcast."""
    source = forms[0].source
    kernels = [kernel for form in forms for kernel, _ in form.branches]
    channels = {kernel.outs for kernel in kernels}
    if kernels and any(form.identity is not None for form in forms):
        channels.add(kernels[0].ins)
    return len(channels) <= 1 and all(form.source is source for form in forms)


def _merge_once(root: Sum) -> Affine | Linear | None:
    operands, inner = _flatten(root)
    terms = [Term(value, sign, _signed(_form(value), sign)) for value, sign in operands]
    by_source: dict[Value, list[Term]] = defaultdict(list)
    for term in terms:
        by_source[term.form.source].append(term)
    for siblings in by_source.values():
        for group in _groups(siblings):
            form = sum((term.form for term in group[1:]), group[0].form)
            if replacement := _replacement(form, root, group):
                rest = [term for term in terms if term not in group]
                _replace(root, inner, form, replacement, rest)
                return replacement
    return None


def _groups(siblings: list[Term]) -> list[list[Term]]:
    """Sets of terms worth merging: all of them, or else all that can join one of them."""
    if len(siblings) < 2:
        return []
    if _is_mergeable(siblings):
        return [siblings]
    groups = []
    for index, first in enumerate(siblings):
        group = [first]
        for other in siblings[index + 1 :]:
            if _is_mergeable([*group, other]):
                group.append(other)
        if len(group) > 1:
            groups.append(group)
    return groups


def _is_mergeable(terms: list[Term]) -> bool:
    if not _are_addable([term.form for term in terms]):
        return False
    form = sum((term.form for term in terms[1:]), terms[0].form)
    if not form.branches:
        return len(form.axes) <= 1
    # Pooling alone is faster as it is than as a convolution.
    kernel = form.kernel()
    return bool(kernel and kernel.layers and kernel.merged_work <= kernel.work)


def _replacement(form: Form, root: Sum, group: list[Term]) -> Affine | Linear | None:
    output = Value(root.outputs[0].name, group[0].value.shape, altered=True)
    if kernel := form.kernel():
        return as_layer(kernel, form.source, output)
    if not (affines := [node for node in form.nodes if isinstance(node, Affine)]):
        return None
    assert form.identity is not None
    direct = (n.state.statistics for n in affines if n.inputs[0] is form.source)
    state = Map(compact(form.identity), compact(form.constant), next(filter(None, direct), None))
    if len(state.axes) > 1 or state.node_count > sum(n.node_count for n in affines):
        return None
    first = affines[0]
    node = Affine(first.name, first.op, [form.source], [output], state, first.precision, [])
    try:
        node.check()
    except Blocked:
        return None
    node.rewritten = True
    return node


def _replace(
    root: Sum, inner: list[Node], form: Form, new: Affine | Linear, rest: list[Term]
) -> None:
    for node in [*inner, *form.nodes, root]:
        remove(node)
        if isinstance(node, Affine) and isinstance(new, Affine):
            new.origins, node.origins = new.origins + node.origins, []
    if rest:
        root.inputs = [new.outputs[0], *(term.value for term in rest)]
        root.signs = [1, *(term.sign for term in rest)]
        root.removed, root.rewritten = False, True
        connect(root)
    else:
        new.outputs = root.outputs.copy()
