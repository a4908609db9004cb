"""Results that were sorted or chosen by scores, where a near-tie changes the order or choice."""

import numpy as np

from bnfold.arrays import Array, is_float
from bnfold.verification.numerics import tolerances


def differ_only_in_tied_order(wanted: Array, found: Array, relative: float) -> bool:
    """They hold nearly the same values, and if one is sorted then so is the other."""
    if wanted.dtype != found.dtype or wanted.ndim != found.ndim or not (wanted.size and found.size):
        return False
    ours = np.sort(wanted.astype(np.float64), axis=None)
    theirs = np.sort(found.astype(np.float64), axis=None)
    margin = relative * np.abs(ours).max() if is_float(wanted.dtype) else 0.0
    if margin:
        if _directions(wanted, margin) - _directions(found, margin):
            return False
        # Values that lie so close that any other would find a partner too cannot tell.
        shifted = ours + tolerances.NOISE_MULTIPLE * margin
        if _unmatched(shifted, theirs, margin) <= tolerances.TIE_SHARE:
            return False
    changed_share = max(
        _unmatched(ours, theirs, margin),
        _unmatched(theirs, ours, margin),
        abs(1 - theirs.size / ours.size),
    )
    return changed_share <= tolerances.TIE_CHOICES


def _directions(values: Array, margin: float) -> set[int]:
    steps = np.diff(np.atleast_1d(values).astype(np.float64))
    return {sign for sign in (1, -1) if (sign * steps >= -margin).all()}


def _unmatched(values: Array, others: Array, margin: float) -> float:
    """The share of values with no partner among the others. Both are sorted."""
    first = np.searchsorted(others, values - margin)
    end = np.searchsorted(others, values + margin, "right")
    return float(np.mean(first == end))
