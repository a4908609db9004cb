"""`bnfold.fold`, `export`, `verify` and `load`. Each turns its keywords into options for a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, cast

from bnfold.api import jobs
from bnfold.api.reporting import warn_of
from bnfold.api.result import FoldResult, Model, StrPath
from bnfold.api.sources import open_model
from bnfold.errors import InputError, require_extra
from bnfold.options import (
    CheckOptions,
    Dynamic,
    ExportOptions,
    FoldOptions,
    InputOptions,
    OnnxOptions,
    PrecisionOptions,
    Shape,
    as_names,
    parse_shapes,
)
from bnfold.report.records import Check, Report

if TYPE_CHECKING:
    import torch
    from onnx import ModelProto
    from torch import nn
    from torch.export import ExportedProgram

    from bnfold.arrays import Array

# One call's arguments: a tensor or an array, a tuple of arguments, or a dict of them by name.
Sample: TypeAlias = "torch.Tensor | Array | tuple[Any, ...] | Mapping[str, Any]"
# What the check runs: one sample, a list of them, or a file or a folder.
Inputs: TypeAlias = "Sample | list[Any] | StrPath"
AnyModel: TypeAlias = "nn.Module | ExportedProgram | ModelProto | StrPath"
Module = TypeVar("Module", bound="nn.Module")
Record = TypeVar("Record")


def fold(
    model: Model | ExportedProgram | StrPath,
    example_inputs: Sample | list[Any] | None = None,
    *,
    keep: str | Sequence[str] = (),
    adjacent_only: bool = False,
    merge: bool = True,
    freeze_initializers: bool = False,
    keep_class: bool = False,
    verify: bool = True,
    inputs: Inputs | None = None,
    shape: Shape | None = None,
    provider: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    fold_all: bool = False,
    equalize: bool = False,
    kept_as: Literal["conv", "arithmetic"] | None = None,
    opset: int | None = None,
    reference_provider: str | None = None,
    dtype: str | None = None,
    keep_io_types: bool = False,
    provider_options: Mapping[str, object] | None = None,
    custom_ops: StrPath | None = None,
    runtimes: str | Sequence[str] = (),
    save_test_data: StrPath | None = None,
    simplify: bool = False,
    dynamic: Literal["none", "batch"] | None = None,
    outputs: str | Sequence[str] = (),
    raw_input: str | Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> FoldResult[Model]:
    """Fold an `nn.Module`, an `onnx.ModelProto` or an ONNX file. The argument is not changed.

    Args:
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. A PyTorch
            model is traced with it, and an ONNX model is checked on it.
        keep: Names or glob patterns of layers to leave as they are.
        adjacent_only: Only fold into the layer just before.
        merge: Merge linear layers that are parallel or in sequence, where that is less arithmetic.
        freeze_initializers: Treat ONNX initializers that an input can override as constants.
        keep_class: Return a copy of the module's own class rather than a captured graph.
        fold_all: Also make the folds that would spoil a later quantization, and in a kept class
            those that change what inner modules return.
        equalize: Even out the ranges of weights between neighbouring layers.
        kept_as: Write the BNs that stay without a BN operator.
        opset: Raise or lower an ONNX model's opset. For a module, the opset of a saved .onnx.
        simplify: Also remove an ONNX model's constant and needless nodes.
        dynamic: "none" fixes its sizes at `shape`, and "batch" frees its batch. Both simplify.
        outputs: The tensors that it is to return. What they do not need is dropped.
        raw_input, mean, std: Put the preprocessing into it, as `bnfold.export` does.
        dtype: "float16" converts an ONNX model after the fold.
        keep_io_types: With that, inputs and outputs stay in float32.
        save_test_data: A folder for a few inputs of an ONNX model, with the original's outputs.
        verify: Check the result against the original. The other arguments are `bnfold.verify`'s.

    Raises:
        NotEquivalentError, UndecidedError: The check failed, or could not be made.

    Example:
        >>> import bnfold, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        >>> result = bnfold.fold(model, torch.randn(2, 3, 16, 16))
        >>> [(layer.name, layer.status) for layer in result.report.layers]
        [('1', 'folded')]
        >>> result.model(torch.randn(5, 3, 16, 16)).shape
        torch.Size([5, 8, 14, 14])
    """
    given = dict(locals())
    job, onnx_options = _job(given), _record(OnnxOptions, given | {"outputs": as_names(outputs)})
    result = jobs.fold(open_model(model), example_inputs, job, onnx_options, keep_class=keep_class)
    warn_of(result.report)
    return cast("FoldResult[Model]", result)


def export(
    module: nn.Module | ExportedProgram,
    example_inputs: Sample | list[Any] | None,
    path: StrPath,
    *,
    fold: bool = True,
    guards: bool = True,
    opset: int | None = None,
    dynamic: Dynamic = "batch",
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    keep: str | Sequence[str] = (),
    adjacent_only: bool = False,
    merge: bool = True,
    verify: bool = True,
    inputs: Inputs | None = None,
    shape: Shape | None = None,
    provider: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    dtype: torch.dtype | str | None = None,
    raw_input: str | Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    outputs: Sequence[str] = (),
    metadata: Mapping[str, str] | None = None,
    fold_all: bool = False,
    equalize: bool = False,
    kept_as: Literal["conv", "arithmetic"] | None = None,
    reference_provider: str | None = None,
    keep_io_types: bool = False,
    provider_options: Mapping[str, object] | None = None,
    custom_ops: StrPath | None = None,
    runtimes: str | Sequence[str] = (),
    save_test_data: StrPath | None = None,
) -> Report:
    """Write an `nn.Module`, as in eval mode, to a folded ONNX file. The module is not changed.

    Args:
        fold: With False, every BN stays in place.
        guards: With False, the file is what the example's trace gives. It then does not raise for
            inputs that take another branch, and numbers and state that the trace froze stay so.
        opset: The default is 17, or the lowest later one that the model needs.
        dynamic: "batch", "all", "none", the dynamic axes of every input, or those by input name.
        input_names, output_names: The defaults come from `forward` and from what it returns.
        dtype: "float16" converts the file after the fold. Any other type converts the module first.
        raw_input: Any of "uint8" or "float32", "nhwc" and "bgr". The file then takes such images,
            and computes `(pixels - mean) / std` from RGB pixels between 0 and 1 itself.
        outputs: The names of the outputs to keep. The default is all.
        metadata: Text to store in the file, by key.

    The other arguments and the errors are `bnfold.fold`'s.

    Example:
        >>> import bnfold, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        >>> report = bnfold.export(model, torch.randn(1, 3, 16, 16), "model.onnx")
        >>> report.before.nodes, report.after.nodes, report.check.verdict
        (2, 1, 'equivalent')
    """
    given = dict(locals())
    jobs.require_destination(Path(path))
    names = {key: as_names(given[key]) for key in ("input_names", "output_names", "outputs")}
    job, options = _job(given), _record(ExportOptions, given | names)
    result = jobs.export(open_model(module), example_inputs, job, options)
    warn_of(result.report)
    return result.save(path)


def verify(
    reference: AnyModel,
    candidate: AnyModel,
    inputs: Inputs | None = None,
    *,
    shape: Shape | None = None,
    provider: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    by_position: bool = False,
    reference_provider: str | None = None,
    dtype: str | None = None,
    provider_options: Mapping[str, object] | None = None,
    custom_ops: StrPath | None = None,
    runtimes: str | Sequence[str] = (),
) -> Check:
    """Compare two models, each an `nn.Module`, an `onnx.ModelProto` or an ONNX file.

    Args:
        inputs: What to run instead of generated inputs: an array or a tensor, a tuple or a dict of
            them, a list of such samples, or a file or a folder.
        shape: Sizes for dynamic dimensions, such as `"1x3x224x224"` or `{"x": (1, 3, 224, 224)}`.
        provider: The onnxruntime provider, such as "cuda" or "webgpu".
        rtol, atol: Replace the measured limit with `atol + rtol * size of the channel`.
        by_position: Match inputs and outputs in order, whatever their names.
        reference_provider: Run the reference on this one instead, such as "cpu".
        dtype: "float16" allows for the rounding of a float16 candidate against a float32 reference.
        provider_options: onnxruntime's options for the provider, such as `{"device_id": 1}`.
        custom_ops: A library of custom operators for onnxruntime.
        runtimes: Also run an ONNX candidate in these: "opencv", "openvino" or "ncnn".

    Returns:
        A check that is true only if the verdict is "equivalent".

    Example:
        >>> import bnfold
        >>> from torch import nn
        >>> bnfold.verify(nn.ReLU6(), nn.Hardtanh(0, 6), shape="2x8").verdict
        'equivalent'
        >>> bnfold.verify(nn.ReLU6(), nn.ReLU(), shape="2x8").verdict
        'different'
    """
    given = dict(locals())
    models = open_model(reference), open_model(candidate)
    checking, precision = _checking(given), _record(PrecisionOptions, given)
    return jobs.verify(
        *models, _inputs(given), checking, precision=precision, by_position=by_position
    )


def load(model: Module, path: StrPath) -> Module:
    """Make a fresh instance of a class into the folded model that was saved as .safetensors.

    The instance is changed in place, and returned in eval mode. After an error it is as it was.

    Example:
        >>> import bnfold, torch
        >>> from torch import nn
        >>> def build():
        ...     return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        >>> result = bnfold.fold(build(), torch.randn(2, 3, 16, 16), keep_class=True)
        >>> _ = result.save("folded.safetensors")
        >>> bnfold.load(build(), "folded.safetensors")[1]
        Identity()
    """
    require_extra("torch", "torch", "safetensors")
    from torch import nn

    from bnfold.torch_model.save.checkpoint import load_checkpoint

    if not isinstance(model, nn.Module):
        raise InputError(f"load takes an instance of the model first, not a {type(model).__name__}")
    load_checkpoint(model, Path(path))
    return model


def _record(kind: type[Record], given: Mapping[str, Any]) -> Record:
    """Each keyword has the name of its field, as each flag has. None stands for the default."""
    names = signature(kind).parameters
    return kind(**{name: given[name] for name in names if given.get(name) is not None})


def _inputs(given: dict[str, Any]) -> InputOptions:
    spelled = {"samples": given["inputs"], "shapes": parse_shapes(given["shape"])}
    return _record(InputOptions, given | spelled)


def _checking(given: dict[str, Any]) -> CheckOptions:
    return _record(CheckOptions, given | {"runtimes": as_names(given["runtimes"])})


def _job(given: dict[str, Any]) -> jobs.Job:
    folder = given["save_test_data"]
    return jobs.Job(
        folding=_record(FoldOptions, given | {"keep": as_names(given["keep"])}),
        inputs=_inputs(given),
        checking=_checking(given).unless_skipped(verify=given["verify"]),
        test_data=None if folder is None else Path(folder),
        precision=_record(PrecisionOptions, given),
    )
