"""What a command prints and writes for one model."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.cli import streams
from bnfold.cli.overwriting import OverwriteGuard
from bnfold.cli.progress import Display, showing_progress
from bnfold.cli.statuses import require_no_interrupt
from bnfold.errors import CheckError, InputError
from bnfold.files import replacing
from bnfold.options import InputOptions
from bnfold.report.html import render_page
from bnfold.report.records import NOTHING_TO_FOLD, Report, describe_report
from bnfold.report.text import printable

if TYPE_CHECKING:
    from bnfold.api import FoldResult
    from bnfold.api.sources import NamedModel


@dataclass(frozen=True, kw_only=True)
class Printing:
    as_json: bool
    quiet: bool
    verbose: bool
    report: Path | None = None

    @property
    def wants_text(self) -> bool:
        return not (self.as_json or self.quiet)


class Terminal:
    """Standard output, which is kept for results, and the progress display beside it."""

    def __init__(self, printing: Printing, display: Display) -> None:
        self.printing, self._display, self._stdout = printing, display, sys.stdout

    @staticmethod
    @contextmanager
    def opened(printing: Printing) -> Iterator[Terminal]:
        with showing_progress(verbose=printing.verbose, quiet=printing.quiet) as display:
            terminal = Terminal(printing, display)
            # A model's own code may print, and stdout may be parsed.
            with redirect_stdout(sys.stderr):
                yield terminal

    def say(self, text: str) -> None:
        with self._display.paused():
            streams.say(text, self._stdout)

    def say_error(self, message: str) -> None:
        with self._display.paused():
            streams.say_error(message)


class Output:
    """A command works inside `working`, and hands it what comes out."""

    def __init__(
        self,
        terminal: Terminal,
        sources: Sequence[NamedModel],
        inputs: InputOptions,
        model_path: Path | None = None,
        *,
        prints_json: bool = True,
    ) -> None:
        printing = terminal.printing
        if printing.report and printing.report.suffix.lower() not in (".json", ".html"):
            raise InputError(f"cannot write {printing.report}: a report is .json or .html")
        self._terminal, self._printing, self._model_path = terminal, printing, model_path
        self._prints_json = prints_json and printing.as_json
        self._title = " and ".join(Path(source.text).name for source in sources)
        self._guard = OverwriteGuard(sources, inputs.samples, model_path, printing.report)

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            with self._guard.recording():
                yield
        except CheckError as error:
            if error.report:
                self.show(error.report)
            raise

    def deliver(self, result: FoldResult[Any], *, every_layer: bool = False) -> None:
        """The model goes last, so that it is written only if the command succeeds."""
        self._write_report(result.report, result)
        is_idle = self._model_path and self._text(result.report) == NOTHING_TO_FOLD
        if not (is_idle and self._printing.wants_text):
            self._print(result.report, every_layer)
        if self._model_path:
            result.save(self._model_path)
            if self._printing.wants_text:
                start = f"{NOTHING_TO_FOLD}; " if is_idle else ""
                with suppress(InputError):
                    self._terminal.say(printable(f"{start}wrote {self._model_path}"))

    def show(self, report: Report) -> None:
        self._write_report(report)
        try:
            self._print(report)
        except InputError:
            # The status of a failed check says more than that of a failed print.
            if report.check:
                raise

    def _print(self, report: Report, every_layer: bool = False) -> None:
        if self._prints_json:
            self._terminal.say(report.to_json().rstrip())
        elif self._printing.wants_text:
            self._terminal.say(self._text(report, every_layer))

    def _text(self, report: Report, every_layer: bool = False) -> str:
        verbose = self._printing.verbose
        return describe_report(
            report, every_layer=every_layer, verbose=verbose, paint=streams.paint
        )

    def _write_report(self, report: Report, result: FoldResult[Any] | None = None) -> None:
        require_no_interrupt()
        self._guard.require_unread()
        path = self._printing.report
        if not path:
            return
        if path.suffix.lower() == ".json":
            text = report.to_json()
        else:
            from bnfold.api.result import weight_ranges

            text = render_page(self._title, report, weight_ranges(result) if result else [])
        with replacing(path) as stream:
            stream.write(text.encode(errors="backslashreplace"))
