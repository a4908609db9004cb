"""How the user wants models checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

from bnfold.errors import InputError
from bnfold.inputs.shapes import parse_shape

Shape = str | Sequence[int] | Mapping[str, Sequence[int]] | Sequence[str]


@dataclass(frozen=True)
class Settings:
    inputs: Any = None
    shape: Shape | None = None
    provider: str = "cpu"
    rtol: float | None = None
    atol: float | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    by_position: bool = False
    reference_provider: str | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be a finite number, zero or more, not {value}")
        self.shapes  # noqa: B018 - a bad shape should fail before the work starts

    def provider_of(self, *, is_reference: bool) -> str:
        return (is_reference and self.reference_provider) or self.provider

    @property
    def shapes(self) -> list[tuple[str | None, tuple[int, ...]]]:
        shape = () if self.shape is None else self.shape
        if isinstance(shape, Mapping):
            return [(name, parse_shape(_as_text(dims))[1]) for name, dims in shape.items()]
        is_one = isinstance(shape, str) or (len(shape) and isinstance(shape[0], Number))
        return [parse_shape(_as_text(one)) for one in ([shape] if is_one else shape)]


def _as_text(shape: Any) -> str:
    return shape if isinstance(shape, str) else "x".join(map(str, shape))
