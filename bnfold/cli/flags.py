"""The flags that commands share. Each group reaches a command as one record of options."""

import ast
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import click

from bnfold.cli.help import Option
from bnfold.cli.output import Printing
from bnfold.errors import InputError
from bnfold.options import (
    CheckOptions,
    ExportOptions,
    FoldOptions,
    InputOptions,
    LoadOptions,
    OnnxOptions,
    PrecisionOptions,
    parse_shapes,
)
from bnfold.report.messages import Refuse

Command = Callable[..., None]
# What other languages and configuration files write.
_MEANT = {
    **dict.fromkeys(["true", "yes", "on"], "True"),
    **dict.fromkeys(["false", "no", "off"], "False"),
    **dict.fromkeys(["none", "null"], "None"),
}
PATH = click.Path(path_type=Path, readable=False)


def _group(
    topic: str, argument: str, record: Callable[..., object], *options: Option
) -> Callable[[Command], Command]:
    """Each option has the name of a field of the record. The help lists them under `topic`."""
    for option in options:
        option.topic = topic

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_record(**values: Any) -> None:
            fields = {str(option.name): values.pop(str(option.name)) for option in options}
            command(**values, **{argument: record(**fields)})

        # That is where click's own decorators leave their options, the last one first.
        vars(with_record).setdefault("__click_params__", []).extend(reversed(options))
        return with_record

    return decorate


def _single(topic: str, option: Option) -> Callable[[Command], Command]:
    name = str(option.name)
    return _group(topic, name, lambda **values: values[name], option)


def _flag(name: str, text: str) -> Option:
    return Option([name], is_flag=True, help=text)


def _switch_off(name: str, text: str) -> Option:
    return Option([f"--no-{name}", name], flag_value=False, default=True, help=text)


def _shapes(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Any:
    return parse_shapes(texts)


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
        literal = _MEANT.get(text.strip().lower())
        if literal and text.strip() != literal:
            raise InputError(Refuse.AMBIGUOUS_ARGUMENT(name=name, text=text, literal=literal))
        with suppress(SyntaxError, TypeError, ValueError):
            arguments[name] = ast.literal_eval(text)
    return arguments


def _dynamic(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Any:
    if not texts or texts in (("batch",), ("all",), ("none",)):
        return texts[0] if texts else None
    try:
        pairs = (text.rpartition("=") for text in texts)
        axes = {name: [int(axis) for axis in listed.split(",")] for name, _, listed in pairs}
    except ValueError:
        raise click.BadParameter("write batch, all, none, or axes such as x=0,2,3") from None
    return axes[""] if axes.keys() == {""} else axes


def _running() -> tuple[Option, ...]:
    return (
        Option(
            ["--provider"],
            default="cpu",
            show_default=True,
            help="onnxruntime's: cuda, webgpu, ...",
        ),
        Option(
            ["--provider-option", "provider_options"],
            multiple=True,
            callback=_pairs,
            metavar="KEY=VALUE",
            help="An option for that provider.",
        ),
        Option(["--custom-ops"], type=PATH, metavar="LIBRARY", help="Custom operators to load."),
        Option(
            ["--runtime", "runtimes"],
            type=click.Choice(["opencv", "openvino", "ncnn"]),
            multiple=True,
            help="Also run the ONNX file there.",
        ),
    )


_PRINTING = (
    Option(["--json", "as_json"], is_flag=True, help="Print JSON instead of text."),
    Option(["-q", "--quiet"], is_flag=True, help="Print nothing but errors."),
    Option(["-v", "--verbose"], is_flag=True, help="Print all details, and log each stage."),
)

output = click.option(
    "-o", "--output", metavar="FILE|FOLDER/", help="The default is NAME.folded.onnx or .pt2."
)
verify = _single("Check", _switch_off("verify", "Skip the check."))
test_data = _single(
    "Check",
    Option(
        ["--save-test-data", "test_data"],
        type=PATH,
        metavar="FOLDER",
        help="Save a few inputs and outputs.",
    ),
)
by_position = _single(
    "Check", _flag("--by-position", "Match inputs and outputs in order, not by name.")
)
threads = _single(
    "Timing",
    Option(["--threads"], type=click.IntRange(min=0), default=1, help="1, or 0 for every core."),
)
runs = _single(
    "Timing",
    Option(
        ["--runs"], type=click.IntRange(min=1), default=50, help="Timed runs of each model: 50."
    ),
)

loading = _group(
    "PyTorch models",
    "loading",
    LoadOptions,
    Option(["--weights"], type=PATH, help="A checkpoint for a PyTorch model."),
    Option(["--weights-key"], metavar="KEY", help="Which of its sets of weights, such as ema."),
    Option(
        ["--model-arg", "model_args"],
        multiple=True,
        callback=_literals,
        metavar="NAME=VALUE",
        help="An argument for the model's factory.",
    ),
    _flag("--trust", "Open files that run code: .pt2, TorchScript, pickles."),
)
inputs = _group(
    "Inputs",
    "inputs",
    InputOptions,
    Option(
        ["--shape", "shapes"],
        multiple=True,
        callback=_shapes,
        metavar="[NAME=]2x8[:int64]",
        help="An input's shape, and its type if that is no float.",
    ),
    Option(
        ["--inputs", "samples"], type=PATH, help="Real inputs: .npy, .npz, test data or images."
    ),
    Option(["--mean"], callback=_numbers, metavar="R,G,B", help="Subtract from images in [0, 1]."),
    Option(["--std"], callback=_numbers, metavar="R,G,B", help="Then divide them by this."),
)
checking = _group(
    "Check",
    "checking",
    CheckOptions,
    *_running(),
    Option(["--reference-provider"], help="Run the original on this provider instead."),
    Option(["--rtol"], type=float, help="Use this tolerance, relative to each channel's size."),
    Option(["--atol"], type=float, help="Use this absolute tolerance."),
)
running = _group("Timing", "running", CheckOptions, *_running())
precision = _group(
    "Precision",
    "precision",
    PrecisionOptions,
    Option(
        ["--dtype"], metavar="float16", help="Convert the result. export takes other types too."
    ),
    _flag("--keep-io-types", "Leave inputs and outputs in float32."),
)
allowed_precision = _group(
    "Precision",
    "precision",
    PrecisionOptions,
    Option(["--dtype"], metavar="float16", help="Allow for the candidate's rounding in that type."),
)
folding = _group(
    "Folding",
    "folding",
    FoldOptions,
    Option(["--keep"], multiple=True, metavar="PATTERN", help="Leave these layers alone."),
    _flag("--adjacent-only", "Only fold into the layer just before."),
    _switch_off("merge", "Do not merge branches, or layers in sequence."),
    _flag("--fold-all", "Also fold what would spoil a quantization, or cross modules."),
    _flag("--equalize", "Even out the ranges of weights between layers."),
    Option(
        ["--kept-as"], type=click.Choice(["conv", "arithmetic"]), help="The form of BNs that stay."
    ),
)


def _ends() -> tuple[Option, ...]:
    return (
        Option(
            ["--only-output", "outputs"], multiple=True, metavar="NAME", help="Keep only these."
        ),
        Option(
            ["--raw-input"],
            metavar="uint8,nhwc,bgr",
            help="Take such images, and apply --mean and --std inside.",
        ),
    )


def _converting() -> tuple[Option, ...]:
    return (
        Option(["--opset"], type=int, help="Raise or lower an ONNX model's opset to this."),
        _flag("--freeze-initializers", "Fold initializers that an input can override."),
        _flag("--simplify", "Also remove constant and needless nodes."),
    )


converting = _group("ONNX files", "converting", OnnxOptions, *_converting())
deploying = _group(
    "ONNX files",
    "converting",
    OnnxOptions,
    *_converting(),
    Option(
        ["--dynamic"],
        multiple=True,
        callback=_dynamic,
        metavar="none|batch",
        help="Fix the sizes at --shape, or free the batch.",
    ),
    *_ends(),
)
exporting = _group(
    "Export",
    "exporting",
    ExportOptions,
    Option(["--opset"], type=int, help="The default is 17, or the lowest that works."),
    Option(
        ["--dynamic"],
        multiple=True,
        callback=_dynamic,
        default=["batch"],
        metavar="batch|all|none|[NAME=]0,2,3",
        help="The dynamic axes.  [default: batch]",
    ),
    Option(["--input-name", "input_names"], multiple=True, help="Repeat it for each input."),
    Option(["--output-name", "output_names"], multiple=True, help="Repeat it for each output."),
    *_ends(),
    Option(
        ["--metadata"],
        multiple=True,
        callback=_pairs,
        metavar="KEY=VALUE",
        help="Store this text in the file.",
    ),
    _switch_off("fold", "Leave every BN in place."),
    _switch_off("guards", "Write what the trace gives, though it is wrong for other inputs."),
)
printing = _group("Output", "printing", Printing, *_PRINTING)
reporting = _group(
    "Output",
    "printing",
    Printing,
    Option(["--report"], type=PATH, metavar="FILE.json|.html", help="Write a full report."),
    *_PRINTING,
)
