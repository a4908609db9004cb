"""What a GPU cannot compute in float16 stays in float32, whatever the inputs have shown."""

import numpy as np
import pytest

import bnfold
from tests.float16.test_conversion import RNG, converted, in_true_float16, kept
from tests.nets import build, noise, run

MEANS = {
    "GlobalAveragePool": lambda n, x: n.GlobalAveragePool(x),
    "ReduceMean": lambda n, x: n.ReduceMean(x, axes=[2, 3]),
    "AveragePool": lambda n, x: n.AveragePool(x, kernel_shape=[32, 32]),
    "ReduceL2": lambda n, x: n.ReduceL2(x, axes=[2, 3]),
}


@pytest.mark.parametrize("op", MEANS)
def test_a_sum_stays_in_float32_and_another_tools_is_found_to_overflow(op):
    def make(n):
        y = n.Add(n.pointwise(n.input("n", 4, 32, 32)), np.array(99.0))
        return n.pointwise(n.Relu(MEANS[op](n, y)))

    single, half = build(make), build(make, dtype=np.float16)
    x = noise(single, 1)["x"]
    result = bnfold.fold(single, x, dtype="float16", merge=False)
    assert (op, "a GPU would hold its sum in float16, where it can overflow") in kept(result)
    assert "the sum in" in bnfold.verify(single, half, x, dtype="float16").reason


def test_a_small_window_and_a_maximum_go_to_float16():
    def make(n):
        return n.ReduceMax(n.AveragePool(n.conv(n.image()), kernel_shape=[3, 3]), axes=[2, 3])

    model = build(make)
    assert not kept(converted(model, noise(model, 2)["x"]))


def normalized(n, y):
    length = n.Clip(n.ReduceL2(y, axes=[1]), np.array(1e-12))
    return n.Div(y, n.Expand(length, n.Shape(y)))


def root_mean_square(n, y):
    power = n.ReduceMean(n.Pow(y, np.array(2.0)), axes=[1])
    return n.Mul(y, n.Reciprocal(n.Sqrt(n.Add(power, np.array(1e-9)))))


def log_mel(n, y):
    bands = n.Conv(n.Mul(y, y), np.abs(n.weight(4, 4, 1, 1)))
    return n.Log(n.Add(bands, np.array(1e-10)))


@pytest.mark.parametrize("span", [normalized, root_mean_square, log_mel])
def test_the_span_from_a_square_to_its_use_takes_padding_and_quiet_parts(span):
    model = build(lambda n: n.pointwise(span(n, n.conv(n.image(), kernel=(1, 1), bias=False))))
    x = noise(model, 2)["x"]
    half = converted(model, x, keep_io_types=True, merge=False).model
    x[..., :3], x[..., 3:5] = 0, x[..., 3:5] / 3000
    (want,), (got,) = run(model, {"x": x}), in_true_float16(half, x)
    assert np.abs(got - want).max() < 2e-2 * np.abs(want).max()


def test_a_sampler_stays_in_float32():
    def make(n):
        return n.GridSample(n.conv(n.image()), RNG.uniform(-1, 1, (1, 5, 5, 2)))

    model = build(make)
    result = bnfold.fold(model, noise(model, 1), dtype="float16")
    assert kept(result) == [("GridSample", "CUDA may have no float16 kernel for it")]
