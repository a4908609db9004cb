"""A float32 BN in a float16 model."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.nets import build, fold, ops, reasons


def widened(n, x, inside):
    x, n.dtype = n.Cast(x, to=TensorProto.FLOAT), np.dtype(np.float32)
    y, n.dtype = inside(x), np.dtype(np.float16)
    return y


def narrowed(n, x):
    return n.Cast(x, to=TensorProto.FLOAT16)


def folded(make, **options):
    return fold(build(make, dtype=np.float16), tolerance=1e-2, **options)


@pytest.mark.parametrize("gamma", [None, [1e-9, 1, -1, 2]], ids=["live", "pruned"])
def test_the_casts_go_with_the_bn(gamma):
    def make(n):
        return narrowed(n, widened(n, n.conv(n.image()), lambda x: n.bn(x, gamma=gamma)))

    assert ops(folded(make).model) == {"Conv": 1}


def test_they_go_when_it_folds_forward_too():
    def make(n):
        return n.pointwise(narrowed(n, widened(n, n.image(), n.bn)))

    assert ops(folded(make).model) == {"Conv": 1}


def test_casts_stay_around_what_else_they_hold():
    def make(n):
        return narrowed(n, widened(n, n.conv(n.image()), lambda x: n.Sin(n.bn(x))))

    assert ops(folded(make).model) == {"Conv": 1, "Cast": 2, "Sin": 1}


def test_a_wide_result_that_is_read_too_keeps_its_cast():
    def make(n):
        y = widened(n, n.conv(n.image()), n.bn)
        return [n.Tanh(narrowed(n, y)), n.Sin(y)]

    assert ops(folded(make).model) == {"Conv": 1, "Cast": 1, "Tanh": 1, "Sin": 1}


@pytest.mark.parametrize(("op", "constant"), [("Mul", 1e4), ("Mul", 1e-7), ("Add", 1e3)])
def test_what_only_the_wide_type_can_hold_stays_there(op, constant):
    def make(n):
        return widened(n, n.conv(n.image()), lambda x: getattr(n, op)(x, np.array(constant)))

    (layer,) = folded(make).report.arithmetic
    assert "the accuracy of float16" in layer.reason


def test_a_raw_input_is_not_cast_before_it_is_normalized():
    def make(n):
        x, n.dtype = n.input("n", 4, 8, 8, dtype=np.float32), np.dtype(np.float32)
        y, n.dtype = n.bn(x, var=1e10), np.dtype(np.float16)
        return n.pointwise(narrowed(n, y))

    assert "the accuracy of float16" in reasons(folded(make))[0]


def test_nothing_passes_a_cast_to_integers():
    model = build(lambda n: n.bn(n.Cast(n.Cast(n.conv(n.image()), to=6), to=1)))
    assert fold(model).model == model
