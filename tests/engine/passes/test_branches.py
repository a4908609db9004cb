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


def diverse(strides):
    """A block of DBB: the padding comes first, so that the BNs after it reach the border too."""

    def make(n):
        x, settings = n.image(), {"strides": [strides] * 2}
        wide = [n.bn(n.conv(x, kernel=(1, 1), pads=[1] * 4)) for _ in range(2)]
        pooled = n.AveragePool(wide[0], kernel_shape=[3, 3], **settings)
        terms = n.conv(x, **settings), n.conv(wide[1], pad=False, **settings), pooled
        return n.Sum(*map(n.bn, terms))

    return make


def pooled(n, x, counts=1):
    return n.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counts)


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
    "diverse": diverse(1),
    "diverse and strided": diverse(2),
    "pooled": lambda n: n.Add(n.conv(x := n.image(), group=2), n.bn(pooled(n, x))),
    "padded by a node": lambda n: n.Add(
        n.conv(n.Pad(x := n.image(), [0, 0, 1, 1] * 2), pad=False), n.pointwise(x)
    ),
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


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n.Add(n.conv(x := n.image()), pooled(n, x, counts=0)),
        lambda n: n.Add(n.conv(x := n.image()), pooled(n, n.pointwise(x))),
        lambda n: n.Add(n.pointwise(x := n.image()), pooled(n, x)),
        lambda n: n.Sub(pooled(n, x := n.image()), x),
    ],
    ids=["fewer taps at the border", "bias meets padding", "more arithmetic", "no layer"],
)
def test_pooling_stays_if_a_convolution_would_be_slower_or_wrong(make):
    model = build(make)
    assert fold(model).model == model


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
