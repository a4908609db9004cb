"""The nodes that stay in float32 because float16 could not hold what they read or write."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from bnfold.arrays import Array, Arrays
from bnfold.float16.layout import Layout, Reasons
from bnfold.onnx_model import protos
from bnfold.report.messages import Stays
from bnfold.report.progress import counted
from bnfold.runtime.runner import Runner

LARGEST = float(np.finfo(np.float16).max)
# Below this, float16 loses digits.
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
# Other inputs will go further than those that ran.
ROOM = LARGEST / 4
# A larger constant is a layer's weight, whose results are no longer counts.
_MAX_VALUES_BESIDE_A_COUNT = 256

# Each reads one input.
Feeds = Sequence[Callable[[], Arrays]]


def activation_peaks(layout: Layout, runner: Runner, feeds: Feeds) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for read in counted(feeds, "inputs"):
        feed = read()
        for name, values in runner.all_tensors(feed).items():
            if layout.is_float(name) and name not in layout.stored:
                peaks[name] = max(peaks.get(name, 0), peak_of(values))
    return peaks


def out_of_range(layout: Layout, peaks: dict[str, float]) -> Reasons:
    """Whatever writes or reads such a tensor."""
    found: Reasons = {}
    for name, tensor in layout.stored.items():
        if layout.is_float(name) and not _fits(
            peak := peak_of(layout.model.array(tensor)), LARGEST
        ):
            reason = Stays.CONSTANT(name=name, peak=peak)
            found |= dict.fromkeys(layout.readers(name), reason)
    for node in layout.nodes:
        if node.op_type == "ConstantOfShape" and "value" in protos.attributes(node):
            peaks = peaks | {node.output[0]: peak_of(layout.model.array(node.attribute[0].t))}
    for name, peak in peaks.items():
        if not _fits(peak, ROOM):
            for position in layout.around(name):
                found.setdefault(position, Stays.RANGE(name=name, peak=peak))
    return found


def counting(layout: Layout) -> Reasons:
    """Arithmetic on sizes and positions. Float16 counts only to 2,048, whatever sizes have run."""
    counts: set[str] = set()
    constant = set(layout.stored)
    found: Reasons = {}
    for position, node in enumerate(layout.nodes):
        operands = list(filter(None, node.input))
        if constant.issuperset(operands):
            constant.update(node.output)
            continue
        others = [name for name in operands if layout.is_float(name) and name not in counts]
        starts = node.op_type == "Range" or (
            node.op_type == "Cast"
            and layout.types.get(operands[0]) in (TensorProto.INT32, TensorProto.INT64)
        )
        goes_on = not counts.isdisjoint(operands) and all(
            name in constant and _is_small(layout, name) for name in others
        )
        if starts or goes_on:
            counts.update(filter(layout.is_float, node.output))
            found[position] = Stays.COUNTS()
    return found


def _is_small(layout: Layout, name: str) -> bool:
    stored = layout.stored.get(name)
    return stored is None or math.prod(stored.dims) <= _MAX_VALUES_BESIDE_A_COUNT


def _fits(peak: float, largest: float) -> bool:
    return not peak or _SMALLEST <= peak <= largest


def peak_of(values: Array) -> float:
    """Infinity is the same in either type."""
    sizes = np.abs(values)
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))
