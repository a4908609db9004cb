"""The five commands."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bnfold.cli import flags, statuses, streams
from bnfold.cli.destinations import destinations
from bnfold.cli.help import Command
from bnfold.cli.output import Output, Printing, Terminal
from bnfold.cli.several import Task, for_each
from bnfold.errors import InputError
from bnfold.options import (
    CheckOptions,
    ExportOptions,
    FoldOptions,
    InputOptions,
    LoadOptions,
    OnnxOptions,
    PrecisionOptions,
)
from bnfold.report.messages import Refuse
from bnfold.report.records import FORMAT, Report
from bnfold.report.spelling import spelled_as_flags
from bnfold.report.text import printable

if TYPE_CHECKING:
    from bnfold.api import FoldResult
    from bnfold.api.jobs import Job
    from bnfold.api.sources import NamedModel

_TORCH_OUTPUTS = (".pt2", ".safetensors")


class _Commands(click.Group):
    command_class = Command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        streams.prepare()
        with statuses.exiting_on_failure():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with spelled_as_flags(), statuses.exiting_on_failure():
            return super().invoke(ctx)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="bnfold")
def main() -> None:
    """Fold BatchNorm out of PyTorch and ONNX models, and check that they still compute the same.

    \b
    MODEL  model.onnx | model.pt2 | timm:NAME | torchvision:NAME | hf:REPO_OR_FOLDER
           | package.module:factory | file.py:factory, with --weights CHECKPOINT
    exit   0 done or equivalent, 1 not equivalent, 2 bad usage or input, 3 undecided
    """
    # A model's own code may import onnxruntime first, which reads this then.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@main.command(
    examples="""
    bnfold fold model.onnx --inputs images/
    bnfold fold model.onnx --dynamic none --shape 1x3x640x640 --raw-input uint8,nhwc
    bnfold fold models/*.onnx -o folded/ --dtype float16
    bnfold fold net.py:build --weights best.pth --shape 1x3x224x224 -o net.pt2
    """
)
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@flags.output
@flags.verify
@flags.test_data
@flags.folding
@flags.deploying
@flags.precision
@flags.loading
@flags.inputs
@flags.checking
@flags.reporting
def fold(
    models: tuple[str, ...],
    output: str | None,
    converting: OnnxOptions,
    loading: LoadOptions,
    printing: Printing,
    **of_job: Any,
) -> None:
    """Fold, check and write models: ONNX to ONNX, PyTorch to .pt2, .safetensors or .onnx."""
    from bnfold.api import jobs
    from bnfold.api.result import require_other_than_sources

    sources, job = _named_models(models, loading), _job(**of_job)
    if job.test_data and len(sources) > 1:
        raise InputError(f"{job.test_data} can hold the test data of one model")
    paths = destinations(sources, output, of_modules=".pt2")

    def work(task: Task, cleanup: ExitStack) -> FoldResult[Any]:
        assert task.path
        source, suffix = task.source, task.path.suffix.lower()
        _require_format(source, task.path, converting)
        if job.precision.is_float16:
            require_other_than_sources(task.path, [Path(source.text)])
        if source.is_pytorch and suffix == ".onnx":
            return jobs.export(source.open(), None, job, converting.of_export())
        own = dataclasses.replace(job, stage=cleanup.enter_context(jobs.staging(task.path)))
        return jobs.fold(source.open(), None, own, converting, keep_class=suffix == ".safetensors")

    for_each(list(map(Task, sources, paths)), work, printing, job.inputs)


@main.command(
    examples="""
    bnfold export timm:resnet18.a1_in1k -o resnet18.onnx
    bnfold export net.py:build --weights best.pth --shape 1x3x224x224 --dynamic all
    """
)
@click.argument("model")
@flags.output
@flags.verify
@flags.test_data
@flags.exporting
@flags.precision
@flags.folding
@flags.loading
@flags.inputs
@flags.checking
@flags.reporting
def export(
    model: str,
    output: str | None,
    exporting: ExportOptions,
    loading: LoadOptions,
    printing: Printing,
    **of_job: Any,
) -> None:
    """Export a PyTorch model to folded ONNX, and check it against PyTorch."""
    from bnfold.api import jobs

    (source,), job = _named_models([model], loading), _job(**of_job)
    (path,) = destinations([source], output, of_modules=".onnx")

    def work(task: Task, cleanup: ExitStack) -> FoldResult[Any]:
        return jobs.export(task.source.open(), None, job, exporting)

    for_each([Task(source, path)], work, printing, job.inputs)


@main.command(
    examples="""
    bnfold verify model.onnx optimized.onnx --inputs images/ --report check.html
    bnfold verify net.py:build net.onnx --weights best.pth
    """
)
@click.argument("reference")
@click.argument("candidate")
@flags.by_position
@flags.allowed_precision
@flags.loading
@flags.inputs
@flags.checking
@flags.reporting
def verify(
    reference: str,
    candidate: str,
    by_position: bool,
    precision: PrecisionOptions,
    loading: LoadOptions,
    inputs: InputOptions,
    checking: CheckOptions,
    printing: Printing,
) -> None:
    """Check that two models, from any tool, compute the same."""
    from bnfold.api import jobs

    first, second = _named_models([reference, candidate], loading)
    _turn_off_tf32(checking)
    with Terminal.opened(printing) as terminal:
        out = Output(terminal, [first, second], inputs)
        with out.working():
            pair = first.open(), second.open()
            check = jobs.verify(
                *pair, inputs, checking, precision=precision, by_position=by_position
            )
            out.show(Report(check=check))
    if not check:
        if printing.quiet:
            streams.say_error(printable(f"{check.verdict}: {check.reason}"))
        raise SystemExit(statuses.DIFFERENT if check.verdict == "different" else statuses.UNDECIDED)


@main.command(
    examples="""
    bnfold inspect model.onnx
    bnfold inspect timm:resnet18 timm:densenet121 --json
    """
)
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@flags.folding
@flags.converting
@flags.loading
@flags.inputs
@flags.reporting
def inspect(
    models: tuple[str, ...],
    folding: FoldOptions,
    converting: OnnxOptions,
    loading: LoadOptions,
    inputs: InputOptions,
    printing: Printing,
) -> None:
    """Say what would fold, what would stay and why. No model is written."""
    from bnfold.api import jobs

    job = jobs.Job(folding=folding, inputs=inputs, checking=None)

    def work(task: Task, cleanup: ExitStack) -> FoldResult[Any]:
        return jobs.fold(task.source.open(), None, job, converting)

    tasks = [Task(source, None) for source in _named_models(models, loading)]
    for_each(tasks, work, printing, inputs)


@main.command(examples="bnfold bench model.onnx model.folded.onnx --shape 1x3x224x224")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@flags.threads
@flags.runs
@flags.running
@flags.loading
@flags.inputs
@flags.printing
def bench(
    models: tuple[str, ...],
    threads: int,
    runs: int,
    running: CheckOptions,
    loading: LoadOptions,
    inputs: InputOptions,
    printing: Printing,
) -> None:
    """Time models as they would be deployed, with their runs interleaved."""
    from bnfold.api import jobs

    sources = _named_models(models, loading)
    with Terminal.opened(printing):
        timings = jobs.bench([s.open() for s in sources], models, inputs, running, threads, runs)
    shape = timings[0].shape
    rows = [
        {"name": t.title, "provider": t.provider, **dataclasses.asdict(t.latency), "notes": t.notes}
        for t in timings
    ]
    if printing.as_json:
        method = {"format": FORMAT, "shape": shape, "threads": threads, "runs": runs}
        streams.say(json.dumps(method | {"models": rows}, indent=2))
    elif not printing.quiet:
        line = "{median_ms:9.3f}  {spread_ms:9.3f}  {speedup:6.2f}x  {name}  ({provider})"
        lines = [
            f"input {shape}, threads {threads or 'all'}, {runs} interleaved runs",
            "median ms  spread ms  speedup  model",
            *(line.format(**row) for row in rows),
            *(f"note: {row['name']}: {note}" for row in rows for note in row["notes"]),
        ]
        streams.say("\n".join(map(printable, lines)))


def _job(checking: CheckOptions, verify: bool, **others: Any) -> Job:
    from bnfold.api.jobs import Job

    _turn_off_tf32(checking)
    return Job(checking=checking.unless_skipped(verify=verify), **others)


def _require_format(source: NamedModel, path: Path, converting: OnnxOptions) -> None:
    suffix = path.suffix.lower()
    if source.is_pytorch and suffix not in (".onnx", *_TORCH_OUTPUTS):
        raise InputError(Refuse.OUTPUT_FORMAT(path=path))
    if not source.is_pytorch and suffix in _TORCH_OUTPUTS:
        raise InputError(Refuse.OUTPUT_FORMAT(path=path))
    if converting.opset is not None and suffix in _TORCH_OUTPUTS:
        raise InputError(Refuse.OPSET_WITHOUT_ONNX(path=path))


def _turn_off_tf32(checking: CheckOptions) -> None:
    """No option of onnxruntime's does that fully, and NVIDIA's libraries read this only once."""
    if re.search("cuda|tensorrt", f"{checking.provider} {checking.reference_provider}", re.I):
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


def _named_models(names: Sequence[str], loading: LoadOptions) -> list[NamedModel]:
    from bnfold.api.sources import NamedModel

    models = [NamedModel(name, LoadOptions(trust=loading.trust)) for name in names]
    # A file brings its own weights, unless it is the only PyTorch model.
    modules = [model for model in models if model.is_pytorch]
    takers = [model for model in modules if not Path(model.text).is_file()] or modules
    if not takers and (loading.weights or loading.weights_key or loading.model_args):
        raise InputError(Refuse.WEIGHTS_OF_ONNX())
    return [NamedModel(model.text, loading) if model in takers else model for model in models]
