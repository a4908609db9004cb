"""`bnfold.fold`, `bnfold.export` and `bnfold.load`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.api.pipeline import FoldResult, run
from bnfold.atomic import require_writable
from bnfold.errors import InputError, require_extra
from bnfold.report.records import Report
from bnfold.verification.settings import Shape

if TYPE_CHECKING:
    from bnfold.exporter.stages import Dynamic


def fold(
    model: Any,
    example_inputs: Any = None,
    *,
    keep: str | Sequence[str] = (),
    adjacent_only: bool = False,
    merge: bool = True,
    freeze_initializers: bool = False,
    keep_class: bool = False,
    verify: bool = True,
    inputs: Any = None,
    shape: Shape | None = None,
    provider: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    fold_all: bool = False,
    equalize: bool = False,
    kept_as: str | None = None,
    opset: int | None = None,
    reference_provider: str | None = None,
) -> FoldResult:
    """Fold an `nn.Module`, an `onnx.ModelProto` or an ONNX file. The argument is not changed.

    Args:
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. A PyTorch
            model is traced with it, and an ONNX model is checked on it.
        keep: Names or glob patterns of layers to leave as they are.
        adjacent_only: Only fold into the layer just before.
        merge: Merge linear layers that are parallel or in a row, where that is less arithmetic.
        freeze_initializers: Treat ONNX initializers that an input can override as constants.
        keep_class: Return a copy of the module's own class rather than a captured graph.
        fold_all: Also make the folds that would spoil a later quantization.
        equalize: Even out the ranges of weights between neighbouring layers.
        kept_as: "conv" or "arithmetic", to write the BNs that stay without a BN operator.
        opset: Raise an ONNX model's opset to this. For a module, the opset of a saved .onnx.
        verify: Check the result against the original. The other arguments are `bnfold.verify`'s.

    Raises:
        NotEquivalentError, UndecidedError: The check failed, or could not be made.
    """
    return run(**locals())


def export(
    module: Any,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    fold: bool = True,
    opset: int | None = None,
    dynamic: Dynamic = "batch",
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    keep: str | Sequence[str] = (),
    adjacent_only: bool = False,
    merge: bool = True,
    verify: bool = True,
    inputs: Any = None,
    shape: Shape | None = None,
    provider: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    dtype: Any = None,
    raw_input: str | Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    outputs: Sequence[str] = (),
    metadata: Mapping[str, str] | None = None,
    fold_all: bool = False,
    equalize: bool = False,
    kept_as: str | None = None,
    reference_provider: str | None = None,
) -> Report:
    """Write an `nn.Module`, as in eval mode, to a folded ONNX file. The module is not changed.

    Args:
        fold: With False, every BN stays in place.
        opset: The default is torch's.
        dynamic: "batch", "all", "none", the dynamic axes of every input, or those by input name.
        input_names, output_names: The defaults come from `forward` and from what it returns.
        dtype: Convert the model first, such as to "float32".
        raw_input: Any of "uint8" or "float32", "nhwc" and "bgr". The file then takes such pictures,
            and computes `(pixels - mean) / std` from RGB pixels between 0 and 1 itself.
        outputs: The names of the outputs to keep. The default is all.
        metadata: Text to store in the file, by key.

    The other arguments and the errors are `bnfold.fold`'s.
    """
    require_writable(Path(path))
    result = run(model=module, to_onnx=True, **locals())
    result.save(path)
    return result.report


def load(model: Any, path: str | os.PathLike[str]) -> Any:
    """Make a fresh instance of a class into the folded model that was saved as .safetensors.

    The instance is changed in place, and returned in eval mode. After an error it is as it was.
    """
    require_extra("torch", "torch", "safetensors")
    from torch import nn

    from bnfold.torch_model.save.checkpoint import load_checkpoint

    if not isinstance(model, nn.Module):
        raise InputError(f"load takes an instance of the model first, not a {type(model).__name__}")
    return load_checkpoint(model, Path(path))
