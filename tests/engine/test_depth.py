"""The work grows in step with the depth. It is counted in lines of bnfold run, not in time."""

import sys
from pathlib import Path

import pytest
from torch import nn

import bnfold
from tests import modules
from tests.nets import Net

POSITIVE = [0.6, 1.7, 0.9, 1.3]
BLOCKS = {
    "plain": lambda n, x: n.Relu(n.bn(n.conv(x))),
    "blocked stream": lambda n, x: n.Add(x, n.conv(n.Relu(n.bn(x)))),
    "open stream": lambda n, x: n.Add(x, n.conv(n.Relu(n.bn(x, gamma=POSITIVE)))),
    "norms on the stream": lambda n, x: n.bn(n.Add(x, n.conv(n.Tanh(x)))),
    "branches": lambda n, x: n.Relu(n.Add(n.bn(n.conv(x)), n.bn(x))),
}


def lines_to_fold(model, *example, **options):
    count, package, earlier = 0, str(Path(bnfold.__file__).parent), sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(package) else None)
    try:
        bnfold.fold(model, *example, verify=False, **options)
    finally:
        sys.settrace(earlier)
    return count


def assert_linear(lines_at, step):
    lines_at(1)  # The first fold also imports.
    short, middle, long = (lines_at(step * n) for n in (1, 2, 3))
    assert long - middle == pytest.approx(middle - short, rel=0.02)


def dense(depth, gamma, end):
    """Each layer reads all earlier ones. They add one channel each, to keep the weights small."""
    net = Net()
    x = net.conv(net.image())
    for width in range(4, 4 + depth):
        x = net.Concat(x, net.pointwise(net.Relu(net.bn(x, width, gamma)), width, 1), axis=1)
    return net.model(end(net, x, 4 + depth))


@pytest.mark.parametrize(
    ("gamma", "end"),
    [
        (POSITIVE, Net.pointwise),
        ([0.6, -1.7], Net.pointwise),
        ([0.6, -1.7], lambda n, x, width: n.GlobalAveragePool(x)),
    ],
)
def test_each_layer_of_a_concatenated_stream_costs_the_same(gamma, end):
    assert_linear(lambda depth: lines_to_fold(dense(depth, gamma, end)), 70)


def stacked(block, depth):
    net = Net()
    x = net.conv(net.image())
    for _ in range(depth):
        x = block(net, x)
    return net.model(net.pointwise(x))


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_each_onnx_block_costs_the_same(block):
    assert_linear(lambda depth: lines_to_fold(stacked(block, depth)), 70)


@pytest.mark.parametrize("keep_class", [False, True])
def test_each_pytorch_block_costs_the_same(keep_class):
    def lines_at(depth):
        layers = [x for _ in range(depth) for x in (modules.conv(), modules.bn(), nn.ReLU())]
        model = modules.trained(nn.Sequential(*layers))
        return lines_to_fold(model, modules.image(), keep_class=keep_class)

    assert_linear(lines_at, 12)


def test_a_deep_stream_meets_no_recursion_limit():
    def block(n, x):
        return n.Add(x, n.Conv(n.Relu(n.bn(x, gamma=POSITIVE)), 1e-3 * n.weight(4, 4, 1, 1)))

    layers = bnfold.fold(stacked(block, 1100), verify=False).report.layers
    assert [layer.status for layer in layers] == ["folded"] * 1100
