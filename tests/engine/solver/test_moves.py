"""A move is made whole or not at all, and only where it pays."""

import numpy as np
import pytest

from bnfold.engine.ir.change import Component
from bnfold.engine.ir.reasons import Direction
from bnfold.engine.solver.barriers import Barriers
from bnfold.engine.solver.moves import MoveFailed, attempt
from tests.engine.solver.views import POSITIVE, view_of

SCALE, SHIFT = Component.SCALE, Component.SHIFT
BACK, FORWARD = Direction.BACK, Direction.FORWARD


def move(nodes, *plan, spares_int8=True):
    attempt(nodes["bn"], plan, Barriers(), None, spares_int8=spares_int8)


def between_layers(gamma=POSITIVE, **last):
    def make(n):
        y = n.bn(n.Relu(n.conv(n.image(), name="first")), gamma=gamma, var=1, name="bn")
        return n.conv(y, name="last", **last)

    return view_of(make)


def test_scale_and_shift_may_go_different_ways():
    nodes = between_layers(pad=False)
    move(nodes, (SCALE, BACK), (SHIFT, FORWARD))
    assert nodes["bn"].state.is_identity
    assert (nodes["first"].rewritten, nodes["last"].rewritten) == (True, True)
    assert nodes["bn"].inputs[0].altered


def test_a_later_obstacle_takes_the_earlier_move_back():
    nodes = between_layers(pad=True)
    before = {name: node.state for name, node in nodes.items() if hasattr(node, "state")}
    with pytest.raises(MoveFailed) as failed:
        move(nodes, (SCALE, BACK), (SHIFT, FORWARD))
    assert (failed.value.move, failed.value.obstacle.cause.kind) == ((SHIFT, FORWARD), "pads")
    assert all(nodes[name].state is state for name, state in before.items())
    assert not any(node.rewritten or node.outputs[0].altered for node in nodes.values())


def test_an_uneven_scale_is_moved_only_if_int8_does_not_count():
    plan = (SHIFT, FORWARD), (SCALE, FORWARD)
    nodes = between_layers(np.array([1, 1, 1, 100]), pad=False)
    with pytest.raises(MoveFailed) as failed:
        move(nodes, *plan)
    assert failed.value.obstacle.cause.kind == "hurts_quantization"
    move(nodes, *plan, spares_int8=False)
    assert nodes["bn"].state.is_identity


def test_a_move_that_leaves_as_many_nodes_is_not_made():
    with pytest.raises(MoveFailed) as failed:
        move(between_layers(), (SCALE, BACK))
    assert failed.value.obstacle.cause.kind == "adds_nodes"
