"""What a trace assumed of its free sizes: in words, and as sizes to run on either side.

ONNX has no guards, and nor has a user's class, so a result may be silently wrong where one of the
conditions fails. Many of them are harmless, and only a run can tell which.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from bnfold.arrays import format_shape
from bnfold.torch_model.conditions import Conditions, holds

InputShapes = list[tuple[int, ...]]

# Conditions on remainders show within this many sizes of the example.
_NEAR = 64
_FARTHEST = 2**16
# A size is run if it has at most this many values, or this many times the example's.
_MAX_VALUES, _MAX_GROWTH = 2**21, 16
_MAX_RUNS_PER_SIZE = 12
# What torch assumes of any size, and of those that a kernel must fit into.
_ROUTINE = re.compile(r"(!=|>=|>) [01]\b")
_SMALL = 8
# A batch that must stay under this is not worth calling dynamic.
_USEFUL_BATCH = 128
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


class ShapeGuards:
    def __init__(
        self,
        conditions: Conditions,
        example: InputShapes,
        names: Sequence[str],
        tolerates: Literal["bounds", "wide_batches", "anything"],
    ) -> None:
        """`tolerates` says under which conditions a result is worth having, with a warning."""
        self._conditions, self._example, self._names = conditions, example, names
        self._tolerates = tolerates
        self._wrong_at: dict[str, str] = {}
        self._places = {
            symbol: (index, axis)
            for index, shape in reversed(list(enumerate(conditions.shapes)))
            for axis, symbol in enumerate(shape)
            if isinstance(symbol, str)
        }
        self._edges = [
            edge
            for symbol in self._places
            for source in conditions.sources
            if self._reads(source, symbol)
            for step in (1, -1)
            if (edge := self._edge(source, symbol, step) or self._edge(source, symbol, step, True))
        ]

    def sizes_to_run(self) -> Iterator[list[InputShapes]]:
        """Lists of shapes, of each of which the first that the original takes is enough."""
        sides = [symbol for symbol, (_, axis) in self._places.items() if axis]
        for symbol in self._places:
            edges = {e.size: e for e in self._edges if e.symbol == symbol and self._can_run(e)}
            for edge in sorted(edges.values(), key=self._is_routine)[:_MAX_RUNS_PER_SIZE]:
                # The model may need a multiple of something, and its other conditions say of what.
                sizes = range(edge.size, max(edge.size + edge.step * 2 * _NEAR, 0), edge.step)
                beyond = (self._with({symbol: size}) for size in sizes)
                valid = (s for s in beyond if self._conditions.broken_by(s) == [edge.source])
                yield [self._outside(edge), *islice(valid, 1)]
                # A test of two sizes stops at the first that decides it, and records only that.
                if symbol in sides and sides[1:] and not self._is_routine(edge):
                    yield [
                        s for s in [self._with(dict.fromkeys(sides, edge.size))] if self._fits(s)
                    ]
                if edge.is_bound and not self._is_routine(edge):
                    yield [self._with({symbol: edge.size - edge.step})]
        if sides and self._tolerates != "anything":
            for more in _OTHER_REMAINDERS:
                yield [self._with({s: self._size(s) + more[i % 2] for i, s in enumerate(sides)})]

    def beyond_reach(self) -> list[str]:
        """Conditions that fail only at sizes too large to run."""
        return [self._words(edge) for edge in self._edges if not self._can_run(edge)]

    def notable(self) -> list[str]:
        return list(dict.fromkeys(self._words(e) for e in self._edges if not self._is_routine(e)))

    def broken_limit(self, shapes: InputShapes) -> str | None:
        edges = self._edges_towards(shapes)
        words = self._all_words(edges)
        if self._tolerates == "anything" and self._conditions.broken_by(shapes):
            sizes = self._wrong_at.setdefault(words, " and ".join(map(format_shape, shapes)))
            return f"{words or 'some sizes'}, and is wrong at others such as {sizes}"
        is_wide = self._tolerates == "bounds" or all(e.size > _USEFUL_BATCH for e in edges)
        are_bounds = all(edge.is_bound or self._is_routine(edge) for edge in edges)
        return words if edges and is_wide and are_bounds else None

    def suspected_cause(self, shapes: InputShapes) -> str:
        words = self._all_words(self._edges_towards(shapes))
        return f"the trace holds for {words}" if words else "the result depends on a size"

    def _edges_towards(self, shapes: InputShapes) -> list[Edge]:
        broken = self._conditions.broken_by(shapes)
        edges = [e for e in self._edges if e.source in broken and self._is_towards(e, shapes)]
        return [edge for edge in edges if not self._is_routine(edge)] or edges[:1]

    def _all_words(self, edges: list[Edge]) -> str:
        return " and ".join(dict.fromkeys(map(self._words, edges)))

    def _reads(self, source: str, symbol: str) -> bool:
        places = re.findall(r"shapes\[(\d+)\]\[(\d+)\]", source)
        return any(self._conditions.shapes[int(i)][int(axis)] == symbol for i, axis in places)

    def _edge(self, source: str, symbol: str, step: int, jointly: bool = False) -> Edge | None:
        start, sides = self._size(symbol), [s for s, (_, axis) in self._places.items() if axis]
        others = tuple(s for s in sides if jointly and s != symbol and self._reads(source, s))
        if jointly and not (others and symbol in sides):
            return None

        def fails(size: int) -> bool:
            return not holds(source, self._with(dict.fromkeys((symbol, *others), size)))

        named = (int(n) + off for n in re.findall(r"\d+", source) for off in (-1, 0, 1))
        far = (round(start * 2 ** (step * power / 2)) for power in range(1, 32))
        sizes = {*range(start - _NEAR, start + _NEAR + 1), *named, *far}
        sizes = {n for n in sizes if 0 < n < _FARTHEST and (n - start) * step > 0}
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
            for symbols, shape in zip(self._conditions.shapes, self._example, strict=True)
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
        return edge.step < 0 and (edge.size < _SMALL or bool(_ROUTINE.search(edge.source)))

    def _words(self, edge: Edge) -> str:
        others = [symbol for symbol in self._places if self._reads(edge.source, symbol)]
        if (edge.is_bound or self._is_routine(edge)) and others == [edge.symbol]:
            side = "less" if edge.step > 0 else "more"
            return (
                f"a {self._title(*self._places[edge.symbol])} of {edge.size - edge.step} or {side}"
            )
        place = r"shapes\[(\d+)\]\[(\d+)\]"
        return "sizes with " + re.sub(
            place,
            lambda m: self._title(int(m[1]), int(m[2])),
            edge.source.replace("torch.sym_", ""),
        )

    def _title(self, index: int, axis: int) -> str:
        shape = self._conditions.shapes[index]
        free = [at for at in range(1, len(shape)) if isinstance(shape[at], str)]
        titles = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
        sides = list(range(2, len(shape))) if 1 not in free else free
        title = dict(zip(sides, titles.get(len(sides), ()), strict=False)).get(axis, f"size {axis}")
        title = title if axis else "batch"
        return f"{self._names[index]} {title}" if len(self._names) > 1 and axis else title
