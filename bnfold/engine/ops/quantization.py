"""A quantized weight, `(integers - zero_points) * scales`.

The size of a fold's factor goes into the scales, which stay positive, and its sign into the
integers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bnfold.engine.ir.change import Array


@dataclass(frozen=True)
class Quantization:
    integers: Callable[[], NDArray[np.int64]]
    # Both broadcast against the integers.
    scales: Array
    zero_points: NDArray[np.int64]
    lowest: int
    highest: int
    # Scales that differ by less than this share are one, as a scale and its inverse leave them.
    rounding: float

    def values(self) -> NDArray[Any]:
        return (self.integers() - self.zero_points) * self.scales

    def scales_for(self, factor: Array) -> Array | None:
        """None if weights that share a scale would need different ones."""
        shared = tuple(axis for axis, size in enumerate(self.scales.shape) if size == 1)
        sizes = np.abs(factor)
        gain = sizes.max(shared, keepdims=True)
        if ((sizes > 0) & (sizes < gain * (1 - self.rounding))).any():
            return None
        return self.scales * np.where((gain == 0) | (np.abs(gain - 1) < self.rounding), 1, gain)

    def scaled(self, factor: Array) -> Quantization | None:
        """None if an integer has no opposite, as -128 has none around a zero point of 0."""
        scales = self.scales_for(factor)
        assert scales is not None
        signs = np.sign(factor).astype(np.int64)
        offsets = (self.integers() - self.zero_points) * signs
        choices = [self.zero_points]
        # Zero points that differ already may as well be mirrored, which keeps everything in range.
        mirrored = np.where(
            signs < 0, self.lowest + self.highest - self.zero_points, self.zero_points
        )
        if np.ptp(self.zero_points) and mirrored.shape == self.zero_points.shape:
            choices.append(mirrored)
        for zero_points in choices:
            integers = offsets + zero_points
            if self.lowest <= integers.min() and integers.max() <= self.highest:
                return replace(self, integers=integers.copy, scales=scales, zero_points=zero_points)
        return None
