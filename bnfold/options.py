"""What the user asks for, as records. The command and the Python API both build these."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from bnfold.errors import InputError
from bnfold.report.messages import Refuse

# "1x3x224x224", "x=1x3x224x224", a tuple of sizes, a dict of those by name, or several strings.
Shape = str | Sequence[int] | Mapping[str, Sequence[int]] | Sequence[str]
# "batch", "all", "none", the dynamic axes of every input, or those by input name.
Dynamic = str | Sequence[int] | Mapping[str, Sequence[int]]

_SIZES = r"\s*\d+(\s*[x\N{MULTIPLICATION SIGN}, ]\s*\d+)*\s*,?\s*"
_TYPES = "bool int8 int16 int32 int64 uint8 float16 bfloat16 float32 float64 complex64 complex128"


class NamedShape(NamedTuple):
    """The name and the type are None where the user gave none."""

    name: str | None
    sizes: tuple[int, ...]
    dtype: str | None = None


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How to build a PyTorch model that the command line names."""

    weights: Path | None = None
    weights_key: str | None = None
    model_args: Mapping[str, Any] = field(default_factory=dict)
    trust: bool = False


@dataclass(frozen=True, kw_only=True)
class FoldOptions:
    """Which folds to make, in either format."""

    keep: tuple[str, ...] = ()
    adjacent_only: bool = False
    merge: bool = True
    fold_all: bool = False
    equalize: bool = False
    kept_as: str | None = None

    def __post_init__(self) -> None:
        if self.kept_as not in (None, "conv", "arithmetic"):
            raise InputError(Refuse.BAD_KEPT_AS(given=self.kept_as))


@dataclass(frozen=True, kw_only=True)
class OnnxOptions:
    """What may change in an ONNX file besides its layers."""

    opset: int | None = None
    freeze_initializers: bool = False
    simplify: bool = False
    # "none" or "batch". None leaves the sizes as they are.
    dynamic: Dynamic | None = None
    outputs: tuple[str, ...] = ()
    raw_input: str | Sequence[str] | None = None

    @property
    def simplifies(self) -> bool:
        return self.simplify or self.dynamic is not None

    @property
    def deploys(self) -> bool:
        return bool(self.simplifies or self.outputs or self.raw_input)

    def of_export(self) -> ExportOptions:
        """For a module that `fold` writes as ONNX."""
        dynamic = "batch" if self.dynamic is None else self.dynamic
        return ExportOptions(
            opset=self.opset, dynamic=dynamic, outputs=self.outputs, raw_input=self.raw_input
        )


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    fold: bool = True
    guards: bool = True
    opset: int | None = None
    dynamic: Dynamic = "batch"
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    raw_input: str | Sequence[str] | None = None


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions:
    # A name, or a type of torch's or NumPy's.
    dtype: object = None
    keep_io_types: bool = False

    def __post_init__(self) -> None:
        if self.keep_io_types and not self.is_float16:
            raise InputError(Refuse.IO_TYPES_WITHOUT_FLOAT16())

    @property
    def is_float16(self) -> bool:
        name = getattr(self.dtype, "__name__", str(self.dtype))
        return name.removeprefix("torch.") in ("float16", "half")

    def require_float16_or_none(self) -> None:
        if self.dtype is not None and not self.is_float16:
            raise InputError(Refuse.ONLY_FLOAT16(given=self.dtype))


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """What to run. Without samples, inputs are generated, in these shapes if there are any."""

    # One sample, a list of them, or a path.
    samples: Any = None
    shapes: tuple[NamedShape, ...] = ()
    # An image becomes `(pixels - mean) / std`.
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    @property
    def normalizes(self) -> bool:
        return self.mean is not None or self.std is not None


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    provider: str = "cpu"
    reference_provider: str | None = None
    # For `provider`, and not for another one that runs the reference.
    provider_options: Mapping[str, object] = field(default_factory=dict)
    # A library of onnxruntime's custom operators.
    custom_ops: str | PathLike[str] | None = None
    rtol: float | None = None
    atol: float | None = None
    # Besides onnxruntime, for the final file.
    runtimes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for value in (self.rtol, self.atol):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(Refuse.BAD_TOLERANCE(given=value))

    def unless_skipped(self, *, verify: bool) -> CheckOptions | None:
        if self.runtimes and not verify:
            raise InputError(Refuse.RUNTIME_WITHOUT_CHECK())
        return self if verify else None

    @property
    def provider_of_reference(self) -> str:
        return self.reference_provider or self.provider


def as_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """A lone string is one name, and not a sequence of letters."""
    if isinstance(given, str):
        return (given,)
    return tuple(given or ())


def parse_shapes(given: Shape | None) -> tuple[NamedShape, ...]:
    if given is None:
        return ()
    if isinstance(given, Mapping):
        return tuple(parse_shape(sizes)._replace(name=name) for name, sizes in given.items())
    if isinstance(given, str) or (len(given) and isinstance(given[0], Number)):
        return (parse_shape(given),)
    return tuple(map(parse_shape, given))


def parse_shape(given: Any) -> NamedShape:
    """Read `[NAME=]1x3x224x224[:TYPE]`, `1,3,224,224`, `[1, 3]` or a sequence of sizes."""
    text = given if isinstance(given, str) else "x".join(map(str, given))
    name, _, listed = text.rpartition("=")
    listed, _, dtype = (part.strip() for part in listed.lower().partition(":"))
    if dtype and dtype not in _TYPES.split():
        raise InputError(f"{dtype!r} is no type: write one of {', '.join(_TYPES.split())}")
    listed = listed.strip("[]()")
    sizes = tuple(map(int, re.findall(r"\d+", listed)))
    if not re.fullmatch(_SIZES, listed) or 0 in sizes:
        raise InputError(f"{text!r} is no shape: write positive sizes, as in 1x3x224x224")
    return NamedShape(name.strip() or None, sizes, dtype or None)
