"""Whether agreeing on one input shows anything about a tensor."""

from enum import Enum

import numpy as np

from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.limits import Tolerance
from bnfold.verification.numerics.statistics import ErrorStatistics


class Inconclusive(Enum):
    EMPTY = "is empty"
    NOT_FINITE = "holds NaN or infinity"
    NOISY = "moves too far under rounding alone"
    SATURATED = "is saturated"
    DEAD = "does not respond to the input"


def why_inconclusive(tensor: ErrorStatistics, tolerance: Tolerance) -> Inconclusive | None:
    if not tensor.values.size:
        return Inconclusive.EMPTY
    if tensor.is_float and not tensor.peak and not np.isfinite(tensor.original).all():
        return None if _is_additive_mask(tensor) else Inconclusive.NOT_FINITE
    if _is_noisy(tensor, tolerance):
        return Inconclusive.NOISY
    if _is_saturated(tensor):
        return Inconclusive.SATURATED
    if not (_responds(tensor) or tensor.shape_responds):
        return Inconclusive.DEAD
    return None


def _is_additive_mask(tensor: ErrorStatistics) -> bool:
    """Where its infinities are is all that it says, and that is compared."""
    return set(np.unique(tensor.original.astype(np.float32))) == {0, -np.inf}


def _is_noisy(tensor: ErrorStatistics, tolerance: Tolerance) -> bool:
    ceiling = tensor.tolerance.ceiling * tensor.peak
    rounding = tolerances.ROUNDING_UNITS * tensor.unit * float(tensor.terms.max())
    if not tolerance.is_given and (
        tensor.is_too_noisy(float(tensor.noise.max())) or rounding > ceiling
    ):
        return True
    if tensor.jumps is None:
        return False
    has_jumped = tensor.jumps > (ceiling if tensor.is_float else 0)
    return bool(has_jumped.mean() > tolerances.TIE_SHARE)


def _is_saturated(tensor: ErrorStatistics) -> bool:
    """It looks like a Sigmoid's, a Softmax's or a Tanh's result, and all of it is at the ends."""
    if not tensor.is_float or tensor.role == "logits" or not 0 < tensor.peak <= 1 + 1e-6:
        return False
    edge = tolerances.SATURATION
    if edge - 1 <= tensor.values.min() < 0:
        return False
    sizes = np.abs(tensor.values)
    return not ((sizes > edge * max(tensor.peak, 0.1)) & (sizes < 1 - edge)).any()


def _responds(tensor: ErrorStatistics) -> bool:
    if tensor.is_float and tensor.response is not None:
        share = min(tensor.tolerance.output, tolerances.SATURATION)
        floor = share * min(tensor.peak, tensor.span) + tensor.noise.max()
        return bool(tensor.peak and tensor.response.max() > floor)
    has_moved = tensor.response is not None and bool(tensor.response.any())
    return has_moved or bool((tensor.original != tensor.original.flat[0]).any())
