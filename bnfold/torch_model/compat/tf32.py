"""Switch TF32 off for a while: it keeps ten bits of a float32, which would drown any comparison."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from bnfold.torch_model.compat.internals import get_precision, set_precision

# A switch that is "none" follows the one above it.
_ABOVE = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
_BELOW = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("conv", "rnn", "matmul")]


@contextmanager
def switches_restored() -> Iterator[None]:
    """A switch reads as what it follows, so its own value is read with those above it unset."""
    shown = {key: get_precision(*key) for key in _ABOVE + _BELOW}
    own = {}
    for key in _ABOVE + _BELOW:
        # cuDNN's switches start as a "tf32" that still follows, and that cannot be set again.
        own[key] = value if (value := get_precision(*key)) == shown[key] else "none"
        if key in _ABOVE:
            set_precision(*key, "none")
    with ExitStack() as undo:
        for key, value in own.items():
            undo.callback(set_precision, *key, value)
            if key in _ABOVE:
                set_precision(*key, value)
        # torch has older switches too, and refuses to read them once they disagree with the new.
        with suppress(RuntimeError), warnings.catch_warnings():
            # torch 2.9 calls them deprecated, once for each process.
            warnings.simplefilter("ignore")
            undo.callback(
                setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32
            )
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    with switches_restored():
        with suppress(RuntimeError):
            if torch.backends.cudnn.allow_tf32:
                torch.backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if torch.get_float32_matmul_precision() != "highest":
                torch.set_float32_matmul_precision("highest")
        for key in _BELOW:
            set_precision(*key, "ieee")
        yield
