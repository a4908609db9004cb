"""Which in-place operations can be read as ordinary ones.

`y = relu_(x)` is `y = relu(x)` if nothing looks at x's memory again, other than through y.
"""

import operator
from collections import defaultdict
from collections.abc import Collection

from torch import fx

from bnfold.torch_model.compat.internals import OpOverload, schema

# In eval mode these return their input, though their schemas do not say so.
_SILENT_VIEWS = frozenset(
    ["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "type_as", "einsum"]
)


def op_name(node: fx.Node) -> str:
    """`relu` for `aten.relu.default` and `aten.relu_.default` alike."""
    if isinstance(node.target, OpOverload) and node.target.namespace == "aten":
        return node.target.overloadpacket.__name__.removesuffix("_")
    return getattr(node.target, "__name__", str(node.target)) + "()"


def written_by(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, OpOverload):
        return []
    written: list[fx.Node] = []
    for index, argument in enumerate(schema(node.target).arguments):
        if argument.alias_info and argument.alias_info.is_write:
            given = node.args[index] if index < len(node.args) else node.kwargs.get(argument.name)
            fx.map_arg(given, written.append)
    return written


class Memory:
    """Groups of nodes that may share memory. `copies` are treated as returning their input."""

    def __init__(self, graph: fx.Graph, copies: Collection[fx.Node] = ()) -> None:
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._root: dict[fx.Node, fx.Node] = {}
        self._groups: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            base = _tensor_operand(node) if node in copies else _base(node)
            self._root[node] = self._root[base] if base else node
            self._groups[self._root[node]].append(node)
        self.writes = [(node, target) for node in graph.nodes for target in written_by(node)]

    def group(self, node: fx.Node) -> list[fx.Node]:
        return self._groups[self._root[node]]

    def is_seen_after(self, value: fx.Node, moment: fx.Node) -> bool:
        """Something that shared memory with `value` before `moment` is still used after it."""
        now = self._position[moment]
        earlier = [node for node in self.group(value) if self._position[node] < now]
        users = (user for node in earlier for user in node.users if op_name(user) != "sym_size")
        is_callers = self._root[value].op in ("placeholder", "get_attr")
        return is_callers or any(self._position[user] > now for user in users)

    def is_written_after(self, value: fx.Node, moment: fx.Node) -> bool:
        return any(
            self._root[target] is self._root[value]
            and self._position[node] > self._position[moment]
            for node, target in self.writes
        )

    def visible_writes(self) -> dict[fx.Node, fx.Node]:
        """The in-place operations that are not ordinary ones, with what they write to."""
        return {node: target for node, target in self.writes if self.is_seen_after(target, node)}


def _base(node: fx.Node) -> fx.Node | None:
    if written := written_by(node):
        return written[0]
    is_view = isinstance(node.target, OpOverload) and any(
        result.alias_info for result in schema(node.target).returns
    )
    if is_view or node.target is operator.getitem or op_name(node) in _SILENT_VIEWS:
        return next(iter(node.all_input_nodes), None)
    return None


def _tensor_operand(node: fx.Node) -> fx.Node:
    return next(other for other in node.all_input_nodes if not other.meta.get("is_constant"))
