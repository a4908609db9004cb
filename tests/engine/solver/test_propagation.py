import numpy as np
import pytest

from bnfold.engine.ir.change import Component
from bnfold.engine.ir.graph import Blocked
from bnfold.engine.solver.barriers import Barriers
from bnfold.engine.solver.propagation import Propagation, TooFar
from tests.engine.solver.views import POSITIVE, SIGNED, per_channel, view_of

SCALE, SHIFT = Component.SCALE, Component.SHIFT


def backward(nodes, component, values, origin="bn", barriers=None, max_visits=None):
    """What changes with the input of a BN, by the name of each tensor's producer."""
    search = Propagation(nodes[origin], component, barriers or Barriers(), max_visits)
    changes = search.run(nodes[origin].inputs[0], per_channel(values))
    return {value.producer.name: change.ravel().tolist() for value, change in changes.items()}


def behind(between):
    return view_of(lambda n: n.bn(between(n, n.conv(n.image(), name="conv")), name="bn"))


def relu(n, x):
    return n.Relu(x, name="relu")


def test_a_positive_scale_crosses_a_relu_and_ends_at_a_layer():
    assert backward(behind(relu), SCALE, POSITIVE) == dict.fromkeys(
        ["relu", "conv"], POSITIVE.tolist()
    )


@pytest.mark.parametrize(
    ("component", "values", "cause"),
    [(SCALE, SIGNED, "negative_scale"), (SHIFT, POSITIVE, "not_linear")],
)
def test_the_obstacle_names_its_node_and_cause(component, values, cause):
    with pytest.raises(Blocked) as blocked:
        backward(behind(relu), component, values)
    assert (blocked.value.obstacle.node, blocked.value.obstacle.cause.kind) == ("relu", cause)


def two_layers(n, x):
    return n.Add(x, n.conv("x", name="other"), name="add")


def test_a_scale_goes_into_every_term_of_a_sum_and_a_shift_into_one():
    assert backward(behind(two_layers), SCALE, SIGNED).keys() == {"add", "conv", "other"}
    assert len(backward(behind(two_layers), SHIFT, SIGNED)) == 2


@pytest.mark.parametrize("order", [1, -1])
def test_a_shift_backtracks_to_the_term_that_takes_it(order):
    def between(n, x):
        pooled = n.MaxPool(n.Tanh("x"), kernel_shape=[1, 1])
        return n.Add(*[pooled, x][::order], name="add")

    assert backward(behind(between), SHIFT, SIGNED).keys() == {"add", "conv"}


def test_a_concat_hands_each_piece_its_own_channels():
    def make(n):
        x = n.image()
        pieces = n.conv(x, 4, 1, name="narrow"), n.conv(x, 4, 3, name="wide")
        return n.bn(n.Concat(*pieces, axis=1, name="concat"), name="bn")

    changes = backward(view_of(make), SCALE, SIGNED)
    assert (changes["narrow"], changes["wide"]) == ([0.5], [-2, 3, -0.25])


def test_a_search_stops_at_its_budget():
    def between(n, x):
        for _ in range(5):
            x = n.Relu(x)
        return x

    assert len(backward(behind(between), SCALE, POSITIVE, max_visits=50)) == 6
    with pytest.raises(TooFar):
        backward(behind(between), SCALE, POSITIVE, max_visits=3)


def test_a_barrier_on_a_residual_path_is_walked_to_only_once():
    def make(n):
        x, ends = n.Tanh(n.image(), name="tanh"), []
        for _ in range(8):
            x = n.Add(x, n.conv("x"))
        for name in "first", "second":
            ends.append(n.bn(x := n.Add(x, n.conv("x")), name=name))
        return ends

    nodes, barriers = view_of(make), Barriers()
    with pytest.raises(TooFar):
        backward(nodes, SCALE, POSITIVE, "second", barriers, max_visits=2)
    for origin, budget in ("first", None), ("second", 2):
        with pytest.raises(Blocked):
            backward(nodes, SCALE, np.flip(POSITIVE), origin, barriers, budget)
