"""Exercise a region's activations, thresholds and selections past the values that a run gave it.

ReLU and ReLU6 agree up to 6, and a Where may never have taken one side. If the versions differ on
values that no real input is known to give, the region is undecided rather than different.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.random import Generator

from bnfold.arrays import Array, Arrays, is_float
from bnfold.errors import CannotRun
from bnfold.report.messages import Message, Undecided
from bnfold.verification.numerics.findings import differing
from bnfold.verification.regions.graph import Node
from bnfold.verification.regions.region import Region, Version
from bnfold.verification.regions.region_run import RegionRun
from bnfold.verification.regions.sampling import SYNTHETIC, Sampled, is_probabilities

# One that is far over a bound shows it, and a nearer one shows the shape of a curve.
_SIZES = (2**2, 2**6, 2**16)
# Float16 may overflow on the way at the last, which is only risked for other activations.
_FLOAT16_SIZES = (2**2, 2**6, 2**12)
# A tensor with fewer values than this is drawn again, up to this often.
_FEW_VALUES = 64
_MAX_DRAWS = 16


def has_other_pieces(region: Region) -> bool:
    ours, theirs = (
        Counter(_description(v, node) for node in v.nodes if node.effect in ("clip", "jump"))
        for v in region.versions
    )
    return ours != theirs or any(_unmatched_selections(region))


def sweep(run: RegionRun, feed: Arrays, sampled: Sampled) -> Message | None:
    """What is left unexercised, if anything. Tensors that came alive are noted in `sampled`."""
    feeds = [feed]
    for wide in _wide_feeds(run.region, feed):
        # Such values may be out of a table's range, or make a tensor of any size.
        with suppress(CannotRun, MemoryError):
            compared = run.compare(SYNTHETIC, wide, is_real=False, skips_overflows=True)
            for name in differing(compared.findings):
                return Undecided.UNREACHED_VALUES(name=name, how=compared.findings[name].difference)
            sampled.add(compared)
            feeds.append(wide)
    for version, node in _unmatched_selections(run.region):
        if not _takes_both_sides(run, version, node.inputs[0], feeds):
            return Undecided.UNREACHED_SIDE(name=node.outputs[0])
    return None


def _wide_feeds(region: Region, feed: Arrays) -> Iterator[Arrays]:
    if any(node.op in ("IsNaN", "IsInf") for node in region.reference.nodes):
        yield {name: _with_gaps(x) for name, x in feed.items()}
    # A selection or a quantizer ties too often at large values.
    if region.has("choose", "quantize"):
        return
    rng = np.random.default_rng(0)
    fewest = min((x.size for x in feed.values()), default=_FEW_VALUES)
    for _ in range(min(_MAX_DRAWS, -(-_FEW_VALUES // max(fewest, 1)))):
        for size in _sizes(region, feed):
            yield {name: _noise(region, name, x, size, rng) for name, x in feed.items()}
        if thresholds := _thresholds(region):
            yield {name: _among(region, name, x, thresholds, rng) for name, x in feed.items()}


def _sizes(region: Region, feed: Arrays) -> tuple[int, ...]:
    if all(x.dtype != np.float16 for x in feed.values()):
        return _SIZES
    return _FLOAT16_SIZES if has_other_pieces(region) else _FLOAT16_SIZES[:-1]


def _noise(region: Region, name: str, x: Array, size: int, rng: Generator) -> Array:
    if x.dtype == bool:
        return np.asarray(rng.random(x.shape) < 0.5)
    if not is_float(x.dtype):
        return x
    low, high = region.reference.graph.bounds(name)
    low, high = max(low, min(high, 0) - size), min(high, max(low, 0) + size)
    return _possible(region, name, x, low + (high - low) * rng.random(x.shape, np.float32))


def _with_gaps(x: Array) -> Array:
    """With NaN and both infinities among its values."""
    if not is_float(x.dtype):
        return x
    values = x.copy()
    values.flat[::2] = np.resize([np.nan, np.inf, -np.inf], (x.size + 1) // 2)
    return values


def _among(region: Region, name: str, x: Array, thresholds: list[float], rng: Generator) -> Array:
    """Values at each threshold, and on both sides of it."""
    if x.dtype == bool or not (is_float(x.dtype) or x.dtype.kind in "iu"):
        return x
    choices = [factor * value for value in thresholds for factor in (0.5, 1, 2)]
    return _possible(region, name, x, rng.choice(choices, x.shape))


def _possible(region: Region, name: str, x: Array, values: Array) -> Array:
    if is_probabilities(region, name):
        return x
    return np.asarray(np.clip(values, *region.reference.graph.bounds(name))).astype(x.dtype)


def _thresholds(region: Region) -> list[float]:
    """The scalars that values are compared with, apart from those that stand for no bound."""
    found = {
        version.graph.scalar(name)
        for version in region.versions
        for node in version.nodes
        if node.effect in ("clip", "jump")
        for name in node.inputs
    }
    return sorted(value for value in found if value is not None and abs(value) < 2**30)


def _unmatched_selections(region: Region) -> Iterator[tuple[Version, Node]]:
    """Each Where on values whose two sides are not those of a Where in the other version."""
    ours, theirs = (
        {
            node: (_side(version, node, 1, region), _side(version, node, 2, region))
            for node in version.nodes
            if node.op == "Where" and node.inputs[0] in version.graph.variables
        }
        for version in region.versions
    )
    for version, own, other in (region.reference, ours, theirs), (region.candidate, theirs, ours):
        yield from ((version, node) for node, sides in own.items() if sides not in other.values())


def _side(version: Version, where: Node, operand: int, region: Region) -> object:
    """What computes one operand of a Where, as far as nothing else needs it."""
    name = where.inputs[operand]
    if name in region.reads:
        return name
    needed, own = set(region.writes), []
    for node in reversed(version.nodes):
        if needed.isdisjoint(node.outputs):
            own.append(node)
        elif node is where:
            needed.update(other for index, other in enumerate(node.inputs) if index != operand)
        else:
            needed.update(node.reads)
    return _constant(version, name), [_description(version, node, weights=True) for node in own]


def _description(version: Version, node: Node, *, weights: bool = False) -> tuple[object, ...]:
    if weights:
        return node.signature, *(_constant(version, name) for name in node.inputs)
    return node.signature, *map(version.graph.scalar, node.inputs)


def _constant(version: Version, name: str) -> int | None:
    values = version.graph.constant(name)
    return None if values is None else hash(values.tobytes())


def _takes_both_sides(
    run: RegionRun, version: Version, condition: str, feeds: list[Arrays]
) -> bool:
    seen = set()
    with suppress(CannotRun):
        observe = run.observer(version, feeds[0], [condition])
        for feed in feeds:
            seen.update(np.unique(observe(feed)[condition]).tolist())
    return len(seen) == 2
