"""Compare a region on values like those that the model gives it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from bnfold.arrays import Array, Arrays, is_float
from bnfold.errors import CannotRun
from bnfold.inputs.perturbations import with_live_channels
from bnfold.report.messages import Undecided
from bnfold.verification.numerics.conclusiveness import Inconclusive
from bnfold.verification.numerics.findings import Findings, differing
from bnfold.verification.regions.region import Region
from bnfold.verification.regions.region_run import Compared, RegionRun

SYNTHETIC = "synthetic values"
# A region is run until it has given this many values, since half may be clipped, or this often.
_ENOUGH_VALUES = 2**12
_MAX_RUNS = 4


@dataclass
class Sampled:
    """What the runs of one region have shown."""

    findings: Findings = field(default_factory=dict)
    # Why the runs show nothing about some of the tensors that it writes.
    inconclusive: dict[str, Inconclusive] = field(default_factory=dict)
    # Why it could not be run, or what in it was not exercised.
    obstacle: object = None
    unexercised: object = None
    # The first value that each tensor had, to see whether one with a single value ever changes.
    _first: dict[str, Array] = field(default_factory=dict)

    def add(self, compared: Compared) -> None:
        is_first = not self._first
        for name, finding in compared.findings.items():
            if is_first and finding.inconclusive:
                self.inconclusive[name] = finding.inconclusive
            value = compared.values[name].reshape(-1)[:1].copy()
            has_changed = not np.array_equal(self._first.setdefault(name, value), value)
            is_revived = has_changed and finding.inconclusive is Inconclusive.DEAD
            if is_revived or not finding.inconclusive:
                self.inconclusive.pop(name, None)


def sample(
    run: RegionRun, label: str, values: Arrays, *, exactly: bool
) -> tuple[Sampled, Arrays, Arrays]:
    """On `values`, with synthetic ones for any that are missing, empty or do not fit.

    Also returns what the region was fed, and what the reference's version computed.
    """
    obstacle: object = None
    for feed, is_real in feeds_for(run.region, values, exactly=exactly):
        sampled = Sampled()
        try:
            variants = [feed] if exactly else _variants(run.region, feed, is_real, sampled)
            computed = _compare(run, label if is_real else SYNTHETIC, variants, is_real, sampled)
        except CannotRun as error:
            obstacle = obstacle or error.args[0]
        else:
            return sampled, feed, computed
    unknown = ", ".join(name for name in run.region.reads if name not in values)
    return Sampled(obstacle=obstacle or Undecided.NO_SYNTHETIC_VALUES(names=unknown)), {}, {}


def feeds_for(region: Region, values: Arrays, *, exactly: bool) -> Iterator[tuple[Arrays, bool]]:
    """Each with whether it is real."""
    graph, nodes = region.reference.graph, region.reference.nodes
    known = {name: values[name] for name in region.reads if name in values}
    unknown = [name for name in region.reads if name not in known]
    if not unknown:
        if not exactly and any(not x.size for x in known.values()):
            yield {name: _filled(x) for name, x in known.items()}, False
        yield known, True
    elif known:
        yield from ((known | more, False) for more in graph.synthetic_feeds(nodes, unknown))
    yield from ((feed, False) for feed in graph.synthetic_feeds(nodes, region.reads))


def _filled(x: Array) -> Array:
    """An empty tensor exercises nothing."""
    if x.size:
        return x
    shape = [size or 2 for size in x.shape]
    noise = np.random.default_rng(0).standard_normal(shape)
    return noise.astype(x.dtype) if is_float(x.dtype) else np.zeros(shape, x.dtype)


def is_probabilities(region: Region, name: str) -> bool:
    """A tool may rely on a Softmax's sum of one."""
    producer = region.reference.graph.producers.get(name)
    return producer is not None and producer.op == "Softmax"


def _variants(region: Region, feed: Arrays, is_real: bool, so_far: Sampled) -> Iterator[Arrays]:
    rng = np.random.default_rng(0)
    for _ in range(_MAX_RUNS):
        yield {
            name: x if is_real and is_probabilities(region, name) else with_live_channels(x, rng)
            for name, x in feed.items()
        }
    # A mask that marks nothing leaves one side of a Where unseen.
    masks = [name for name, x in feed.items() if x.ndim and _only_selects(region, name)]
    if masks and so_far.inconclusive:
        yield feed | {name: rng.random(feed[name].shape) < 0.5 for name in masks}


def _only_selects(region: Region, name: str) -> bool:
    """Other readers, such as NonZero, may not take every mask."""
    readers = [node for node in region.reference.nodes if name in node.reads]
    return bool(readers) and all(n.op == "Where" and n.inputs[0] == name for n in readers)


def _compare(
    run: RegionRun, label: str, variants: Iterable[Arrays], is_real: bool, sampled: Sampled
) -> Arrays:
    """It adds to `sampled`."""
    count = 0
    for feed in variants:
        compared = run.compare(label, feed, is_real=is_real)
        if differing(compared.findings) or not sampled.findings or sampled.inconclusive:
            sampled.findings = compared.findings
        sampled.add(compared)
        _drop_harmless(sampled, run.region)
        count += min((y.size for y in compared.values.values()), default=0)
        if differing(compared.findings) or (count >= _ENOUGH_VALUES and not sampled.inconclusive):
            break
    return compared.values


def _drop_harmless(sampled: Sampled, region: Region) -> None:
    if region.is_same:
        # Only the provider differs, so agreeing on the values at hand is all that is asked.
        sampled.inconclusive.clear()
    elif not region.has("clip"):
        # Without clipping, a constant result is simply what the region computes.
        harmless = Inconclusive.DEAD, Inconclusive.SATURATED
        sampled.inconclusive = {
            n: why for n, why in sampled.inconclusive.items() if why not in harmless
        }
