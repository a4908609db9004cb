"""An input with its token ids, masks and lengths as they are for shorter sequences.

An example seldom has much padding, and exporters go wrong just there.
"""

from collections.abc import Iterator

import numpy as np

from bnfold.arrays import Array, Arrays


def padded_versions(feed: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Each with a name. The model may refuse any of them."""
    # Bytes are pixels.
    integers = {n: x for n, x in feed.items() if x.dtype.kind in "ib" and x.size and x.ndim}
    if not integers:
        return
    # Some masks mark the padding, and others what is kept.
    for mark in (0, 1) if any(map(_is_mask, integers.values())) else (0,):
        yield "shorter sequences", feed | {name: _shorter(x, mark) for name, x in integers.items()}
        if tables := {name: _first_empty(x, mark) for name, x in integers.items() if x.ndim > 1}:
            yield "an empty sequence", feed | tables


def _is_mask(x: Array) -> bool:
    return bool(np.isin(x, (0, 1)).all())


def _shorter(x: Array, mark: int) -> Array:
    if x.ndim == 1 and not _is_mask(x):
        return (x + 1) // 2
    is_padding = np.broadcast_to(np.arange(x.shape[-1]) >= (x.shape[-1] + 1) // 2, x.shape)
    values = is_padding == mark if _is_mask(x) else np.where(is_padding, 0, x)
    return np.asarray(values, x.dtype)


def _first_empty(x: Array, mark: int) -> Array:
    values = _shorter(x, mark)
    values[0] = mark if _is_mask(x) else 0
    return values
