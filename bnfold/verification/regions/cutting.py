"""Cut two graphs into regions that must compute the same.

A cut is a tensor that has one name in both graphs. If every region gives the same results from the
same cuts, then by induction so do the graphs, however deep they are and whatever they hold.
"""

from collections import defaultdict

from bnfold.verification.regions.graph import GraphAdapter, Node
from bnfold.verification.regions.region import Region, Version


def shared_tensors(a: GraphAdapter, b: GraphAdapter) -> set[str]:
    both = (name for name in a.variables if name in b.variables)
    return {name for name in both if a.can_cut(name) and b.can_cut(name)}


def cut(a: GraphAdapter, b: GraphAdapter, candidates: set[str]) -> list[Region]:
    """The regions in running order. Cuts are dropped until both versions read the same ones.

    An output that is dropped is still compared. It is only no longer fed to what reads it.
    """
    inputs = {*a.inputs, *b.inputs}
    order = {name: index for index, name in enumerate(a.variables)}
    cuts = candidates | inputs
    while True:
        regions = [
            Region(writes, _version(a, writes, cuts), _version(b, writes, cuts))
            for writes in _written_together(a, b, cuts)
        ]
        dropped = set()
        for region in regions:
            if unshared := (region.reference.value_reads ^ region.candidate.value_reads) - inputs:
                # The latest may be computed from the others, so it goes first.
                dropped.add(max(unshared, key=order.__getitem__))
        if not dropped:
            break
        cuts -= dropped
    for region in regions:
        _pair_bodies(region, cuts)
    return regions


def _written_together(a: GraphAdapter, b: GraphAdapter, cuts: set[str]) -> list[list[str]]:
    """The cuts and outputs in groups that share a node in either graph."""
    parents: dict[object, object] = {}

    def root(item: object) -> object:
        while (parent := parents.setdefault(item, item)) != item:
            parents[item] = parents[parent]
            item = parent
        return item

    needed, compared = set(a.outputs), cuts.union(a.outputs)
    for graph in (a, b):
        wanted = set(graph.outputs)
        for node in reversed(graph.nodes):
            if wanted.isdisjoint(node.outputs):
                continue
            wanted.update(node.reads)
            inner = [name for name in graph.variables_read_by(node) if name not in cuts]
            written = [name for name in node.outputs if name in compared]
            for other in [*written, *(graph.producers[name] for name in inner)]:
                parents[root(other)] = root(node)
        needed |= wanted & cuts
    needed -= {*a.inputs, *b.inputs}
    groups = defaultdict(list)
    for name in dict.fromkeys([*a.producers, *a.outputs]):
        if name in needed:
            groups[root(name)].append(name)
    return list(groups.values())


def _version(graph: GraphAdapter, writes: list[str], cuts: set[str]) -> Version:
    """All nodes that the writes need, back to the cuts. That includes constants and shapes."""
    nodes: dict[Node, None] = {}
    reads: dict[str, None] = {}
    value_reads: set[str] = set()
    seen: set[tuple[Node, bool]] = set()
    # Values that were fed for a cut that it writes would not go with its other inputs.
    own = set(writes)
    # Depth first, so that the order depends on the wiring alone and not on the file. Each entry is
    # a node, whether its values matter, and whether its operands have been visited.
    pending = [(graph.producers[n], True, False) for n in writes if n in graph.producers][::-1]
    while pending:
        node, by_value, is_ready = pending.pop()
        if is_ready:
            nodes[node] = None
        elif (node, by_value) not in seen:
            seen.add((node, by_value))
            pending.append((node, by_value, True))
            reads_values = by_value and node.effect != "size"
            for name in reversed(node.reads):
                if name in cuts and name in graph.variables and name not in own:
                    reads[name] = None
                    if reads_values:
                        value_reads.add(name)
                elif name in graph.producers:
                    pending.append((graph.producers[name], reads_values, False))
    return Version(graph, list(nodes), list(reads), value_reads)


def _pair_bodies(region: Region, cuts: set[str]) -> None:
    a, b = region.reference.graph, region.candidate.graph
    ours = [node for node in region.reference.nodes if node.bodies]
    theirs = [node for node in region.candidate.nodes if node.bodies]
    if len(ours) != len(theirs):
        return
    for node, twin in zip(ours, theirs, strict=True):
        captured = {name for name in node.captured if name in a.variables}
        captured |= {name for name in twin.captured if name in b.variables}
        is_alike = node.signature == twin.signature and captured <= cuts
        if is_alike and (bodies := a.bodies(node, b, twin)):
            region.bodies[node] = bodies
            region.paired |= {node, twin}
