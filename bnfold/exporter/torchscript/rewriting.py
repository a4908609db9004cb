"""Calls that the TorchScript exporter writes wrongly or not at all, traced as others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bnfold.errors import pass_on
from bnfold.exporter.decompositions import atan2, log_sigmoid
from bnfold.exporter.torchscript.decisions import Site
from bnfold.report.messages import Refuse
from bnfold.torch_model.trace.capture import NotTraceable

_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    # torch.distributions validates its arguments with this.
    "_is_all_true": torch.all,
    "atan2": atan2,
    "arctan2": atan2,
    "log_sigmoid": log_sigmoid,
}


# The first whose ScatterElements can add. Most sums over repeated indices become overwrites.
_SUMMING_OPSET = 16


def _truth_values(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.bool, torch.uint8) else x != 0


def _summands(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.long()


# What these calls first do to their operand, and the exporter leaves out.
_CONVERSIONS = {"all": _truth_values, "any": _truth_values, "cumsum": _summands}


class Rewriting(TorchFunctionMode):
    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset
        # The tensor whose size was last asked for, and the answer.
        self._last_size: tuple[Any, Any] = None, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        op, kwargs = name.removesuffix("_"), kwargs or {}
        if op == "index_put" and kwargs.get("accumulate", args[3:] == (True,)):
            raise NotTraceable(Refuse.INDEXED_SUM(op=op, site=Site.of_caller()))
        if op in ("scatter_add", "index_add"):
            _require_summing(op, self._opset, Site.of_caller())
        if op == "index_add":
            return _index_add(name, *args, **kwargs)
        if name in _CONVERSIONS and args:
            args = _CONVERSIONS[name](args[0]), *args[1:]
        result = pass_on(func if kwargs else _REPLACEMENTS.get(name, func), args, kwargs)
        if name == "size":
            self._last_size = args[0], result
        return self._trimmed(*result, *args) if name == "_pad_packed_sequence" else result

    def _trimmed(self, padded: Tensor, lengths: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        """Without `total_length`, torch pads to the longest sequence. The file would not."""
        _, batch_sizes, batch_first, _, length = arguments
        # The file has them in 32 bits, though the trace says 64.
        lengths = lengths.int().long()
        measured, size = self._last_size
        if measured is batch_sizes and size is length:
            padded = torch.narrow(padded, int(batch_first), 0, lengths.max())  # type: ignore[call-overload]
        return padded, lengths


def _index_add(
    name: str, input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1
) -> Tensor:
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    scatter = getattr(input, name.replace("index", "scatter"))
    values = source if alpha == 1 else alpha * source
    return scatter(dim, index.long().reshape(shape).expand_as(source), values)


def require_right_sums(script: torch.jit.ScriptModule, opset: int) -> None:
    for node in _script_nodes(script.inlined_graph):
        op, site = node.kind().removeprefix("aten::").removesuffix("_"), "the TorchScript code"
        if op == "index_add" or (op == "index_put" and node.inputsAt(3).toIValue() is not False):
            raise NotTraceable(Refuse.INDEXED_SUM(op=op, site=site))
        if op == "scatter_add":
            _require_summing(op, opset, site)


def _require_summing(op: str, opset: int, site: object) -> None:
    if opset < _SUMMING_OPSET:
        raise NotTraceable(Refuse.SUM_OPSET(op=op, opset=_SUMMING_OPSET, site=site))


def _script_nodes(block: Any) -> list[Any]:
    nodes = list(block.nodes())
    return nodes + [n for node in nodes for inner in node.blocks() for n in _script_nodes(inner)]
