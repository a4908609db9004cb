"""A quantized weight, `(codes - zero_points) * steps`.

The size of a scale goes into the steps, which stay positive, and its sign into the codes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bnfold.engine.change import Array


@dataclass(frozen=True)
class Grid:
    codes: Callable[[], NDArray[np.int64]]
    # Both broadcast against the codes.
    steps: Array
    zero_points: NDArray[np.int64]
    lowest: int
    highest: int
    # Scales that differ by less than this share are one, as a scale and its inverse leave them.
    rounding: float

    def values(self) -> NDArray[Any]:
        return (self.codes() - self.zero_points) * self.steps

    def steps_for(self, scale: Array) -> Array | None:
        """None if weights that share a step would need different ones. `scale` is like `steps`."""
        shared = tuple(axis for axis, size in enumerate(self.steps.shape) if size == 1)
        sizes = np.abs(scale)
        gain = sizes.max(shared, keepdims=True)
        if ((sizes > 0) & (sizes < gain * (1 - self.rounding))).any():
            return None
        return self.steps * np.where((gain == 0) | (np.abs(gain - 1) < self.rounding), 1, gain)

    def scaled(self, scale: Array) -> Grid | None:
        """None if a code has no opposite, as -128 has none around a zero point of 0."""
        steps, signs, zeros = (
            self.steps_for(scale),
            np.sign(scale).astype(np.int64),
            self.zero_points,
        )
        assert steps is not None
        offsets = (self.codes() - zeros) * signs
        # Zero points that differ already may as well be mirrored, which keeps every code in range.
        mirrored = np.where(signs < 0, self.lowest + self.highest - zeros, zeros)
        for choice in (
            [zeros, mirrored] if np.ptp(zeros) and mirrored.shape == zeros.shape else [zeros]
        ):
            codes = offsets + choice
            if self.lowest <= codes.min() and codes.max() <= self.highest:
                return replace(self, codes=codes.copy, steps=steps, zero_points=choice)
        return None
