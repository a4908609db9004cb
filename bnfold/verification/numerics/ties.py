"""Results that were sorted or chosen by scores, where a near-tie changes the order or choice."""

import numpy as np

from bnfold.runtime.runner import Tensor, is_float
from bnfold.verification.numerics import tolerances as limits


def differ_only_by_ties(wanted: Tensor, found: Tensor, tolerance: float) -> bool:
    """They hold nearly the same values, and if one is sorted then so is the other."""
    if wanted.dtype != found.dtype or wanted.ndim != found.ndim or not (wanted.size and found.size):
        return False
    a, b = (np.sort(x.astype(np.float64), axis=None) for x in (wanted, found))
    margin = tolerance * np.abs(a).max() if is_float(wanted.dtype) else 0.0
    if margin and _directions(wanted, margin) - _directions(found, margin):
        return False
    # Values that lie so close that any other would find a partner too cannot tell.
    if margin and _unmatched(a + limits.NOISE_MULTIPLE * margin, b, margin) <= limits.TIE_SHARE:
        return False
    share = max(_unmatched(a, b, margin), _unmatched(b, a, margin), abs(1 - b.size / a.size))
    return share <= limits.TIE_CHOICES


def _directions(values: Tensor, margin: float) -> set[int]:
    steps = np.diff(np.atleast_1d(values).astype(np.float64))
    return {sign for sign in (1, -1) if (sign * steps >= -margin).all()}


def _unmatched(values: Tensor, others: Tensor, margin: float) -> float:
    """The share of values with no partner among the others. Both are sorted."""
    low, high = (
        np.searchsorted(others, values - margin),
        np.searchsorted(others, values + margin, "right"),
    )
    return float(np.mean(low == high))
