"""A failing cut may merely have another meaning in the second graph.

Then something after it must make up for that: a region that fails too, one with other activations,
or a normalization. A difference that merely fades on its way to the outputs stays a difference.
"""

from collections import defaultdict

from bnfold.verification.regions.region import Region

# Enough to reach the Softmax from a key's bias in an attention.
_MAX_CUTS_TO_A_NORM = 12

Readers = dict[str, list[Region]]


def cuts_to_drop(regions: list[Region], failing: list[str]) -> set[str]:
    if not failing:
        return set()
    outputs, failed = set(regions[0].reference.graph.outputs), set(failing)
    readers: Readers = defaultdict(list)
    for region in regions:
        for name in region.reference.value_reads | region.candidate.value_reads:
            readers[name].append(region)
    dropped: set[str] = set()
    # A failing cut that ends a widened region has to wait for that region's result.
    spared = outputs.copy()
    for start in failing:
        if start not in spared and start not in dropped:
            passed, ends = _compensations(start, readers, failed, outputs)
            dropped |= _leading_to(ends, passed, readers)
            spared |= ends
    return dropped


def swallowed(regions: list[Region], failing: list[str]) -> set[str]:
    """Failing cuts that widening has left inside a region, along with all that reads them."""
    read = {name for r in regions for name in (*r.reference.reads, *r.candidate.reads)}
    return set(failing) - read - {name for r in regions[:1] for name in r.reference.graph.outputs}


def _compensations(
    start: str, readers: Readers, failed: set[str], outputs: set[str]
) -> tuple[set[str], set[str]]:
    """The cuts on the way to whatever could make up for `start`, and the cuts that those write."""
    if normalized := _normalized(start, readers, outputs):
        return normalized
    # Values that the first graph gives a cut may not show what the second does to its own.
    if readers[start] and all(region.has_other_activations for region in readers[start]):
        return {start}, {name for region in readers[start] for name in region.writes}
    passed, pending = {start}, [start]
    ends: set[str] = set()
    while pending:
        for name in (name for region in readers[pending.pop()] for name in region.writes):
            if name in failed and name != start:
                ends.add(name)
            elif name not in passed and name not in outputs:
                passed.add(name)
                pending.append(name)
    return passed, ends


def _normalized(
    start: str, readers: Readers, outputs: set[str]
) -> tuple[set[str], set[str]] | None:
    """None unless every path leads to a normalization, with no clipping on the way."""
    passed, pending = {start}, [start]
    ends: set[str] = set()
    while pending:
        name = pending.pop()
        if name in outputs or len(passed) > _MAX_CUTS_TO_A_NORM:
            return None
        for region in readers[name]:
            if region.has("normalize"):
                ends.update(region.writes)
            elif region.has("clip"):
                return None
            else:
                pending += set(region.writes) - passed
                passed.update(region.writes)
    return (passed, ends) if ends else None


def _leading_to(ends: set[str], among: set[str], readers: Readers) -> set[str]:
    sources = defaultdict(list)
    for name in among:
        for region in readers[name]:
            for written in region.writes:
                sources[written].append(name)
    found: set[str] = set()
    pending = list(ends)
    while pending:
        new = set(sources[pending.pop()]) - found
        found |= new
        pending += new
    return found
