"""An input with its token ids, masks and lengths as they are for shorter sequences.

An example seldom has much padding, and exporters go wrong just there.
"""

from collections.abc import Callable, Iterator

import numpy as np

from bnfold.arrays import Array, Arrays, is_float


def padded_versions(feed: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Each with a name. The model may refuse any of them."""
    # Bytes are pixels.
    integers = {n: x for n, x in feed.items() if x.dtype.kind in "ib" and x.size and x.ndim}
    floats = {n: x for n, x in feed.items() if is_float(x.dtype) and _fits_sequences(x, feed)}
    additive = {n: x for n, x in floats.items() if np.isin(x, (0, -np.inf)).all()}
    discrete = integers | {n: x for n, x in floats.items() if n not in additive and _is_mask(x)}
    if not (discrete or additive):
        return

    def padded(pad: Callable[[Array, int], Array], mark: int, chosen: Arrays) -> Arrays:
        masks = {
            n: np.where(pad(x != 0, 1), -np.inf, 0).astype(x.dtype) for n, x in additive.items()
        }
        return feed | masks | {name: pad(x, mark) for name, x in chosen.items()}

    tables = {name: x for name, x in discrete.items() if x.ndim > 1}
    # Some masks mark the padding, and others what is kept.
    for mark in (0, 1) if any(map(_is_mask, discrete.values())) else (0,):
        yield "shorter sequences", padded(_shorter, mark, discrete)
        if tables or additive:
            yield "an empty sequence", padded(_first_empty, mark, tables)


def _fits_sequences(x: Array, feed: Arrays) -> bool:
    """As a mask does. Zeros or ones in floats may also be a blank example."""
    if x.ndim != 2 or not x.size:
        return False
    sequences = (other for other in feed.values() if other.ndim > 2 or other.dtype.kind == "i")
    return any({*x.shape} <= {*other.shape} for other in sequences)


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
