"""Everything that a command prints or writes."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from bnfold.cli.overwriting import OverwriteGuard
from bnfold.errors import CheckError, InputError
from bnfold.files import replacing
from bnfold.options import InputOptions
from bnfold.report.html import render_page
from bnfold.report.records import Report
from bnfold.report.text import describe_report, printable

if TYPE_CHECKING:
    from bnfold.api import FoldResult
    from bnfold.api.sources import NamedModel


def fail(message: str, status: int) -> NoReturn:
    click.echo(printable(f"error: {message}"), err=True)
    raise SystemExit(status)


@dataclass(frozen=True, kw_only=True)
class Printing:
    as_json: bool
    quiet: bool
    report: Path | None = None


class Output:
    """A command works inside it, and hands it what comes out."""

    def __init__(
        self,
        printing: Printing,
        sources: Sequence[NamedModel],
        inputs: InputOptions,
        model_path: Path | None = None,
    ) -> None:
        if printing.report and printing.report.suffix.lower() not in (".json", ".html"):
            raise InputError(f"cannot write {printing.report}: a report is .json or .html")
        self._printing, self._model_path = printing, model_path
        self._title = " and ".join(Path(source.text).name for source in sources)
        self._guard = OverwriteGuard(sources, inputs.samples, model_path, printing.report)
        # Ends the progress display, and gives stdout back.
        self._working = ExitStack()

    def __enter__(self) -> Output:
        self._working.enter_context(self._guard.recording())
        # A model's own code may print, and stdout may be parsed.
        self._working.enter_context(redirect_stdout(sys.stderr))
        if sys.stderr.isatty() and not self._printing.quiet:
            self._working.enter_context(_progress())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._working.close()
        if isinstance(error, CheckError) and error.report:
            self.show(error.report)

    def deliver(self, result: FoldResult[Any], *, every_layer: bool = False) -> None:
        self._guard.require_unread()
        # The report goes first, so that the model is the last thing that can fail.
        self._write_report(result.report, result)
        if self._model_path:
            result.save(self._model_path)
        self._print(result.report, every_layer)
        if self._model_path and not (self._printing.quiet or self._printing.as_json):
            click.echo(printable(f"wrote {self._model_path}"))

    def show(self, report: Report) -> None:
        self._guard.require_unread()
        self._write_report(report)
        self._print(report)

    def _print(self, report: Report, every_layer: bool = False) -> None:
        self._working.close()
        if self._printing.as_json:
            click.echo(report.to_json(), nl=False)
        elif not self._printing.quiet:
            click.echo(printable(describe_report(report, every_layer=every_layer)))

    def _write_report(self, report: Report, result: FoldResult[Any] | None = None) -> None:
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


@contextmanager
def _progress() -> Iterator[None]:
    from rich.console import Console
    from rich.text import Text

    class Show(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            status.update(Text(printable(record.getMessage())))

    logger, handler = logging.getLogger("bnfold"), Show()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    with Console(file=sys.stderr).status("Starting") as status:
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
