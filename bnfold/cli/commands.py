"""The five commands."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bnfold.atomic import is_same_place
from bnfold.cli import options
from bnfold.cli.output import Output, fail
from bnfold.cli.text import printable
from bnfold.errors import BnfoldError, CheckError, InputError, NotEquivalentError

if TYPE_CHECKING:
    from bnfold.api.sources import Named

DIFFERENT, BAD_INPUT, UNDECIDED, BUG, INTERRUPTED = 1, 2, 3, 70, 130
_TORCH_OUTPUTS = (".pt2", ".safetensors")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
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
    # onnxruntime reads this when it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@main.command()
@click.argument("model")
@options.writing
@options.planning
@options.converting
@options.loading
@options.feeding
@options.checking
@options.reporting
def fold(model: str, output: Path | None, **given: Any) -> None:
    """Fold a model, check it and write it: ONNX to ONNX, PyTorch to .pt2, .safetensors or .onnx."""
    from bnfold.api.pipeline import run

    (source,) = _sources([model], given)
    output = output or _default_output(source, ".pt2" if source.is_pytorch else ".onnx")
    suffix = output.suffix.lower()
    if suffix not in (".onnx", *_TORCH_OUTPUTS) if source.is_pytorch else suffix in _TORCH_OUTPUTS:
        raise InputError(
            f"cannot write {output}: ONNX stays ONNX, and PyTorch goes to .pt2, .safetensors "
            "or .onnx"
        )
    if given["opset"] is not None and suffix in _TORCH_OUTPUTS:
        raise InputError(f"--opset is for ONNX files, and {output} is none")
    form = {
        "to_onnx": source.is_pytorch and suffix == ".onnx",
        "keep_class": suffix == ".safetensors",
    }
    _turn_off_tensorrts_tf32(given)
    with Output.of(given, [source], output) as out:
        out.deliver(run(source, **form, **given))


@main.command()
@click.argument("model")
@options.writing
@options.exporting
@options.planning
@options.loading
@options.feeding
@options.checking
@options.reporting
def export(model: str, output: Path | None, **given: Any) -> None:
    """Export a PyTorch model to folded ONNX, and check it against PyTorch."""
    from bnfold.api.pipeline import run

    (source,) = _sources([model], given)
    _turn_off_tensorrts_tf32(given)
    with Output.of(given, [source], output or _default_output(source, ".onnx")) as out:
        out.deliver(run(source, to_onnx=True, **given))


@main.command()
@click.argument("reference")
@click.argument("candidate")
@click.option("--by-position", is_flag=True, help="Match inputs and outputs in order, not by name.")
@options.loading
@options.feeding
@options.checking
@options.reporting
def verify(reference: str, candidate: str, **given: Any) -> None:
    """Check that two models, from any tool, compute the same."""
    from bnfold.api.comparing import verify_models
    from bnfold.api.pipeline import idle_option_warnings
    from bnfold.report.records import Report

    sources = _sources([reference, candidate], given)
    _turn_off_tensorrts_tf32(given)
    with Output.of(given, sources) as out:
        check = verify_models(*sources, **given)
        out.show(Report(check=check, warnings=tuple(idle_option_warnings(given))))
    if not check:
        status = DIFFERENT if check.verdict == "different" else UNDECIDED
        if given["quiet"]:
            fail(f"{check.verdict}: {check.reason}", status)
        raise SystemExit(status)


@main.command()
@click.argument("model")
@options.planning
@options.converting
@options.loading
@options.feeding
@options.reporting
def inspect(model: str, **given: Any) -> None:
    """Say what would fold, what would stay and why. No model is written."""
    from bnfold.api.pipeline import run

    (source,) = _sources([model], given)
    with Output.of(given, [source]) as out:
        out.deliver(run(source, verify=False, **given), every_layer=True)


@main.command()
@click.argument("models", nargs=-1, required=True)
@options.timing
@options.loading
@options.feeding
@options.printing
def bench(models: tuple[str, ...], threads: int, runs: int, **given: Any) -> None:
    """Time models in turns, as they would be deployed."""
    from bnfold.api.comparing import bench_models
    from bnfold.report.records import FORMAT

    sources = _sources(list(models), given)
    with Output.of(given, sources):
        timings = bench_models(sources, threads, runs, **given)
    rows = [
        {"name": name, "provider": timing.provider, **dataclasses.asdict(timing.latency)}
        | {"notes": timing.notes}
        for name, timing in zip(models, timings, strict=True)
    ]
    if given["as_json"]:
        method = {"format": FORMAT, "shape": timings[0].shape, "threads": threads, "runs": runs}
        click.echo(json.dumps(method | {"models": rows}, indent=2))
    elif not given["quiet"]:
        click.echo(f"input {timings[0].shape}, threads {threads or 'all'}, {runs} runs in turns")
        click.echo("median ms  spread ms  speedup  model")
        line = "{median_ms:9.3f}  {spread_ms:9.3f}  {speedup:6.2f}x  {name}  ({provider})"
        lines = [line.format(**row) for row in rows]
        lines += [f"note: {row['name']}: {note}" for row in rows for note in row["notes"]]
        click.echo(printable("\n".join(lines)))


def _turn_off_tensorrts_tf32(given: dict[str, Any]) -> None:
    """It has no option for that, and keeps the value that its first session saw."""
    if "tensorrt" in f"{given['provider']} {given['reference_provider']}".lower():
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


def _sources(names: list[str], given: dict[str, Any]) -> list[Named]:
    from bnfold.api.sources import Named

    sources = [Named(name, trust=given["trust"]) for name in names]
    # A file brings its own weights, unless it is the only PyTorch model.
    takers = [source for source in sources if source.is_pytorch]
    takers = [source for source in takers if not Path(source.text).is_file()] or takers
    flags = {"--weights": "weights", "--weights-key": "weights_key", "--model-arg": "model_args"}
    if not takers and (used := [flag for flag, name in flags.items() if given[name]]):
        raise InputError(f"{used[0]} is for PyTorch models: an ONNX file holds its own weights")
    chosen = given["weights"], given["trust"], given["weights_key"], given["model_args"]
    return [Named(source.text, *chosen) if source in takers else source for source in sources]


def _default_output(source: Named, suffix: str) -> Path:
    path = Path(source.text)
    if source.is_pytorch and not path.is_file():
        return Path(f"{re.split(r'[:/]', source.text.rstrip('/'))[-1]}.folded{suffix}")
    output = path.parent / f"{path.stem}.folded{suffix}"
    if is_same_place(output, path):
        raise InputError(f"cannot write {output}: it is {path} by a link; name an output with -o")
    return output
