"""Shape guards: the conditions on input sizes under which a trace holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

Sizes = Sequence[Sequence[Any]]


@cache
def compiled(source: str) -> Callable[[Sizes], Any]:
    """The source is torch's, or was pickled with a model and is trusted as that is."""
    return eval(f"lambda shapes: {source}", {"torch": torch, "math": math})


@dataclass(frozen=True)
class Conditions:
    # The shape of each input. A string names a size that is free.
    shapes: tuple[tuple[int | str, ...], ...]
    # Python expressions, such as `shapes[0][3] >= 128`.
    sources: tuple[str, ...]

    @staticmethod
    def of(shapes: Sequence[tuple[int | str, ...]], recorded: Sequence[str]) -> Conditions:
        """Besides what torch has recorded, fixed sizes must stay, and equal ones stay equal."""
        first: dict[object, str] = {}
        sources = [f"len(shapes[{index}]) == {len(shape)}" for index, shape in enumerate(shapes)]
        for index, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                here = f"shapes[{index}][{axis}]"
                same = size if isinstance(size, int) else first.setdefault(size, here)
                if same != here:
                    sources.append(f"{here} == {same}")
        return Conditions(tuple(shapes), tuple(dict.fromkeys([*sources, *recorded])))

    @property
    def has_fixed_batch(self) -> bool:
        return bool(self.shapes[0]) and isinstance(self.shapes[0][0], int)

    def broken_by(self, shapes: Sizes) -> list[str]:
        return [source for source in self.sources if not holds(source, shapes)]

    def all_at_once(self) -> Callable[[Sizes], Any]:
        return compiled(" and ".join(f"({source})" for source in self.sources))


def holds(source: str, shapes: Sizes) -> bool:
    try:
        return bool(compiled(source)(shapes))
    except (ArithmeticError, IndexError):
        return False
