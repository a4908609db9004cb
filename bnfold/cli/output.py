"""Everything that a command prints or writes."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from bnfold.atomic import is_same_place, replacing, require_writable
from bnfold.cli.reads import is_foreign_safetensors, record_reads, was_read
from bnfold.cli.text import printable
from bnfold.errors import CheckError, InputError
from bnfold.report.records import Report

if TYPE_CHECKING:
    from bnfold.api import FoldResult
    from bnfold.api.sources import Named


def fail(message: str, status: int) -> NoReturn:
    click.echo(printable(f"error: {message}"), err=True)
    raise SystemExit(status)


@dataclass
class Output:
    title: str
    model_path: Path | None
    report_path: Path | None
    as_json: bool
    quiet: bool
    # Ends the progress display, and gives stdout back.
    _working: ExitStack = field(default_factory=ExitStack)
    # Outputs that exist, and that the command must therefore not have read.
    _at_stake: list[Path] = field(default_factory=list)
    _opened: set[str] = field(default_factory=set)

    @staticmethod
    @contextmanager
    def of(
        given: dict[str, Any], sources: Sequence[Named], model_path: Path | None = None
    ) -> Iterator[Output]:
        title = " and ".join(Path(source.text).name for source in sources)
        out = Output(title, model_path, given.get("report"), given["as_json"], given["quiet"])
        out._check_paths(sources, given.get("inputs"))
        try:
            with out._working:
                # A model's own code may print, and stdout may be parsed.
                out._working.enter_context(redirect_stdout(sys.stderr))
                if out._at_stake:
                    out._opened = out._working.enter_context(record_reads())
                if sys.stderr.isatty() and not out.quiet:
                    out._working.enter_context(_progress())
                yield out
        except CheckError as error:
            if error.report:
                out.show(error.report)
            raise

    def deliver(self, result: FoldResult, *, every_layer: bool = False) -> None:
        # The report goes first, so that the model is the last thing that can fail.
        self._write_report(result.report, result)
        if self.model_path:
            result.save(self.model_path)
        self._print(result.report, every_layer)
        if self.model_path and not (self.quiet or self.as_json):
            click.echo(printable(f"wrote {self.model_path}"))

    def show(self, report: Report) -> None:
        self._write_report(report)
        self._print(report)

    def _print(self, report: Report, every_layer: bool = False) -> None:
        self._working.close()
        if self.as_json:
            click.echo(report.to_json(), nl=False)
        elif not self.quiet:
            lines = [f"fold  {layer.name}" for layer in report.layers if layer.status == "folded"]
            kept = (x for x in (*report.layers, *report.arithmetic) if x.status == "kept")
            lines += [f"kept  {layer.name}  {layer.reason}" for layer in kept]
            summary = report.summary(with_layers=not every_layer)
            click.echo(printable("\n".join([*(lines if every_layer else []), summary])))

    def _write_report(self, report: Report, result: FoldResult | None = None) -> None:
        for path in self._at_stake:
            if was_read(path, self._opened):
                raise InputError(f"cannot write {path}: this command also uses it otherwise")
        if not self.report_path:
            return
        if self.report_path.suffix.lower() == ".json":
            text = report.to_json()
        else:
            from bnfold.api.pipeline import weight_ranges
            from bnfold.report.html import render_page

            text = render_page(self.title, report, weight_ranges(result) if result else [])
        with replacing(self.report_path) as stream:
            stream.write(text.encode(errors="backslashreplace"))

    def _check_paths(self, sources: Sequence[Named], inputs: Path | None) -> None:
        if self.report_path and self.report_path.suffix.lower() not in (".json", ".html"):
            raise InputError(f"cannot write {self.report_path}: a report is .json or .html")
        code = [Path(source.text.rpartition(":")[0]) for source in sources if source.is_pytorch]
        read = [*code, inputs, *(source.weights for source in sources)]
        models = [self.model_path, *(Path(source.text) for source in sources)]
        # Only the models know their data files, so load them just when a file is at stake.
        if self.report_path and self.report_path.exists():
            models += (file for source in sources for file in source.data_files())
            self._at_stake.append(self.report_path)
        if self.model_path and self.model_path.is_file():
            if is_foreign_safetensors(self.model_path):
                raise InputError(f"cannot write {self.model_path}: it is a checkpoint")
            source = Path(sources[0].text)
            is_same_format = source.suffix.lower() in (".onnx", ".pt2") or not sources[0].is_pytorch
            if not (is_same_format and is_same_place(source, self.model_path)):
                self._at_stake.append(self.model_path)
        for path, others in ((self.model_path, read), (self.report_path, read + models)):
            if path:
                require_writable(path)
                if any(other and is_same_place(other, path) for other in others):
                    raise InputError(f"cannot write {path}: this command also uses it otherwise")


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
