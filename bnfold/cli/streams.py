"""Standard output and error, which may be closed, full, or unable to encode a name."""

import io
import os
import sys
from contextlib import suppress
from typing import TextIO

import click

from bnfold.errors import InputError
from bnfold.report.text import printable

_COLOURS = {"equivalent": "green", "different": "red", "undecided": "yellow", "error": "red"}


def prepare() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:
            # Or else the next file that is opened gets its number, and a library's log with it.
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: PTH123, SIM115
        elif mode == "w" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def paint(word: str) -> str:
    """A verdict in its colour, which click drops unless the stream is a terminal."""
    colour = None if os.environ.get("NO_COLOR") else _COLOURS.get(word)
    return click.style(word, fg=colour, bold=True) if colour else word


def say(text: str, stream: TextIO | None = None) -> None:
    """A reader that has left, such as `head`, is no failure. Text that is lost otherwise is."""
    stream = stream or sys.stdout
    try:
        click.echo(text, stream)
    except OSError as error:
        discard(stream)
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"cannot print the result: {error.strerror}") from error


def say_aside(text: str) -> None:
    """To standard error, where a failure has nowhere left to be told."""
    with suppress(OSError):
        click.echo(text, err=True)
    flush_errors()


def flush_errors() -> None:
    try:
        sys.stderr.flush()
    except OSError:
        discard(sys.stderr)


def say_error(message: str) -> None:
    lines = map(printable, message.rstrip().split("\n"))
    say_aside(f"{paint('error')}: " + "\n  ".join(lines))


def discard(stream: TextIO) -> None:
    """Python flushes it once more at exit, and would change the exit status if that failed."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())
