"""Exit statuses: which one each failure gets, and how they stay true after Ctrl-C."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import click

from bnfold.cli import streams
from bnfold.errors import BnfoldError, CheckError, NotEquivalentError

DONE, DIFFERENT, BAD_INPUT, UNDECIDED, BUG, INTERRUPTED = 0, 1, 2, 3, 70, 130
_WORST_FIRST = (BUG, DIFFERENT, BAD_INPUT, UNDECIDED, DONE)

_interrupted = threading.Event()


class Failure(NamedTuple):
    status: int
    message: str


def worst(statuses: Iterable[int]) -> int:
    return min(statuses, key=_WORST_FIRST.index)


def failure_of(error: Exception) -> Failure:
    require_no_interrupt()
    if isinstance(error, NotEquivalentError):
        return Failure(DIFFERENT, f"{error}\nNo model was written.")
    if isinstance(error, CheckError):
        return Failure(UNDECIDED, str(error))
    if isinstance(error, MemoryError):
        return Failure(BAD_INPUT, "out of memory")
    if isinstance(error, BnfoldError | OSError):
        return Failure(BAD_INPUT, str(error))
    details = "".join(traceback.format_exception(error))
    return Failure(BUG, f"this is a bug in bnfold; please report it\n{details}")


def require_no_interrupt() -> None:
    """A library that Ctrl-C hits while it is imported may raise something else, or nothing."""
    if _interrupted.is_set():
        raise KeyboardInterrupt


@contextmanager
def exiting_on_failure() -> Iterator[None]:
    """Left to themselves, Python and click would exit with 1, which means "not equivalent"."""
    try:
        with _noting_interrupts():
            try:
                yield
                return
            except click.exceptions.Exit:
                raise
            except click.ClickException as error:
                with suppress(OSError):
                    error.show()
                raise SystemExit(error.exit_code) from None
            except BrokenPipeError:
                # Results go through `streams.say`, so this is the help, or a model's own print.
                streams.discard(sys.stdout)
                failure = Failure(BAD_INPUT, "a stream was closed")
            except Exception as error:
                failure = failure_of(error)
    except KeyboardInterrupt:
        failure = Failure(INTERRUPTED, "interrupted")
    finally:
        streams.flush_errors()
    streams.say_error(failure.message)
    raise SystemExit(failure.status)


@contextmanager
def _noting_interrupts() -> Iterator[None]:
    """`timeout` and `docker stop` get the clean-up that Ctrl-C gets."""

    def note(number: int, frame: object) -> None:
        _interrupted.set()
        raise KeyboardInterrupt

    # A job in the background ignores a signal, and goes on doing so.
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    is_main = threading.current_thread() is threading.main_thread()
    ours = [n for n, default in defaults.items() if is_main and signal.getsignal(n) is default]
    before = {number: signal.signal(number, note) for number in ours}
    try:
        yield
    finally:
        _interrupted.clear()
        for number, handler in before.items():
            signal.signal(number, handler)
