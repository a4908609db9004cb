"""A BN's statistics record the real data, where the given inputs may be mere noise."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bnfold.arrays import Array, is_float
from bnfold.float16.layout import Layout, Reasons
from bnfold.float16.ranges import ROOM, Feeds
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.model import OnnxModel
from bnfold.report.messages import Stays
from bnfold.runtime.runner import Runner

_SIGMAS = 6
# Where a mean is this many deviations, rounding the input costs 1% of a deviation.
_MAX_OFFSET = 20


class Norm(NamedTuple):
    """A BN of the model as it was before the fold."""

    name: str
    x: str
    means: Array
    deviations: Array
    # If no other BN comes before it: what it and the nodes after it write, in running order.
    results: list[str]

    @property
    def reach(self) -> float:
        return float((self.means + _SIGMAS * self.deviations).max())

    @property
    def has_offset(self) -> Array:
        return self.means > _MAX_OFFSET * self.deviations


def recorded_norms(unfolded: OnnxModel) -> Iterator[Norm]:
    graph, after_a_norm = unfolded.proto.graph, set[str]()
    constants = Constants(unfolded, graph)
    for position, node in enumerate(graph.node):
        is_norm = protos.op_of(node) == "BatchNormalization"
        if is_norm and all(name in constants for name in node.input[3:]):
            mean, variance = (np.abs(constants[name]).astype(float) for name in node.input[3:])
            results = []
            if node.input[0] not in after_a_norm:
                results = [node.output[0]]
                for later in graph.node[position:]:
                    results += later.output if results[-1] in later.input else ()
            deviations = np.sqrt(variance + protos.attributes(node).get("epsilon", 1e-5))
            yield Norm(node.name or node.output[0], node.input[0], mean, deviations, results)
        if is_norm or not after_a_norm.isdisjoint(protos.reads(node)):
            after_a_norm.update(node.output)


def unseen_norms(norms: Sequence[Norm], unfolded: Runner, feeds: Feeds) -> list[Norm]:
    """The first BNs whose real inputs are larger or finer than float16 holds, unlike the feeds."""
    first = [norm for norm in norms if norm.results and norm.means.ndim == 1]
    if not (first and feeds):
        return []
    given = {spec.name for spec in unfolded.inputs}
    run = unfolded.open([norm.x for norm in first if norm.x not in given])
    peaks, largest_input = {norm.x: np.zeros_like(norm.means) for norm in first}, 0.0
    for feed in (read() for read in feeds):
        values = run(feed) | feed
        for name in peaks:
            by_channel = np.moveaxis(np.abs(values[name]), min(1, values[name].ndim - 1), 0)
            others = tuple(range(1, by_channel.ndim))
            peaks[name] = np.fmax(peaks[name], by_channel.max(others, initial=0))
        floats = (x for x in feed.values() if is_float(x.dtype))
        largest_input = max(largest_input, *(np.abs(x).max(initial=0) for x in floats), 0)

    def is_unseen(norm: Norm) -> bool:
        seen = peaks[norm.x]
        # Real inputs are about so many times as large as the feeds.
        factor = (norm.means + norm.deviations).max() / max(seen.max(), 1e-30)
        is_too_large = factor > 4 and max(norm.reach, _SIGMAS * factor * largest_input) > ROOM
        return bool(is_too_large or (norm.has_offset & (seen < norm.means / 2)).any())

    return list(filter(is_unseen, first))


def needed_by_statistics(layout: Layout, norms: Sequence[Norm], unseen: Sequence[Norm]) -> Reasons:
    found: Reasons = {}
    for norm in norms:
        # A tensor that has kept its name through the fold has kept its values.
        if norm.reach > ROOM or (norm.has_offset.any() and norm.x in layout.producers):
            found |= dict.fromkeys(layout.around(norm.x), Stays.STATISTICS(name=norm.name))
    for norm in unseen:
        result = [name for name in norm.results if name in layout.producers][:1]
        found |= dict.fromkeys(layout.ahead_of(result), Stays.STATISTICS(name=norm.name))
    return found
