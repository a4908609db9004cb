"""Apply changes to the view, in a way that can be taken back. Nothing here asks if they pay."""

from __future__ import annotations

from typing import Any

from bnfold.engine.ir.graph import Changes, Node, Value
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.linear import Linear

Absorber = Affine | Linear


def absorbers(changes: Changes, origin: Node | None) -> list[Absorber]:
    touched = dict.fromkeys(n for v in changes for n in [v.producer, *v.readers])
    return [n for n in touched if isinstance(n, Absorber) and n is not origin]


class Transaction:
    """What is applied in a `with` block stays, unless the block raises."""

    def __init__(self) -> None:
        self._earlier: dict[Absorber, tuple[Any, bool]] = {}
        self._altered: list[Value] = []
        # How many nodes the model has gained: affine ones, and biases that need their own.
        self.affine_growth = self.other_growth = 0

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            for node, (state, rewritten) in self._earlier.items():
                node.state, node.rewritten = state, rewritten
        else:
            for value in self._altered:
                value.altered = True

    def apply(self, changes: Changes, origin: Node | None = None) -> None:
        """Have all layers but `origin` absorb the changes, or raise Blocked."""
        for node in absorbers(changes, origin):
            self.update(node, node.absorbed(changes))
            node.check()
        self._altered += changes

    def update(self, node: Absorber, state: Any) -> None:
        if state is not node.state:
            self._earlier.setdefault(node, (node.state, node.rewritten))
            self._count(node, -1)
            node.state, node.rewritten = state, True
            self._count(node, +1)

    def _count(self, node: Absorber, sign: int) -> None:
        if isinstance(node, Linear):
            self.other_growth += sign * node.added_nodes
        elif not node.state.is_identity:
            self.affine_growth += sign * node.node_count
