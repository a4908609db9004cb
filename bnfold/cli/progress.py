"""Show the library's progress on standard error: as bars on a terminal, or as lines in a log."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bnfold.cli.streams import say_aside
from bnfold.report.progress import Count
from bnfold.report.text import printable

if TYPE_CHECKING:
    from rich.progress import TaskID

_SECONDS_BETWEEN_COUNTS = 10


class Display(logging.Handler):
    """It shows nothing. Its subclasses do."""

    def emit(self, record: logging.LogRecord) -> None:
        pass

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.start()


@contextmanager
def showing_progress(*, verbose: bool, quiet: bool) -> Iterator[Display]:
    display = _Lines() if verbose else _Bars() if sys.stderr.isatty() and not quiet else Display()
    logger = logging.getLogger("bnfold")
    level, propagates = logger.level, logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(display)
    display.start()
    try:
        yield display
        logger.info("Done")
    finally:
        display.stop()
        logger.removeHandler(display)
        logger.setLevel(level)
        logger.propagate = propagates


class _Lines(Display):
    """Each stage as it starts, with the seconds since the command did."""

    def __init__(self) -> None:
        super().__init__()
        self._started = self._printed = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        is_due = isinstance(record.msg, Count) and now - self._printed > _SECONDS_BETWEEN_COUNTS
        if record.levelno >= logging.INFO or is_due:
            self._printed = now
            say_aside(f"{now - self._started:7.1f} s  {printable(record.getMessage())}")


class _Bars(Display):
    """The current stage, and below it a bar for all that is being counted."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__()
        self._bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(file=sys.stderr),
            transient=True,
            redirect_stdout=False,
        )
        self._stage = self._bars.add_task("Starting", total=None)
        self._counts: dict[str, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        count, text = record.msg, printable(record.getMessage())
        if not isinstance(count, Count):
            self._bars.update(self._stage, description=text)
        elif count.done < count.total > 1:
            if count.unit not in self._counts:
                self._counts[count.unit] = self._bars.add_task(text)
            task = self._counts[count.unit]
            self._bars.update(task, description=text, completed=count.done, total=count.total)
        elif count.unit in self._counts:
            self._bars.remove_task(self._counts.pop(count.unit))

    def start(self) -> None:
        self._bars.start()

    def stop(self) -> None:
        self._bars.stop()
