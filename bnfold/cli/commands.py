"""The five commands."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bnfold.cli import flags
from bnfold.cli.output import Output, Printing, fail
from bnfold.errors import BnfoldError, CheckError, InputError, NotEquivalentError
from bnfold.files import is_same_place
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
    from bnfold.api.sources import NamedModel

DIFFERENT, BAD_INPUT, UNDECIDED, BUG, INTERRUPTED = 1, 2, 3, 70, 130
_TORCH_OUTPUTS = (".pt2", ".safetensors")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with spelled_as_flags():
            return self._invoke_with_exit_codes(ctx)

    def _invoke_with_exit_codes(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NotEquivalentError as error:
            fail(f"{error}\nNo model was written.", DIFFERENT)
        except CheckError as error:
            fail(str(error), UNDECIDED)
        except BnfoldError as error:
            fail(str(error), BAD_INPUT)
        except MemoryError:
            fail("out of memory", BAD_INPUT)
        except KeyboardInterrupt:
            # From here on, Python or click would exit with 1, which means "not equivalent".
            fail("interrupted", INTERRUPTED)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except OSError as error:
            fail(str(error), BAD_INPUT)
        except Exception:
            fail(f"this is a bug in bnfold; please report it\n{traceback.format_exc()}", BUG)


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


@main.command()
@click.argument("model")
@flags.output
@flags.verify
@flags.folding
@flags.converting
@flags.precision
@flags.loading
@flags.inputs
@flags.checking
@flags.reporting
def fold(
    model: str,
    output: Path | None,
    verify: bool,
    folding: FoldOptions,
    converting: OnnxOptions,
    precision: PrecisionOptions,
    loading: LoadOptions,
    inputs: InputOptions,
    checking: CheckOptions,
    printing: Printing,
) -> None:
    """Fold a model, check it and write it: ONNX to ONNX, PyTorch to .pt2, .safetensors or .onnx."""
    from bnfold.api import jobs

    (source,) = _named_models([model], loading)
    output = output or _default_output(source, ".pt2" if source.is_pytorch else ".onnx")
    suffix = output.suffix.lower()
    if source.is_pytorch and suffix not in (".onnx", *_TORCH_OUTPUTS):
        raise InputError(Refuse.OUTPUT_FORMAT(path=output))
    if not source.is_pytorch and suffix in _TORCH_OUTPUTS:
        raise InputError(Refuse.OUTPUT_FORMAT(path=output))
    if converting.opset is not None and suffix in _TORCH_OUTPUTS:
        raise InputError(Refuse.OPSET_WITHOUT_ONNX(path=output))
    _turn_off_tf32(checking)
    job = jobs.Job(
        folding=folding, inputs=inputs, checking=checking if verify else None, precision=precision
    )
    with Output(printing, [source], inputs, output) as out:
        if source.is_pytorch and suffix == ".onnx":
            out.deliver(
                jobs.export(source.open(), None, job, ExportOptions(opset=converting.opset))
            )
        else:
            keep_class = suffix == ".safetensors"
            out.deliver(jobs.fold(source.open(), None, job, converting, keep_class=keep_class))


@main.command()
@click.argument("model")
@flags.output
@flags.verify
@flags.exporting
@flags.precision
@flags.folding
@flags.loading
@flags.inputs
@flags.checking
@flags.reporting
def export(
    model: str,
    output: Path | None,
    verify: bool,
    exporting: ExportOptions,
    precision: PrecisionOptions,
    folding: FoldOptions,
    loading: LoadOptions,
    inputs: InputOptions,
    checking: CheckOptions,
    printing: Printing,
) -> None:
    """Export a PyTorch model to folded ONNX, and check it against PyTorch."""
    from bnfold.api import jobs

    (source,) = _named_models([model], loading)
    _turn_off_tf32(checking)
    job = jobs.Job(
        folding=folding, inputs=inputs, checking=checking if verify else None, precision=precision
    )
    with Output(printing, [source], inputs, output or _default_output(source, ".onnx")) as out:
        out.deliver(jobs.export(source.open(), None, job, exporting))


@main.command()
@click.argument("reference")
@click.argument("candidate")
@click.option("--by-position", is_flag=True, help="Match inputs and outputs in order, not by name.")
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
    with Output(printing, [first, second], inputs) as out:
        check = jobs.verify(
            first.open(),
            second.open(),
            inputs,
            checking,
            precision=precision,
            by_position=by_position,
        )
        out.show(Report(check=check))
    if not check:
        status = DIFFERENT if check.verdict == "different" else UNDECIDED
        if printing.quiet:
            fail(f"{check.verdict}: {check.reason}", status)
        raise SystemExit(status)


@main.command()
@click.argument("model")
@flags.folding
@flags.converting
@flags.loading
@flags.inputs
@flags.reporting
def inspect(
    model: str,
    folding: FoldOptions,
    converting: OnnxOptions,
    loading: LoadOptions,
    inputs: InputOptions,
    printing: Printing,
) -> None:
    """Say what would fold, what would stay and why. No model is written."""
    from bnfold.api import jobs

    (source,) = _named_models([model], loading)
    job = jobs.Job(folding=folding, inputs=inputs, checking=None)
    with Output(printing, [source], inputs) as out:
        out.deliver(jobs.fold(source.open(), None, job, converting), every_layer=True)


@main.command()
@click.argument("models", nargs=-1, required=True)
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
    with Output(printing, sources, inputs):
        timings = jobs.bench([s.open() for s in sources], models, inputs, running, threads, runs)
    shape = timings[0].shape
    rows = [
        {"name": name, "provider": t.provider, **dataclasses.asdict(t.latency), "notes": t.notes}
        for name, t in zip(models, timings, strict=True)
    ]
    if printing.as_json:
        method = {"format": FORMAT, "shape": shape, "threads": threads, "runs": runs}
        click.echo(json.dumps(method | {"models": rows}, indent=2))
    elif not printing.quiet:
        click.echo(f"input {shape}, threads {threads or 'all'}, {runs} interleaved runs")
        click.echo("median ms  spread ms  speedup  model")
        line = "{median_ms:9.3f}  {spread_ms:9.3f}  {speedup:6.2f}x  {name}  ({provider})"
        lines = [line.format(**row) for row in rows]
        lines += [f"note: {row['name']}: {note}" for row in rows for note in row["notes"]]
        click.echo(printable("\n".join(lines)))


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


def _default_output(source: NamedModel, suffix: str) -> Path:
    path = Path(source.text)
    if source.is_pytorch and not path.is_file():
        return Path(f"{re.split(r'[:/]', source.text.rstrip('/'))[-1]}.folded{suffix}")
    output = path.parent / f"{path.stem}.folded{suffix}"
    if is_same_place(output, path):
        raise InputError(f"cannot write {output}: it is {path} by a link; name an output with -o")
    return output
