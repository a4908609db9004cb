"""Settings of the whole process that work on a PyTorch model has to change for a while."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

from bnfold.torch_model.compat.tf32 import switches_restored

_TURN = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    """torch's tracers patch its classes, and leave its float32 switches changed."""
    with _TURN, switches_restored():
        yield


class _Muted:
    """A stream that drops what this thread writes, and passes on what others do."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()
        # A handler that is made meanwhile keeps this object for good.
        self.is_muted = True

    def write(self, text: str) -> int:
        is_ours = self.is_muted and threading.get_ident() == self._thread
        return len(text) if is_ours else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def quietly() -> Iterator[None]:
    """torch's tracers print graphs and advice about attempts that we recover from."""
    with exclusive():
        inner = [
            name for name in list(logging.root.manager.loggerDict) if name.startswith("torch.")
        ]
        loggers = [logging.getLogger(name) for name in ("onnxscript", "onnx_ir", "torch", *inner)]
        levels, stream = [logger.level for logger in loggers], _Muted(sys.stderr)
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        try:
            with warnings.catch_warnings(), redirect_stderr(stream):
                warnings.simplefilter("ignore")
                yield
        finally:
            stream.is_muted = False
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
