from functools import reduce

import numpy as np
import pytest

from tests.nets import build, fold, ops


def summed(*branches):
    """Each branch is None for the identity, or the arguments of a convolution."""

    def make(n):
        x = n.image()
        return reduce(n.Add, [n.bn(x if b is None else n.conv(x, **b)) for b in branches])

    return make


def mixer(n):
    x = n.image()
    mixed = n.Sum(n.bn(x), n.bn(n.conv(x, group=4)), n.bn(n.conv(x, kernel=(1, 1), group=4)))
    return n.Add(x, n.Mul(n.signed(4, 1, 1), n.Sub(mixed, n.bn(x))))


POINT, STRIDED = {"kernel": (1, 1)}, {"strides": [2, 2]}

MERGED = {
    "repvgg": summed({}, POINT, None),
    "strided": summed(STRIDED, POINT | STRIDED),
    "grouped": summed({"group": 2}, POINT | {"group": 2}, None),
    "different groups": summed({}, {"group": 4}, POINT | {"group": 2}),
    "asymmetric kernels": summed({"kernel": (1, 3)}, {"kernel": (3, 1)}, {}),
    "dilated into large": summed({"kernel": (7, 7)}, {"dilations": [2, 2]}, {"dilations": [3, 3]}),
    "dilated with a point": summed({"dilations": [2, 2]}, POINT),
    "uneven padding": summed({"auto_pad": "SAME_UPPER"} | STRIDED, POINT | STRIDED),
    "sub and layer scale": mixer,
}


@pytest.mark.parametrize("make", MERGED.values(), ids=MERGED)
def test_becomes_one_convolution(make):
    assert ops(fold(build(make)).model) == {"Conv": 1}


@pytest.mark.parametrize(
    "make",
    [
        summed({"kernel": (1, 7)}, {"kernel": (7, 1)}),
        summed({"dilations": [2, 2]}, {"dilations": [3, 3]}),
        summed({"kernel": (3, 3), "group": 4}, POINT),
        lambda n: n.Add(n.conv(x := n.image()), n.conv(x, 4, 1)),
        lambda n: n.Add(n.conv(x := n.image()), n.conv(x, kernel=(8, 8), pad=False)),
        lambda n: [n.Add(y := n.conv(x := n.image()), n.conv(x)), n.Tanh(y)],
    ],
    ids=["cross", "sparse", "denser", "broadcast channels", "broadcast pixels", "shared branch"],
)
def test_stays_apart_if_one_would_be_slower_or_wrong(make):
    assert ops(fold(build(make)).model)["Conv"] == 2


def test_other_terms_of_the_sum_stay():
    def make(n):
        x = n.image()
        return n.Sub(n.Sub(n.Tanh(x), n.conv(x)), n.Add(n.Sin(x), n.bn(x)))

    assert ops(fold(build(make)).model) == {"Conv": 1, "Tanh": 1, "Sin": 1, "Add": 1, "Sub": 1}


def test_batch_norms_of_one_tensor_become_one():
    assert ops(fold(build(summed(None, None))).model) == {"BatchNormalization": 1}


def test_no_merge():
    assert ops(fold(build(summed({}, POINT)), merge=False).model) == {"Conv": 2, "Add": 1}


def test_a_merge_that_would_overflow_is_not_made():
    def make(n):
        x = n.Tanh(n.Mul(n.Sin(n.image()), np.array(1e-3)))
        return n.Add(*(n.Conv(x, np.full((4, 4, 1, 1), 4e4)) for _ in range(2)))

    assert ops(fold(build(make, dtype=np.float16), tolerance=1e-2).model)["Conv"] == 2
