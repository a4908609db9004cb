"""Each channel has its own limit, so that a large one cannot hide a small one.

The channels may lie along the second axis or the last, so both count.
"""

import numpy as np

from bnfold.arrays import Array


def channel_axes(rank: int) -> tuple[int, ...]:
    if rank > 2:
        return 1, rank - 1
    return (rank - 1,) if rank else ()


def channel_peaks(values: Array) -> Array:
    """The largest value of each channel: those of the second axis, and then those of the last."""
    if not values.size or not values.ndim:
        return np.array([values.max(initial=0)], np.float64)
    peaks = []
    for axis in channel_axes(values.ndim):
        others = tuple(other for other in range(values.ndim) if other != axis)
        peaks.append(values.max(axis=others))
    return np.concatenate(peaks, dtype=np.float64)


def channel_count(values: Array) -> int:
    return values.shape[channel_axes(values.ndim)[0]] if values.size and values.ndim else 0


def worst_channel(shares: Array, count: int) -> tuple[int, int | None]:
    """The entry that uses most of its limit, and the channel that it stands for."""
    if not count:
        return 0, None
    second, last = shares[:count], shares[count:]
    # A wrong channel shows at every position of another axis, so it is where fewer fail.
    if _failing_share(last) < _failing_share(second):
        return count + int(last.argmax()), int(last.argmax())
    return int(second.argmax()), int(second.argmax())


def median_channel(values: Array) -> float:
    used = np.sort(values[values > 0])
    return float(used[(used.size - 1) // 2]) if used.size else 0.0


def _failing_share(shares: Array) -> float:
    failing = shares > 1
    return float(failing.mean()) if failing.any() else np.inf


def of_each_value(by_channel: Array, shape: tuple[int, ...]) -> Array:
    """For each value, the smaller of its two channels' entries."""
    if len(shape) <= 2:
        return by_channel
    second = by_channel[: shape[1]].reshape(-1, *[1] * (len(shape) - 2))
    return np.minimum(second, by_channel[shape[1] :])
