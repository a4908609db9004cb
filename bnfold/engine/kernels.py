"""Add convolution kernels that differ in size, dilation and groups.

Along each axis, tap `j` of output `i` reads input `i * stride + j * dilation - pad_before`. Kernels
with one stride therefore add up on the grid of their offsets, `j * dilation - pad_before`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bnfold.engine.change import Array, per_channel
from bnfold.engine.graph import Value
from bnfold.engine.linear import Absorbed, Geometry, Linear, Weight
from bnfold.engine.precision import PRECISIONS
from bnfold.engine.reasons import Cause


@dataclass(frozen=True)
class Branch:
    conv: Linear
    factor: Array


def merging_pays(branches: list[Branch], *, identity: bool) -> bool:
    """One convolution gives the same outputs as these, with no more arithmetic."""
    convs = [branch.conv for branch in branches]
    if len({conv.precision for conv in convs}) > 1 or not (plan := _plan(convs, identity)):
        return False
    _, kernel, groups = plan
    merged_work = math.prod(kernel) * convs[0].weight.in_channels // groups
    additions = len(convs) + identity - 1
    return merged_work <= sum(math.prod(conv.weight.shape[1:]) for conv in convs) + additions


def merge_kernels(
    branches: list[Branch], identity: Array | None, bias: Array, output: Value
) -> Linear:
    first = branches[0].conv
    plan = _plan([branch.conv for branch in branches], identity is not None)
    assert plan
    geometry, kernel, groups = plan
    outs, ins = first.weight.out_channels, first.weight.in_channels
    shape = (outs, ins // groups, *kernel)

    def load() -> Array:
        total, rows = np.zeros(shape), np.arange(outs)
        for branch in branches:
            conv = branch.conv
            weight = conv.folded_weight(PRECISIONS["float64"])
            weight *= per_channel(branch.factor, outs).reshape(-1, *[1] * (weight.ndim - 1))
            width = weight.shape[1]
            starts = rows // (outs // conv.weight.groups) * width % shape[1]
            window = total[slice(None), slice(None), *_window(_offsets(conv), geometry)]
            window[rows[:, None], starts[:, None] + np.arange(width)] += weight
        if identity is not None:
            centre = tuple(np.floor_divide(geometry.pads_before, geometry.dilations))
            centres = total.reshape(outs, shape[1], -1)[..., np.ravel_multi_index(centre, kernel)]
            centres[rows, rows % shape[1]] += per_channel(identity, outs)
        return total

    return replace(
        first,
        inputs=first.inputs.copy(),
        outputs=[output],
        sources=[],
        weight=Weight(load, shape, groups=groups),
        state=Absorbed(bias.reshape(-1)),
        geometry=geometry,
        before_merging=first.before_merging or first,
        no_input_shift=padding_of(geometry),
    )


def padding_of(geometry: Geometry | None) -> Cause | None:
    is_padded = not geometry or any(geometry.pads_before + geometry.pads_after)
    return Cause("pads", "zeros") if is_padded else None


def _offsets(conv: Linear) -> list[range]:
    geometry = conv.geometry
    assert geometry
    axes = zip(conv.weight.shape[2:], geometry.dilations, geometry.pads_before, strict=True)
    return [range(-pad, -pad + taps * step, step) for taps, step, pad in axes]


def _window(offsets: list[range], merged: Geometry) -> list[slice]:
    return [
        slice((taps[0] + pad) // step, (taps[-1] + pad) // step + 1, max(taps.step // step, 1))
        for taps, pad, step in zip(offsets, merged.pads_before, merged.dilations, strict=True)
    ]


def _plan(convs: list[Linear], identity: bool) -> tuple[Geometry, list[int], int] | None:
    """The geometry, kernel size and groups of the merged convolution, if there is one."""
    geometries = [conv.geometry for conv in convs if conv.geometry]
    strides = geometries[0].strides
    if any(g.strides != strides for g in geometries) or (identity and max(strides) > 1):
        return None
    axes = []
    for axis, stride in enumerate(strides):
        offsets = [_offsets(conv)[axis] for conv in convs]
        # How far the last window may start past the last input. It decides the output size.
        reaches = [
            g.pads_after[axis] - taps[-1] for g, taps in zip(geometries, offsets, strict=True)
        ]
        if identity:
            offsets, reaches = [*offsets, range(1)], [*reaches, 0]
        size = convs[0].inputs[0].dim(axis - len(strides))
        lengths = {(size - 1 + r) // stride if isinstance(size, int) else r for r in reaches}
        if len(lengths) > 1:
            return None
        low, high = min(taps[0] for taps in offsets), max(taps[-1] for taps in offsets)
        step = math.gcd(*(tap - low for taps in offsets for tap in taps)) or 1
        axes.append((step, -low, max(reaches) + high, (high - low) // step + 1))
    dilations, before, after, kernel = zip(*axes, strict=True)
    groups = math.gcd(*(conv.weight.groups for conv in convs))
    return Geometry(strides, dilations, before, after), list(kernel), groups
