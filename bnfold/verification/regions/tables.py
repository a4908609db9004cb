"""Look up every row of a table that differs between the versions of a region.

An input reaches a few rows of an embedding, so the indices are fed in its place.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from bnfold.arrays import Array, Arrays
from bnfold.errors import CannotRun
from bnfold.report.messages import Undecided
from bnfold.verification.numerics.findings import differing
from bnfold.verification.regions.graph import Lookup
from bnfold.verification.regions.region import Region, Version
from bnfold.verification.regions.region_run import RegionRun
from bnfold.verification.regions.sampling import Sampled

_ROWS_AT_ONCE = 2**12
_MAX_RUNS = 2**12
# A region with more nodes is hardly local, and its cost may grow faster than the rows.
_FEW_NODES = 16


def has_changed_tables(region: Region) -> bool:
    return any(_changed_lookups(region))


def look_up_all_rows(run: RegionRun, feed: Arrays, sampled: Sampled) -> None:
    """A row that differs goes into the findings of `sampled`, and one out of reach is noted."""
    done = set()
    for version, lookup, indices in _changed_lookups(run.region):
        if indices is not None and indices in done:
            continue
        done.add(indices)
        if indices is None or not _look_up(run, version, lookup, indices, feed, sampled):
            sampled.unexercised = Undecided.UNREACHED_ROWS(name=lookup.table)
        if differing(sampled.findings):
            return


def _changed_lookups(region: Region) -> Iterator[tuple[Version, Lookup, frozenset[str] | None]]:
    """Each with the names of its index in both versions, if those can be told."""
    for version, other in region.versions, region.versions[::-1]:
        ours, theirs = _lookups(version), _lookups(other)
        for position, lookup in enumerate(ours):
            if any(_is_same_table(version, lookup, other, twin) for twin in theirs):
                continue
            if lookup.index in region.reads:
                yield version, lookup, frozenset([lookup.index])
            elif len(ours) == len(theirs) and _can_feed(version, lookup, other, theirs[position]):
                yield version, lookup, frozenset([lookup.index, theirs[position].index])
            # Positions that follow from a size may have been stored for the sizes that can occur.
            elif lookup.index in version.graph.variables:
                yield version, lookup, None


def _lookups(version: Version) -> list[Lookup]:
    """Those of a constant table, by an index that is not constant."""
    lookups = [node.lookup for node in version.nodes if node.lookup]
    sized = version.graph.sized if lookups else set()
    return [found for found in lookups if found.index in sized and found.table not in sized]


def _can_feed(version: Version, lookup: Lookup, other: Version, twin: Lookup) -> bool:
    """Neither index has the name of another tensor in the other version."""
    if lookup.index == twin.index:
        return True
    return lookup.index not in other.graph.sized and twin.index not in version.graph.sized


def _is_same_table(version: Version, lookup: Lookup, other: Version, twin: Lookup) -> bool:
    """They are computed in the same way from the same constants."""
    ours, theirs = version.graph.nodes_for([lookup.table]), other.graph.nodes_for([twin.table])
    if [node.signature for node in ours] != [node.signature for node in theirs]:
        return False
    our_names = [lookup.table, *(name for node in ours for name in node.inputs)]
    their_names = [twin.table, *(name for node in theirs for name in node.inputs)]
    return all(
        not x or x in version.graph.producers or version.graph.stores_the_same(x, other.graph, y)
        for x, y in zip(our_names, their_names, strict=True)
    )


def _look_up(
    run: RegionRun,
    version: Version,
    lookup: Lookup,
    indices: frozenset[str],
    feed: Arrays,
    sampled: Sampled,
) -> bool:
    try:
        table = version.graph.constant(lookup.table)
        wanted = [lookup.table] if table is None else []
        if lookup.index not in feed:
            wanted.append(lookup.index)
        seen = feed | run.observer(version, feed, wanted)(feed) if wanted else feed
    except CannotRun:
        return False
    rows = (seen[lookup.table] if table is None else table).shape[lookup.axis]
    for batches in _batches_of_rows(seen[lookup.index], rows, len(version.nodes) <= _FEW_NODES):
        with suppress(CannotRun):
            for batch in batches:
                all_rows = feed | dict.fromkeys(sorted(indices), batch)
                compared = run.compare(f"all rows of {lookup.table}", all_rows, is_real=False)
                if differing(compared.findings):
                    sampled.findings = compared.findings
                    break
            return True
    return False


def _batches_of_rows(index: Array, rows: int, is_small: bool) -> Iterator[Iterator[Array]]:
    """Long batches if the region takes those, or else batches of the index's own shape."""
    shapes = [index.shape]
    if is_small and index.ndim:
        shapes.insert(0, (1,) * (index.ndim - 1) + (min(rows, _ROWS_AT_ONCE),))
    for shape in shapes:
        size = math.prod(shape)
        if size and rows <= size * _MAX_RUNS:
            yield _batches(shape, rows, index)


def _batches(shape: tuple[int, ...], rows: int, index: Array) -> Iterator[Array]:
    size = math.prod(shape)
    for start in range(0, rows, size):
        yield (np.arange(start, start + size) % rows).reshape(shape).astype(index.dtype)
