"""The errors that bnfold raises."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bnfold.report.messages import Message
    from bnfold.report.records import Report


class BnfoldError(Exception):
    """The base of every error that bnfold raises."""


class BnfoldWarning(UserWarning):
    """A result was made, and there is something to know about it. `report.warnings` lists these."""


class InputError(BnfoldError, ValueError):
    """A model, file or argument cannot be used as given."""


class MissingExtraError(BnfoldError, ImportError):
    """A package from one of bnfold's extras is not installed."""


class CheckError(BnfoldError):
    """The check did not find the result equivalent. `report` says what it found."""

    def __init__(self, message: Message | str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class NotEquivalentError(CheckError):
    """The result computes something other than the original."""


class UndecidedError(CheckError):
    """The models could not be run, or no input exercised them."""


class CannotRun(Exception):
    """The runtime refused a model, or one input to it. The check makes a verdict of that."""


class GuardError(InputError):
    """A folded module was called in a way that it was not folded for."""


class BadGraph(InputError):
    """An ONNX graph is malformed, or has a constant that cannot be computed."""


class GuardTripped(CannotRun):
    """A model has refused an input by a guard of bnfold's."""


# The name of a guard's node in an ONNX file starts so.
GUARD_PREFIX = "bnfold guard"
# The node that tells the outputs whether a guard has failed, in a runtime that does not raise.
POISON_NAME = "bnfold poison"


def reraise_own_bug(error: Exception) -> None:
    """For a handler around a library or the user's code, which may raise anything.

    What bnfold's own lines have raised by accident must not be reported as the user's fault.
    """
    if isinstance(error, BnfoldError | CannotRun | MemoryError | OSError):
        return
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = Path(frame.f_code.co_filename).is_relative_to(Path(__file__).parent)
    if is_ours and frame.f_code is not pass_on.__code__:
        raise error


@contextmanager
def failing_with(reword: Callable[[Exception], Exception], *passing: type) -> Iterator[None]:
    """Around a library or the user's code. Errors of the `passing` types stay as they are."""
    try:
        yield
    except Exception as error:
        if isinstance(error, passing):
            raise
        reraise_own_bug(error)
        raise reword(error) from error


def pass_on(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
    """Make a call that a torch function mode has intercepted. What it raises is the model's."""
    return func(*args, **(kwargs or {}))


def require_extra(extra: str, *packages: str, needs: str = "") -> None:
    condition = f", with {needs} or later" if needs else ""
    for package in packages:
        if find_spec(package) is None:
            raise MissingExtraError(
                f"this needs {package}, which comes with the '{extra}' extra: "
                f"run pip install '.[{extra}]' in a clone of bnfold{condition}"
            )


def first_line(error: BaseException) -> str:
    """Other libraries' messages can run to pages; their first line names the cause."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return first_line(error)


@contextmanager
def os_errors_as(subject: object) -> Iterator[None]:
    """Report whatever the system refuses as an InputError that starts with `subject`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror or error}") from error


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put a file's name in front of what goes wrong while reading it."""
    try:
        with os_errors_as(source):
            yield
    except InputError as error:
        if str(error).startswith(f"{source}: "):
            raise
        raise InputError(f"{source}: {error}") from error
