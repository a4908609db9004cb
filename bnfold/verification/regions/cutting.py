"""Cut two graphs into regions that must compute the same, and find those that differ.

A cut is a tensor that has one name in both graphs. If every region gives the same results from the
same cuts, then by induction so do the graphs, however deep they are and whatever they hold.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from bnfold.verification.numerics import tolerances as limits
from bnfold.verification.regions.graph import Outline, Step


@dataclass
class Side:
    """One graph's version of a region."""

    outline: Outline
    steps: list[Step]
    # The cuts that it reads, and those of them whose values matter rather than only their shapes.
    reads: list[str]
    value_reads: set[str]


@dataclass(eq=False)
class Region:
    writes: list[str]
    sides: tuple[Side, Side]
    # Control flow that is in both versions, and whose bodies are compared as graphs of their own.
    bodies: dict[Step, list[tuple[Outline, Outline]]] = field(default_factory=dict)
    paired: set[Step] = field(default_factory=set)

    @cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(name for side in self.sides for name in side.reads))

    @cached_property
    def key(self) -> tuple[tuple[str, ...], ...]:
        return tuple(self.writes), tuple(self.reads)

    def has(self, effect: str) -> bool:
        return any(step.effect == effect for side in self.sides for step in side.steps)

    @property
    def clips_otherwise(self) -> bool:
        ours, theirs = (
            [step.op for step in side.steps if step.effect == "clip"] for side in self.sides
        )
        return ours != theirs

    @cached_property
    def is_same(self) -> bool:
        """Both versions have the same steps and constants. Only their inner names may differ."""
        a, b = (side.outline for side in self.sides)
        constants = self._constants
        return constants is not None and all(a.stores_the_same(x, b, y) for x, y in constants)

    @cached_property
    def lone_constant(self) -> tuple[str, str] | None:
        """The one constant in which the versions differ, if nothing could make up for it."""
        a, b = (side.outline for side in self.sides)
        pairs = dict.fromkeys(() if self.has("normalize") else self._constants or ())
        unlike = [(x, y) for x, y in pairs if not a.stores_the_same(x, b, y)]
        return unlike[0] if len(unlike) == 1 else None

    @cached_property
    def _constants(self) -> list[tuple[str, str]] | None:
        """The constants of both versions side by side, if they have the same steps."""
        a, b = self.sides
        if len(a.steps) != len(b.steps):
            return None
        twins = {name: name for name in ("", *self.reads)}
        constants = [(name, name) for name in self.writes if name not in a.outline.producers]
        for ours, theirs in zip(a.steps, b.steps, strict=True):
            pairs = list(zip(ours.inputs, theirs.inputs, strict=False))
            if ours.bodies and ours not in self.bodies:
                if (ours.bodies, ours.captured) != (theirs.bodies, theirs.captured):
                    return None
                pairs += zip(ours.captured, theirs.captured, strict=True)
            if _signature(ours) != _signature(theirs):
                return None
            if any(twins[x] != y for x, y in pairs if x in twins):
                return None
            constants += [(x, y) for x, y in pairs if x not in twins]
            for x, y in zip(ours.outputs, theirs.outputs, strict=True):
                if x != y and (x in self.writes or y in self.writes):
                    return None
                twins.setdefault(x, y)
        return constants


def _signature(step: Step) -> tuple[object, ...]:
    return step.op, len(step.inputs), len(step.outputs), step.settings


def shared_tensors(a: Outline, b: Outline) -> set[str]:
    both = (name for name in a.variables if name in b.variables)
    return {name for name in both if a.can_cut(name) and b.can_cut(name)}


def cut(a: Outline, b: Outline, candidates: set[str]) -> list[Region]:
    """The regions in running order. Cuts are dropped until both versions read the same ones."""
    fixed, order = {*a.inputs, *b.inputs, *a.outputs}, {n: i for i, n in enumerate(a.variables)}
    cuts = candidates | fixed
    while True:
        groups = _group(a, b, cuts)
        regions = [Region(g, (_side(a, g, cuts), _side(b, g, cuts))) for g in groups]
        odd = (r.sides[0].value_reads ^ r.sides[1].value_reads for r in regions)
        # The latest may be computed from the others, so it goes first.
        dropped = {max(names - fixed, key=order.__getitem__) for names in odd if names - fixed}
        if not dropped:
            break
        cuts -= dropped
    for region in regions:
        _pair_bodies(region, cuts)
    return regions


def _group(a: Outline, b: Outline, cuts: set[str]) -> list[list[str]]:
    """The cuts that are written together, because they share a step in either graph."""
    parents: dict[object, object] = {}

    def root(item: object) -> object:
        while (parent := parents.setdefault(item, item)) != item:
            parents[item] = parents[parent]
            item = parent
        return item

    needed, inputs = set(a.outputs), {*a.inputs, *b.inputs}
    for outline in (a, b):
        wanted = set(outline.outputs)
        for step in reversed(outline.steps):
            if wanted.isdisjoint(step.outputs):
                continue
            wanted.update(step.inputs, step.captured)
            inner = [name for name in outline.variables_read_by(step) if name not in cuts]
            written = [name for name in step.outputs if name in cuts]
            for other in [*written, *(outline.producers[name] for name in inner)]:
                parents[root(other)] = root(step)
        needed |= wanted & cuts
    groups = defaultdict(list)
    for name in dict.fromkeys([*a.producers, *a.outputs]):
        if name in needed and name not in inputs:
            groups[root(name)].append(name)
    return list(groups.values())


def _side(outline: Outline, writes: Iterable[str], cuts: Collection[str]) -> Side:
    """All steps that the writes need, back to the cuts. That includes constants and shapes."""
    steps: dict[Step, None] = {}
    reads: dict[str, None] = {}
    value_reads: set[str] = set()
    seen: set[tuple[Step, bool]] = set()
    # Depth first, so that the order depends on the wiring alone and not on the file.
    pending = [(outline.producers[n], True, False) for n in writes if n in outline.producers][::-1]
    while pending:
        step, by_value, is_ready = pending.pop()
        if is_ready:
            steps[step] = None
        elif (step, by_value) not in seen:
            seen.add((step, by_value))
            pending.append((step, by_value, True))
            by_value &= step.effect != "size"
            for name in reversed([*step.inputs, *step.captured]):
                if name in cuts and name in outline.variables:
                    reads[name] = None
                    value_reads.update([name] * by_value)
                elif name in outline.producers:
                    pending.append((outline.producers[name], by_value, False))
    return Side(outline, list(steps), list(reads), value_reads)


def _pair_bodies(region: Region, cuts: set[str]) -> None:
    a, b = (side.outline for side in region.sides)
    ours, theirs = ([step for step in side.steps if step.bodies] for side in region.sides)
    for step, twin in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
        if _signature(step) != _signature(twin):
            continue
        read = [n for o, s in ((a, step), (b, twin)) for n in s.captured if n in o.variables]
        if cuts.issuperset(read) and (bodies := a.bodies(step, b, twin)):
            region.bodies[step] = bodies
            region.paired |= {step, twin}


def widened(regions: list[Region], failing: list[str]) -> set[str]:
    """The cuts to drop, in case failing ones merely have another meaning in the second graph.

    Then something after them must make up for that: a region that fails too, or a normalization.
    A difference that merely fades on its way to the outputs stays a difference.
    """
    if not failing:
        return set()
    readers, outputs = defaultdict(list), regions[0].sides[0].outline.outputs
    # A region that reads what it writes is fed values for both that need not go together.
    broken = (region for region in regions if not set(failing).isdisjoint(region.writes))
    if looped := {n for r in broken for n in r.writes if n in r.reads} - {*failing, *outputs}:
        return looped
    for region in regions:
        for name in region.sides[0].value_reads | region.sides[1].value_reads:
            readers[name].append(region)
    dropped: set[str] = set()
    # A failing cut that ends a widened region has to wait for that region's result.
    spared, failed = set(outputs), set(failing)
    for start in failing:
        if start in spared or start in dropped:
            continue
        passed, ends, pending = {start}, set[str](), [start]
        if normalized := _normalized(start, readers, outputs):
            (passed, ends), pending = normalized, []
        # Values that the first graph gives a cut may not show what the second does to its own.
        elif readers[start] and all(region.clips_otherwise for region in readers[start]):
            ends, pending = {name for region in readers[start] for name in region.writes}, []
        while pending:
            for name in (n for region in readers[pending.pop()] for n in region.writes):
                if name in failed and name != start:
                    ends.add(name)
                elif name not in passed and name not in outputs:
                    passed.add(name)
                    pending.append(name)
        if ends:
            dropped |= _leading_to(ends, passed, readers)
            spared |= ends
    return dropped


def _normalized(
    start: str, readers: dict[str, list[Region]], outputs: list[str]
) -> tuple[set[str], set[str]] | None:
    """The cuts on the way and at its ends, if every way leads to a normalization unclipped."""
    passed, ends, pending = {start}, set[str](), [start]
    while pending:
        if (name := pending.pop()) in outputs or len(passed) > limits.MAX_CUTS_TO_A_NORM:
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


def _leading_to(ends: set[str], among: set[str], readers: dict[str, list[Region]]) -> set[str]:
    sources = defaultdict(list)
    for name in among:
        for written in (n for region in readers[name] for n in region.writes):
            sources[written].append(name)
    found: set[str] = set()
    pending = list(ends)
    while pending:
        new = set(sources[pending.pop()]) - found
        found |= new
        pending += new
    return found
