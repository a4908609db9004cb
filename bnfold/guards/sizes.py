"""What a trace assumed of its free sizes: in words, and as sizes to run on either side.

An exported file may be wrong where one of the conditions fails, and then needs a guard. Many of
them are harmless, and only a run can tell which.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from bnfold.guards.assumptions import Assumption
from bnfold.torch_model.conditions import Conditions, holds

InputShapes = list[tuple[int, ...]]

# Conditions on remainders show within this many sizes of the example.
_NEAR = 64
_FARTHEST = 2**24
# A size is run if it has at most this many values, or this many times the example's.
_MAX_VALUES, _MAX_GROWTH = 2**21, 16
_MORE_THAN_ONE = re.compile(r"(!=|>=|>) [01]\b")
# A bound under this is mostly that of a kernel, which must fit into the input.
_SMALL = 8
# For the other sides of an input, the first of these that fits.
_LARGE = (2048, 1024, 512, 256, 128)
# Just past a bound, a crop or a remainder may still do nothing.
_FURTHER = (33, 32, 64)
# The step to ONNX can assume more than the trace did, as adaptive pooling does.
_OTHER_REMAINDERS = ((1, 1), (2, 3))


@dataclass(frozen=True)
class Edge:
    """The size nearest to the example's, on one side, at which a condition fails."""

    source: str
    symbol: str
    size: int
    step: int
    # It fails from there on.
    is_bound: bool
    # The other sides have to move with it, as for a minimum of them.
    others: tuple[str, ...] = ()

    @property
    def wants_more_than_one(self) -> bool:
        """torch assumes that of every size in a trace."""
        return self.step < 0 and bool(_MORE_THAN_ONE.search(self.source))


class ShapeGuards:
    def __init__(self, conditions: Conditions, example: InputShapes, names: Sequence[str]) -> None:
        self.conditions, self._example, self._names = conditions, example, names
        self._places = {
            symbol: (index, axis)
            for index, shape in reversed(list(enumerate(conditions.shapes)))
            for axis, symbol in enumerate(shape)
            if isinstance(symbol, str)
        }
        self._sides = [symbol for symbol, (_, axis) in self._places.items() if axis]
        self._edges = [
            edge
            for symbol in self._places
            for source in conditions.sources
            if self._reads(source, symbol)
            for step in (1, -1)
            if (edge := self._edge(source, symbol, step) or self._edge(source, symbol, step, True))
        ]
        # The conditions that need a guard. What cannot be run cannot be shown harmless.
        self.needed = list(dict.fromkeys(e.source for e in self._edges if not self._can_run(e)))

    def assumptions(self) -> list[Assumption]:
        return [Assumption("size", self._words(each), expression=each) for each in self.needed]

    def guarding_all(self) -> ShapeGuards:
        """For when nothing is run: all but what torch assumes of any size."""
        return self._with_needed([e.source for e in self._edges if not e.wants_more_than_one])

    def guarding(self, wrong: list[InputShapes], right: list[InputShapes]) -> ShapeGuards:
        """Against the shapes at which a file was wrong. A bound may move past a right one."""
        needed = []
        for edge in (edge for shapes in wrong for edge in self._edges_towards(shapes)):
            index, axis = self._places[edge.symbol]
            is_spared = self._outside(edge) in right and all(
                shapes[index][axis] != edge.size for shapes in wrong
            )
            if is_spared and edge.is_bound and self._symbols_in(edge.source) == [edge.symbol]:
                needed.append(f"({edge.source}) or shapes[{index}][{axis}] == {edge.size}")
            else:
                needed.append(edge.source)
        return self._with_needed(needed)

    def without_harmless(self, wrong: list[InputShapes], right: list[InputShapes]) -> Conditions:
        """A condition goes if a run that breaks it was right, and none was wrong."""
        broken_by = self.conditions.broken_by
        harmless = {source for shapes in right for source in broken_by(shapes)}
        harmless -= {*self.needed, *(source for shapes in wrong for source in broken_by(shapes))}
        sources = tuple(source for source in self.conditions.sources if source not in harmless)
        return replace(self.conditions, sources=sources)

    def is_guarded(self, shapes: InputShapes) -> bool:
        return not all(holds(source, shapes) for source in self.needed)

    def pinned_axes(self) -> list[tuple[int, int]]:
        """The inputs and axes that the guards hold to about the example's size."""

        def is_pinned(symbol: str) -> bool:
            return all(
                self.is_guarded(self._with({s: math.ceil(factor * self._size(s)) for s in moved}))
                for factor in (0.5, 2, 3)
                for moved in ([symbol], self._sides)
            )

        return [self._places[symbol] for symbol in self._sides if is_pinned(symbol)]

    def sizes_to_run(self) -> list[list[InputShapes]]:
        """Lists of unguarded shapes, of each of which the first that the module takes is enough."""
        return [[s for s in each if not self.is_guarded(s)] for each in self._around_edges()]

    def _around_edges(self) -> Iterator[list[InputShapes]]:
        sides = self._sides
        for symbol in self._places:
            edges = {e.size: e for e in self._edges if e.symbol == symbol and self._can_run(e)}
            for edge in sorted(edges.values(), key=self._is_routine):
                # The model may need a multiple of something, and its other conditions say of what.
                sizes = range(edge.size, max(edge.size + edge.step * 2 * _NEAR, 0), edge.step)
                beyond = (self._with({symbol: size}) for size in sizes)
                valid = (s for s in beyond if self.conditions.broken_by(s) == [edge.source])
                yield [self._outside(edge), *islice(valid, 1)]
                if not self._is_routine(edge):
                    if edge.is_bound:
                        yield [self._with({symbol: edge.size - edge.step})]
                    yield from self._far_side(edge)
        if sides:
            for more in _OTHER_REMAINDERS:
                yield [self._with({s: self._size(s) + more[i % 2] for i, s in enumerate(sides)})]

    def notable(self) -> list[Edge]:
        """Where conditions fail that go beyond what torch assumes of any size."""
        return [edge for edge in self._edges if not self._is_routine(edge)]

    def _with_needed(self, more: list[str]) -> ShapeGuards:
        other = copy.copy(self)
        other.needed = list(dict.fromkeys([*more, *self.needed]))
        return other

    def _far_side(self, edge: Edge) -> Iterator[list[InputShapes]]:
        """A test of two sizes stops at the first that decides it, and records only that."""
        others = [symbol for symbol in self._sides if symbol != edge.symbol]
        if others and self._places[edge.symbol][1]:
            at_edge = {edge.symbol: edge.size}
            for sizes in [edge.size], _LARGE if edge.is_bound else []:
                choices = (self._with(dict.fromkeys(others, n) | at_edge) for n in sizes)
                yield list(filter(self._fits, choices))
        if edge.is_bound:
            further = (max(edge.size + edge.step * n, _SMALL) for n in _FURTHER)
            yield [self._with(dict.fromkeys((edge.symbol, *edge.others), n)) for n in further]

    def _symbols_in(self, source: str) -> list[str]:
        return [symbol for symbol in self._places if self._reads(source, symbol)]

    def _edges_towards(self, shapes: InputShapes) -> list[Edge]:
        broken = self.conditions.broken_by(shapes)
        edges = [e for e in self._edges if e.source in broken and self._is_towards(e, shapes)]
        notable = {edge.source for edge in self.notable()}
        return [edge for edge in edges if edge.source in notable] or edges[:1]

    def _reads(self, source: str, symbol: str) -> bool:
        places = re.findall(r"shapes\[(\d+)\]\[(\d+)\]", source)
        return any(self.conditions.shapes[int(i)][int(axis)] == symbol for i, axis in places)

    def _edge(self, source: str, symbol: str, step: int, jointly: bool = False) -> Edge | None:
        start, sides = self._size(symbol), self._sides
        others = tuple(s for s in sides if jointly and s != symbol and self._reads(source, s))
        if jointly and not (others and symbol in sides):
            return None

        def fails(size: int) -> bool:
            return not holds(source, self._with(dict.fromkeys((symbol, *others), size)))

        sizes = [n for n in _telling_sizes(source, start, _NEAR) if (n - start) * step > 0]
        inside = start
        for outside in sorted(sizes, reverse=step < 0):
            if fails(outside):
                while abs(outside - inside) > 1:
                    middle = (inside + outside) // 2
                    inside, outside = (inside, middle) if fails(middle) else (middle, outside)
                further = (outside + step * n for n in range(1, _NEAR))
                return Edge(
                    source, symbol, outside, step, all(fails(n) for n in further if n > 0), others
                )
            inside = outside
        return None

    def _size(self, symbol: str) -> int:
        index, axis = self._places[symbol]
        return self._example[index][axis]

    def _with(self, sizes: dict[str, int]) -> InputShapes:
        return [
            tuple(sizes.get(str(dim), n) for dim, n in zip(symbols, shape, strict=True))
            for symbols, shape in zip(self.conditions.shapes, self._example, strict=True)
        ]

    def _outside(self, edge: Edge) -> InputShapes:
        return self._with(dict.fromkeys((edge.symbol, *edge.others), edge.size))

    def _is_towards(self, edge: Edge, shapes: InputShapes) -> bool:
        index, axis = self._places[edge.symbol]
        return (shapes[index][axis] - self._size(edge.symbol)) * edge.step > 0

    def _can_run(self, edge: Edge) -> bool:
        return self._fits(self._outside(edge))

    def _fits(self, shapes: InputShapes) -> bool:
        room = max(_MAX_VALUES, _MAX_GROWTH * sum(map(math.prod, self._example)))
        return sum(map(math.prod, shapes)) <= room

    def _is_routine(self, edge: Edge) -> bool:
        return edge.wants_more_than_one or (edge.step < 0 and edge.size < _SMALL)

    def _words(self, source: str) -> str:
        """The condition itself, unless a plain phrase means the same."""
        symbol, *others = self._symbols_in(source)
        if not others and (phrase := self._phrase(source, symbol)):
            return f"a {self._title(*self._places[symbol])} {phrase}"
        place, plain = r"shapes\[(\d+)\]\[(\d+)\]", source.replace("torch.sym_", "")
        return "sizes with " + re.sub(place, lambda m: self._title(int(m[1]), int(m[2])), plain)

    def _phrase(self, source: str, symbol: str) -> str | None:
        sizes = _telling_sizes(source, self._size(symbol), 4 * _NEAR)
        good = [size for size in sizes if holds(source, self._with({symbol: size}))]
        below, above = (self._edge(source, symbol, step) for step in (-1, 1))
        low, high = below.size + 1 if below else 1, above.size - 1 if above else _FARTHEST
        if below and below.wants_more_than_one:
            good = [size for size in good if size >= low]
        if good == [size for size in sizes if low <= size <= high]:
            if below and above:
                return f"of {low}" if low == high else f"from {low} to {high}"
            return f"of {low} or more" if below else f"of {high} or less"
        factor = math.gcd(*good)
        are_multiples = good == [size for size in sizes if size % factor == 0]
        return f"that is a multiple of {factor}" if are_multiples else None

    def _title(self, index: int, axis: int) -> str:
        shape = self.conditions.shapes[index]
        free = [at for at in range(1, len(shape)) if isinstance(shape[at], str)]
        titles = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
        sides = list(range(2, len(shape))) if 1 not in free else free
        title = dict(zip(sides, titles.get(len(sides), ()), strict=False)).get(axis, f"size {axis}")
        title = title if axis else "batch"
        batches = {symbol for symbol, (_, at) in self._places.items() if not at}
        is_ambiguous = len(self._names) > 1 if axis else len(batches) > 1
        return f"{self._names[index]} {title}" if is_ambiguous else title


def _telling_sizes(source: str, start: int, near: int) -> list[int]:
    """Those near the example's, those that the condition names, and ever further ones."""
    named = (int(n) + off for n in re.findall(r"\d+", source) for off in (-1, 0, 1))
    far = (round(start * 2 ** (power / 2)) for power in range(-47, 48))
    sizes = {*range(start - near, start + near + 1), *named, *far}
    return sorted(size for size in sizes if 0 < size < _FARTHEST)
