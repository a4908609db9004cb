"""Channel shuffles go into the weights."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.shufflenetv2 import InvertedResidual

import bnfold
from tests import modules
from tests.nets import build, fold, ops


def shuffled(n, x, channels, groups=2, side=8):
    grouped = n.Reshape(x, [0, groups, channels // groups, side, side])
    return n.Reshape(n.Transpose(grouped, perm=[0, 2, 1, 3, 4]), [0, channels, side, side])


def branch(n, x, ins, outs):
    y = n.Relu(n.bn(n.pointwise(x, ins, outs), outs))
    return n.Relu(n.pointwise(n.conv(y, outs, outs, group=outs), outs, outs))


def stage(n, half=6, units=3):
    x = n.image()
    y = shuffled(n, n.Concat(branch(n, x, 4, half), branch(n, x, 4, half), axis=1), 2 * half)
    for _ in range(units):
        passing, other = n.Split(y, [half, half], axis=1, outputs=2)
        y = shuffled(n, n.Concat(passing, branch(n, other, half, half), axis=1), 2 * half)
    return y


def wide(n):
    return n.Sigmoid(n.pointwise(n.image(), 4, 8))


def with_sizes_at_run_time(n):
    y = n.Concat(wide(n), wide(n), axis=1)
    sizes = n.Concat(n.Slice(n.Shape(y), [0], [1]), [2, 8, 8, 8], axis=0)
    swapped = n.Transpose(n.Reshape(y, sizes), perm=[0, 2, 1, 3, 4])
    return n.pointwise(n.Reshape(swapped, [-1, 16, 8, 8]), 16)


ABSORBED = {
    "a stage": lambda n: n.pointwise(stage(n), 12),
    "ahead of a depthwise layer": lambda n: n.pointwise(n.conv(stage(n), 12, 12, group=12), 12),
    "alone": lambda n: n.conv(shuffled(n, wide(n), 8, groups=4), 8),
    "of an input": lambda n: n.conv(shuffled(n, n.image(), 4)),
    "sliced": lambda n: n.conv(n.Slice(shuffled(n, wide(n), 8), [1], [6], [1]), 5),
    "with sizes at run time": with_sizes_at_run_time,
}


def swaps_pixels_too(n):
    swapped = n.Transpose(n.Reshape(wide(n), [0, 2, 4, 8, 8]), perm=[0, 2, 1, 4, 3])
    return n.conv(n.Reshape(swapped, [0, 8, 8, 8]), 8)


def lends_its_sizes(n):
    y = stage(n)
    return n.pointwise(y, 12), n.Shape(y)


LEFT = {
    "a grouped reader": lambda n: n.conv(shuffled(n, wide(n), 8), 8, group=2),
    "an output": stage,
    "a slope for each channel": lambda n: n.conv(n.PRelu(stage(n), n.signed(12, 1, 1)), 12),
    "an input that is cut": lambda n: n.conv(n.Slice(shuffled(n, n.image(), 4), [0], [2], [1]), 2),
    "pixels are swapped too": swaps_pixels_too,
    "its sizes are used": lends_its_sizes,
}


@pytest.mark.parametrize("make", ABSORBED.values(), ids=ABSORBED)
def test_absorbed(make):
    assert not {"Reshape", "Transpose", "Shape"} & ops(fold(model := build(make)).model).keys()
    assert "Transpose" in ops(bnfold.fold(model, merge=False).model)


@pytest.mark.parametrize("make", LEFT.values(), ids=LEFT)
def test_left(make):
    assert ops(fold(model := build(make)).model)["Transpose"] == ops(model)["Transpose"]


def test_each_unit_keeps_one_split_and_one_concat_and_is_padded():
    folded = fold(build(lambda n: n.pointwise(stage(n, half=58), 116))).model
    assert (ops(folded)["Split"], ops(folded)["Concat"]) == (4, 4)
    # The first branch's result is not split, so nothing in it changes.
    depthwise = [t.dims[0] for t in folded.graph.initializer if t.dims[1:] == [1, 3, 3]]
    assert depthwise == [58, 60, 60, 60, 60]


def test_a_module_at_other_sizes():
    units = [InvertedResidual(4, 12, 2), *(InvertedResidual(12, 12, 1) for _ in range(2))]
    model = modules.trained(nn.Sequential(*units, modules.conv(12)))
    folded, x = modules.fold(model).model, torch.randn(1, 4, 13, 18)
    assert "transpose" not in folded.folded.code
    np.testing.assert_allclose(folded(x).detach(), model(x).detach(), atol=1e-4)
