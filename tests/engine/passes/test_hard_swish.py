"""A written-out hard-swish, and its gate alone."""

import numpy as np
import pytest

from bnfold.onnx_model import protos
from tests.nets import build, fold, ops

ZERO, HALF, ONE, THREE, SIX, SIXTH = map(np.array, (0.0, 0.5, 1.0, 3.0, 6.0, 1 / 6))


def relu6(n, x):
    return n.Clip(n.Add(x, THREE), ZERO, SIX)


GATES = {
    "divided last": lambda n, x: n.Div(relu6(n, x), SIX),
    "times a sixth": lambda n, x: n.Mul(np.array(0.1666667), relu6(n, x)),
    "divided first": lambda n, x: n.Clip(n.Add(n.Div(x, SIX), HALF), ZERO, ONE),
    "divided between": lambda n, x: n.Clip(n.Div(n.Add(THREE, x), SIX), ZERO, ONE),
    "a relu and a minimum": lambda n, x: n.Div(n.Min(n.Relu(n.Add(x, THREE)), SIX), SIX),
    "a minimum first": lambda n, x: n.Div(n.Relu(n.Min(SIX, n.Add(x, THREE))), SIX),
    "a maximum for the relu": lambda n, x: n.Div(n.Min(n.Max(n.Add(x, THREE), ZERO), SIX), SIX),
    "clipped first": lambda n, x: n.Add(n.Div(n.Clip(x, -THREE, THREE), SIX), HALF),
}
SWISHES = {name: lambda n, x, gate=gate: n.Mul(x, gate(n, x)) for name, gate in GATES.items()} | {
    "product divided": lambda n, x: n.Div(n.Mul(relu6(n, x), x), SIX),
    "input divided": lambda n, x: n.Mul(n.Mul(x, SIXTH), relu6(n, x)),
    "with the operator": lambda n, x: n.Mul(x, n.HardSigmoid(x, alpha=1 / 6)),
}


def between_layers(activation, **settings):
    return build(lambda n: n.conv(activation(n, n.bn(n.conv(n.image())))), **settings)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("swish", SWISHES.values(), ids=SWISHES)
def test_a_hard_swish_becomes_the_operator(swish, dtype):
    model = build(lambda n: swish(n, n.Mul(n.Sin(n.image()), n.Exp(n.image()))), dtype=dtype)
    result = fold(model, tolerance=1e-2 if dtype is np.float16 else 2e-5)
    assert ops(result.model) == {"Sin": 1, "Exp": 1, "Mul": 1, "HardSwish": 1}
    assert not result.report.warnings


@pytest.mark.parametrize("swish", SWISHES.values(), ids=SWISHES)
def test_below_opset_14_no_hard_sigmoid_is_written_for_it(swish):
    model = between_layers(swish, opset=13)
    result = fold(model)
    assert ops(result.model)["HardSigmoid"] == ops(model)["HardSigmoid"]
    assert ["opset=14" in warning for warning in result.report.warnings] == [True]


def test_what_an_earlier_fold_left_of_one_becomes_the_operator_too():
    earlier = fold(between_layers(SWISHES["product divided"], opset=13)).model
    assert "Div" not in ops(earlier)
    earlier.opset_import[0].version = 14
    assert ops(fold(earlier).model) == {"Conv": 2, "HardSwish": 1}


def test_a_factor_that_nothing_absorbs_stays_and_is_reported():
    result = fold(build(lambda n: n.Mul(x := n.image(), relu6(n, x))))
    assert ops(result.model) == {"HardSwish": 1, "Mul": 1}
    assert [layer.status for layer in result.report.arithmetic] == ["kept"]


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
def test_a_gate_alone_becomes_a_hard_sigmoid(gate, opset):
    def excite(n, x):
        return n.Mul(x, gate(n, n.pointwise(n.GlobalAveragePool(x))))

    folded = fold(between_layers(excite, opset=opset)).model
    assert ops(folded) == {"Conv": 3, "GlobalAveragePool": 1, "HardSigmoid": 1, "Mul": 1}
    (node,) = (node for node in folded.graph.node if node.op_type == "HardSigmoid")
    assert protos.attributes(node) == {"alpha": np.float32(0.1666667), "beta": 0.5}


def test_a_gate_may_have_another_slope():
    model = build(lambda n: n.Clip(n.Div(n.Add(n.image(), ONE), np.array(2.0)), ZERO, ONE))
    assert ops(fold(model).model) == {"HardSigmoid": 1}


LOOKALIKES = {
    "another offset": lambda n, x: n.Mul(x, n.Clip(n.Add(x, np.array(3.001)), ZERO, SIX)),
    "another bound": lambda n, x: n.Mul(x, n.Clip(n.Add(x, THREE), ZERO, np.array(5.0))),
    "another slope": lambda n, x: n.Mul(x, n.Clip(n.Add(n.Div(x, THREE), HALF), ZERO, ONE)),
    "mirrored": lambda n, x: n.Mul(x, n.Clip(n.Sub(THREE, x), ZERO, SIX)),
    "shifted factor": lambda n, x: n.Mul(n.Add(x, ONE), relu6(n, x)),
    "gate read twice": lambda n, x: n.Add(n.Mul(x, g := GATES["divided last"](n, x)), g),
    "per channel": lambda n, x: n.Mul(x, n.Clip(n.Add(x, n.signed(4, 1, 1)), ZERO, SIX)),
    "relu6": lambda n, x: n.Clip(x, ZERO, SIX),
}


@pytest.mark.parametrize("activation", LOOKALIKES.values(), ids=LOOKALIKES)
def test_what_only_looks_like_one_stays(activation):
    assert ops(fold(between_layers(activation)).model)["Clip"] == 1


@pytest.mark.parametrize("options", [{"keep": "Clip*"}, {"keep": "Mul*"}, {"adjacent_only": True}])
def test_it_stays_on_request(options):
    assert ops(fold(between_layers(SWISHES["divided last"]), **options).model)["Clip"] == 1
