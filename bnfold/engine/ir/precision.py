"""What each floating-point format can take."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bnfold.engine.ir.change import ZERO, Array


@dataclass(frozen=True)
class Precision:
    dtype: np.dtype[Any]
    # How much larger than a tensor's own values a shift may be, if it has to be taken out again.
    # Rounding errors grow by this factor.
    max_cancellation: float
    # How far a tensor may be scaled, up or down, if the scale has to be taken out again.
    max_gain: float

    @property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)

    @property
    def smallest_normal(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).smallest_normal)

    def unless_cancelled(self, total: Array, term: Array) -> Array:
        """Zero for a sum that is only the rounding of its terms, in every channel."""
        # In 16 bits, that much rounding could be a real value.
        unit = min(float(ml_dtypes.finfo(self.dtype).eps), float(np.finfo(np.float32).eps))
        return ZERO if np.abs(total).max() <= 8 * unit * np.abs(term).max() else total

    def holds(self, *arrays: Array) -> bool:
        largest = self.largest
        return all((np.abs(array) <= largest).all() for array in arrays)

    def round(self, values: NDArray[Any]) -> NDArray[Any]:
        """Round to this format, and flush the denormals that slow CPUs down."""
        rounded = np.array(values, self.dtype)
        # float16's denormals reach up to 6e-5: real weights live there, and cost no time.
        if self.dtype != np.float16:
            rounded[np.abs(rounded) < self.smallest_normal] = 0
        return rounded


PRECISIONS = {
    "float16": Precision(np.dtype(np.float16), 8, 2**6),
    "bfloat16": Precision(np.dtype(ml_dtypes.bfloat16), 8, 2**40),
    "float32": Precision(np.dtype(np.float32), 2**8, 2**40),
    "float64": Precision(np.dtype(np.float64), 2**16, 2**300),
}
