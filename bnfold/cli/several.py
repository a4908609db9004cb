"""Do one job for each of the models that a command is given."""

from __future__ import annotations

import gc
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.cli import statuses, streams
from bnfold.cli.output import Output, Printing, Terminal
from bnfold.errors import CheckError, InputError
from bnfold.options import InputOptions
from bnfold.report.progress import counted
from bnfold.report.records import Report
from bnfold.report.text import printable

if TYPE_CHECKING:
    from bnfold.api import FoldResult
    from bnfold.api.sources import NamedModel


@dataclass(frozen=True)
class Task:
    source: NamedModel
    # Where its result goes, if anywhere.
    path: Path | None


@dataclass(frozen=True)
class _Ending:
    task: Task
    report: Report
    failure: statuses.Failure | None = None

    @property
    def status(self) -> int:
        return self.failure.status if self.failure else statuses.DONE


def for_each(
    tasks: Sequence[Task],
    work: Callable[[Task, ExitStack], FoldResult[Any]],
    printing: Printing,
    inputs: InputOptions,
) -> None:
    """With several, one that fails stops no other, and the exit status is the worst.

    What `work` puts on its stack lasts until the result has been saved.
    """
    is_alone = len(tasks) == 1
    if printing.report and not is_alone:
        raise InputError(f"{printing.report} can hold one report; --json prints one for each model")

    def carry_out(task: Task) -> Report:
        out = Output(terminal, [task.source], inputs, task.path, prints_json=is_alone)
        with out.working(), ExitStack() as cleanup:
            result = work(task, cleanup)
            out.deliver(result, every_layer=task.path is None)
        return result.report

    with Terminal.opened(printing) as terminal:
        if is_alone:
            carry_out(tasks[0])
            return
        endings = [_ending(task, carry_out, terminal) for task in counted(tasks, "models")]
        if printing.wants_text:
            terminal.say(_table(endings))
    raise SystemExit(statuses.worst(ending.status for ending in endings))


def _ending(task: Task, carry_out: Callable[[Task], Report], terminal: Terminal) -> _Ending:
    name = task.source.text
    if terminal.printing.wants_text:
        terminal.say(printable(f"== {name}"))
    try:
        ending = _Ending(task, carry_out(task))
    except Exception as error:
        failure = statuses.failure_of(error)
        report = error.report if isinstance(error, CheckError) else None
        ending = _Ending(task, report or Report(), failure)
        terminal.say_error(f"{name}: {failure.message.removeprefix(f'{name}: ')}")
    if terminal.printing.as_json:
        terminal.say(json.dumps(_record(ending)))
    # A model's graph is full of cycles, and would otherwise stay beside the next one.
    gc.collect()
    return ending


def _record(ending: _Ending) -> dict[str, Any]:
    is_written = ending.task.path and not ending.failure
    return {
        "model": ending.task.source.text,
        "output": str(ending.task.path) if is_written else None,
        "exit_status": ending.status,
        "error": ending.failure.message if ending.failure else None,
        **ending.report.to_dict(),
    }


def _table(endings: Sequence[_Ending]) -> str:
    rows = [("model", "BatchNorm", "nodes", "result"), *map(_row, endings)]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = (
        f"{name:<{widths[0]}}  {norms:>{widths[1]}}  {nodes:>{widths[2]}}  {streams.paint(result)}"
        for name, norms, nodes, result in rows
    )
    return "\n" + "\n".join(lines)


def _row(ending: _Ending) -> tuple[str, str, str, str]:
    report, norms, nodes = ending.report, "", ""
    if report.before and report.after:
        found = [layer for layer in report.layers if layer.kind == "batch_norm"]
        norms = f"{len(found)} -> {sum(layer.status == 'kept' for layer in found)}"
        nodes = f"{report.before.nodes:,} -> {report.after.nodes:,}"
    if report.check is not None:
        result: str = report.check.verdict
    else:
        result = "error" if ending.failure else "not checked"
    return printable(ending.task.source.text), norms, nodes, result
