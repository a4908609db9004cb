"""The options that commands share. Each has the name of its keyword in the Python API."""

import ast
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]
_shown = partial(click.option, show_default=True)
PATH = click.Path(path_type=Path, readable=False)


def _group(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _switch_off(name: str, text: str) -> Decorator:
    return click.option(f"--no-{name}", name, flag_value=False, default=True, help=text)


def _numbers(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        return tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        raise click.BadParameter(f"{text!r} is no list of numbers, such as 0.5,0.5,0.5") from None


def _pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Any:
    if odd := [text for text in texts if "=" not in text[1:]]:
        raise click.BadParameter(f"write {option.metavar}, not {odd[0]!r}")
    return dict(text.split("=", 1) for text in texts)


def _literals(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Any:
    arguments = _pairs(context, option, texts)
    for name, text in arguments.items():
        with suppress(SyntaxError, TypeError, ValueError):
            arguments[name] = ast.literal_eval(text)
    return arguments


def _dynamic(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Any:
    if not texts or texts in (("batch",), ("all",), ("none",)):
        return texts[0] if texts else "batch"
    try:
        pairs = (text.rpartition("=") for text in texts)
        axes = {name: [int(axis) for axis in listed.split(",")] for name, _, listed in pairs}
    except ValueError:
        raise click.BadParameter("write batch, all, none, or axes such as x=0,2,3") from None
    return axes[""] if axes.keys() == {""} else axes


_colours = partial(click.option, callback=_numbers, metavar="R,G,B")

loading = _group(
    click.option("--weights", type=PATH, help="A checkpoint for a PyTorch model."),
    click.option("--weights-key", metavar="KEY", help="Which of its sets of weights, such as ema."),
    click.option(
        "--model-arg",
        "model_args",
        multiple=True,
        callback=_literals,
        metavar="NAME=VALUE",
        help="An argument for the model's factory.",
    ),
    click.option(
        "--trust", is_flag=True, help="Open files that run code: .pt2, TorchScript, pickles."
    ),
)
feeding = _group(
    click.option("--shape", multiple=True, metavar="[NAME=]1x3x224x224", help="An input's shape."),
    click.option("--inputs", type=PATH, help="Real inputs: .npy, .npz, test data or pictures."),
    _colours("--mean", help="Subtract from pictures in [0, 1]."),
    _colours("--std", help="Then divide them by this."),
    _shown("--provider", default="cpu", help="The onnxruntime provider: cuda, webgpu, ..."),
)
checking = _group(
    click.option("--reference-provider", help="Run the original on this provider instead."),
    click.option("--rtol", type=float, help="Use this limit, relative to each channel's size."),
    click.option("--atol", type=float, help="Use this absolute limit."),
)
planning = _group(
    click.option("--keep", multiple=True, metavar="PATTERN", help="Leave these layers alone."),
    click.option("--adjacent-only", is_flag=True, help="Only fold into the layer just before."),
    _switch_off("merge", "Do not merge branches, or layers in a row."),
    click.option("--fold-all", is_flag=True, help="Also fold what would spoil a quantization."),
    click.option("--equalize", is_flag=True, help="Even out the ranges of weights between layers."),
    click.option(
        "--kept-as", type=click.Choice(["conv", "arithmetic"]), help="The form of BNs that stay."
    ),
)
converting = _group(
    click.option("--opset", type=int, help="Raise an ONNX model's opset to this."),
    click.option(
        "--freeze-initializers", is_flag=True, help="Fold initializers that an input can override."
    ),
)
writing = _group(
    click.option("-o", "--output", type=PATH, help="The default is NAME.folded.onnx or .pt2."),
    _switch_off("verify", "Skip the check."),
)
exporting = _group(
    click.option("--opset", type=int, help="The default is torch's."),
    click.option(
        "--dynamic",
        multiple=True,
        callback=_dynamic,
        metavar="batch|all|none|[NAME=]0,2,3",
        help="The dynamic axes.  [default: batch]",
    ),
    click.option("--input-name", "input_names", multiple=True, help="Repeat it for each input."),
    click.option("--output-name", "output_names", multiple=True, help="Repeat it for each output."),
    click.option(
        "--only-output", "outputs", multiple=True, metavar="NAME", help="Keep only these."
    ),
    click.option("--dtype", metavar="float32|float16|...", help="Convert the model first."),
    click.option(
        "--raw-input",
        metavar="uint8,nhwc,bgr",
        help="Take such pictures, and apply --mean and --std inside.",
    ),
    click.option(
        "--metadata",
        multiple=True,
        callback=_pairs,
        metavar="KEY=VALUE",
        help="Store this text in the file.",
    ),
    _switch_off("fold", "Leave every BN in place."),
)
timing = _group(
    _shown("--threads", type=click.IntRange(min=0), default=1, help="0 uses every core."),
    _shown("--runs", type=click.IntRange(min=1), default=50, help="Timed runs of each model."),
)
printing = _group(
    click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text."),
    click.option("-q", "--quiet", is_flag=True, help="Print nothing but errors."),
)
reporting = _group(
    click.option("--report", type=PATH, metavar="FILE.json|.html", help="Write a full report."),
    printing,
)
