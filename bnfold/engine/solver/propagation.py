"""Work out everything else that has to change when one tensor does. Nothing is modified here."""

from collections import OrderedDict
from dataclasses import dataclass, field

from bnfold.engine.ir.change import Array, Component, combine, same, varying_axes
from bnfold.engine.ir.graph import Alternative, Barrier, Blocked, Changes, Node, Value
from bnfold.engine.ops.pass_through import Join
from bnfold.engine.solver.barriers import Barriers

# Choices at Add nodes multiply, so the search gives up after this many wrong turns.
MAX_DEAD_ENDS = 200


class TooFar(Exception):
    """The change reaches more nodes than the caller wanted to visit."""


@dataclass
class _Choice:
    node: Node
    untried: list[Alternative]
    trail_length: int
    postponed: list[Node]


@dataclass
class Propagation:
    """A depth-first search for changes that satisfy every node but `origin`."""

    origin: Node
    component: Component
    barriers: Barriers
    max_visits: int | None = None
    _queue: OrderedDict[Node, None] = field(default_factory=OrderedDict)
    _postponed: list[Node] = field(default_factory=list)
    _trail: list[tuple[Value, Array | None]] = field(default_factory=list)
    _choices: list[_Choice] = field(default_factory=list)
    _visits: int = 0

    def run(self, start: Value, change: Array) -> Changes:
        """Return all the changes that go with this one, or raise the first obstacle met."""
        self._changes = Changes(self.component)
        node, alternative = self.origin, [(start, change)]
        first: Blocked | None = None
        for _ in range(MAX_DEAD_ENDS):
            try:
                self._apply(node, alternative)
                self._settle()
                return self._changes
            except Blocked as obstacle:
                if isinstance(obstacle, Barrier):
                    self.barriers.learn(self.component, obstacle)
                first = first or obstacle
            if not self._choices:
                break
            node, alternative = self._backtrack()
        assert first
        raise first

    def _settle(self) -> None:
        while self._queue or self._postponed:
            # A choice waits until all forced changes are known, since they may decide it.
            may_choose = not self._queue
            node = self._postponed.pop() if may_choose else self._queue.popitem(last=False)[0]
            self._visits += 1
            if self.max_visits and self._visits > self.max_visits:
                raise TooFar
            if node.locked:
                raise node.barrier(self._changes, node.locked)
            try:
                alternatives = node.alternatives(self._changes)
            except ValueError:
                # Where a size is not known, this only shows as arrays that do not broadcast.
                raise node.blocked("broadcasts") from None
            if len(alternatives) > 1:
                if not may_choose:
                    self._postponed.append(node)
                    continue
                self._choices.append(
                    _Choice(node, alternatives[1:], len(self._trail), self._postponed.copy())
                )
            if alternatives:
                self._apply(node, alternatives[0])

    def _backtrack(self) -> tuple[Node, Alternative]:
        choice = self._choices[-1]
        while len(self._trail) > choice.trail_length:
            value, earlier = self._trail.pop()
            if earlier is None:
                del self._changes[value]
            else:
                self._changes[value] = earlier
        self._queue.clear()
        self._postponed = choice.postponed.copy()
        alternative = choice.untried.pop(0)
        if not choice.untried:
            self._choices.pop()
        return choice.node, alternative

    def _apply(self, node: Node, alternative: Alternative) -> None:
        steps_before = len(self._trail)
        for value, wanted in alternative:
            held = self._changes[value]
            change = combine(held, wanted, self.component)
            if change is None:
                raise node.blocked("conflict")
            if not same(change, held):
                self._admit(node, value, change)
                self._trail.append((value, self._changes.get(value)))
                self._changes[value] = change
                self._wake(value)
        if len(self._trail) == steps_before:
            raise node.blocked("conflict")

    def _wake(self, value: Value) -> None:
        for node in [value.producer, *value.users]:
            if node and node is not self.origin:
                self._queue[node] = None
                # Junctions wait, so that an obstacle is met before the change has fanned out.
                if len(node.ports) <= 2 and not isinstance(node, Join):
                    self._queue.move_to_end(node, last=False)

    def _admit(self, node: Node, value: Value, change: Array) -> None:
        if value.fixed:
            raise Barrier(value.fixed, value)
        if node is not self.origin and value in self.origin.ports:
            raise node.blocked("cycle")
        self.barriers.check(self.component, value, change)
        if value.shape is not None and (
            change.ndim > len(value.shape)
            or any(
                isinstance(size := value.dim(axis), int) and size != change.shape[axis]
                for axis in varying_axes(change)
            )
        ):
            raise node.blocked("broadcasts")
