"""What Python reads from tensors while TorchScript traces. The trace keeps only the outcome.

Sizes are tensors too in such a trace, so this sees a branch on a size as it sees one on values.
"""

from __future__ import annotations

import inspect
import linecache
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bnfold.errors import pass_on
from bnfold.torch_model.compat.internals import pytree, traced_uses

# Python is told a "branch" or a "number". A "count" of pieces and an "argument" stay inside torch.
Kind = Literal["branch", "number", "count", "argument"]

_NUMBERS = {
    "__int__",
    "__float__",
    "__index__",
    "__complex__",
    "item",
    "tolist",
    "numpy",
    "__array__",
}
# A longer list holds data, and no thresholds.
_FEW = 8
_MODE_METHODS = {"__torch_function__", "compute", "pass_on"}


@dataclass(frozen=True)
class Site:
    """One instruction of the model's code."""

    code: CodeType
    line: int
    offset: int
    # The numbers that the code has at hand there, and may compare with.
    numbers: tuple[float, ...] = field(compare=False)

    @staticmethod
    def of_caller() -> Site:
        frame: Any = inspect.currentframe()
        plumbing = (__file__, torch.overrides.__file__, Tensor.__len__.__code__.co_filename)
        while frame.f_code.co_filename in plumbing or frame.f_code.co_name in _MODE_METHODS:
            frame = frame.f_back
        return Site(frame.f_code, frame.f_lineno, frame.f_lasti, tuple(_numbers_in(frame)))

    def __str__(self) -> str:
        text = linecache.getline(self.code.co_filename, self.line).strip()
        return f"{Path(self.code.co_filename).name}:{self.line}: {text}"


@dataclass
class Decision:
    """All that was read at one site."""

    site: Site
    kind: Kind
    # Each traced tensor that was read, and a constant of what it held.
    readings: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def is_told(self) -> bool:
        return self.kind in ("branch", "number")

    def holds(self, *, only_nonzero: bool = False) -> Tensor:
        """A traced scalar that is true where the code would read the same again."""
        result = None
        for traced, value in self.readings:
            if traced.dtype == torch.bool and value.numel() == 1:
                # OpenCV has no Equal for booleans.
                same = traced if only_nonzero or value else ~traced
            else:
                same = traced != 0 if only_nonzero else traced == value
            same = same.all() if same.dim() else same.clone()
            result = same if result is None else result & same
        assert result is not None
        return result


class DecisionRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.decisions: dict[Site, Decision] = {}
        self.order: list[Site] = []

    def answer(self, site: Site, traced: Tensor) -> Tensor:
        """What the code is told that the tensor holds."""
        return traced

    def compute(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return pass_on(func, args, kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (condition := _condition(name, args, kwargs)) is not None:
            return bool(self._read("branch", condition))
        if name == "__len__" and args[0].dim():
            return int(self._read("number", torch.as_tensor(args[0].shape[0])))
        if name in _NUMBERS:
            return pass_on(func, (self._read("number", args[0]), *args[1:]), kwargs)
        operands = pytree.tree_leaves((args, kwargs))
        scalars = [(x, traced_uses(x)) for x in operands if isinstance(x, Tensor) and not x.dim()]
        result = self.compute(func, args, kwargs)
        if name in ("split", "chunk", "unbind"):
            self._note_pieces(name, args, kwargs, result)
        elif isinstance(result, Tensor):
            # Some arguments, such as the size of a pooling, are traced as constants.
            for scalar, uses in scalars:
                if scalar is not result and traced_uses(scalar) == uses:
                    self._read("argument", scalar)
        return result

    def _note_pieces(self, name: str, args: Any, kwargs: Any, pieces: Any) -> None:
        """The file makes as many pieces as the trace did, whatever is left over."""
        whole = args[0]
        settings = list(args[1:]) + [value for key, value in kwargs.items() if key != "dim"]
        axis = kwargs.get("dim", settings[1] if len(settings) > 1 else 0)
        # With any pieces, the file's own Split fails for another count.
        if name == "unbind" and not pieces:
            axis = kwargs.get("dim", settings[0] if settings else 0)
            self._read("argument", torch.as_tensor(whole.shape[axis]))
        elif name == "split" and not isinstance(settings[0], list | tuple):
            self._read("count", torch.as_tensor(whole.shape[axis] <= settings[0] * len(pieces)))
        elif name == "chunk" and len(pieces) != settings[0]:
            self._read("count", torch.as_tensor(whole.shape[axis]))

    def _read(self, kind: Kind, traced: Tensor) -> Tensor:
        site = Site.of_caller()
        decision = self.decisions.setdefault(site, Decision(site, kind))
        # A copy, since the code may change the tensor in place afterwards.
        decision.readings.append(
            (traced.clone(), torch.tensor(traced.tolist(), dtype=traced.dtype))
        )
        self.order.append(site)
        return self.answer(site, traced) if decision.is_told else traced


def _condition(name: str, args: Any, kwargs: Any) -> Tensor | None:
    """For a function that gives Python a truth value, that value as a tensor."""
    if name in ("__bool__", "is_nonzero") or (name == "item" and args[0].dtype == torch.bool):
        return args[0].bool()
    if name == "__contains__":
        return (args[0] == args[1]).any()
    if name == "equal" and args[0].shape == args[1].shape:
        return (args[0] == args[1]).all()
    if name == "allclose":
        found, wanted, *given = args
        limits = dict(zip(("rtol", "atol"), given, strict=False)) | kwargs
        limit = limits.get("atol", 1e-8) + limits.get("rtol", 1e-5) * wanted.abs()
        return ((found - wanted).abs() <= limit).all()
    return None


def _numbers_in(frame: Any) -> list[float]:
    """The constants, variables and globals of a function, and the attributes that it names."""
    found = [*frame.f_code.co_consts, *frame.f_locals.values()]
    found += [frame.f_globals.get(name) for name in frame.f_code.co_names]
    found += [frame.f_locals.get(name) for name in frame.f_code.co_freevars]
    # Twice, for `self.config.limit`.
    for _ in range(2):
        names = frame.f_code.co_names
        found += [inspect.getattr_static(x, name, None) for x in found for name in names]
        found = list({id(x): x for x in found}.values())
    found += [n for x in found if isinstance(x, tuple | list) and len(x) <= _FEW for n in x]
    return [n for n in found if type(n) in (int, float) and math.isfinite(n)]
