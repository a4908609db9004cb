"""The TorchScript exporter writes most sums over repeated indices as overwrites."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bnfold.errors import pass_on
from bnfold.exporter.torchscript.decisions import DecisionRecorder, Site
from bnfold.report.messages import Refuse
from bnfold.torch_model.trace.capture import NotTraceable

# The first whose ScatterElements can add.
_SUMMING_OPSET = 16


class RightSums(DecisionRecorder):
    """Traces `index_add` as `scatter_add`, and refuses what cannot be written."""

    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def compute(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        op = name.removesuffix("_")
        if op == "index_put" and kwargs.get("accumulate", args[3:] == (True,)):
            raise NotTraceable(Refuse.INDEXED_SUM(op=op, site=Site.of_caller()))
        if op in ("scatter_add", "index_add") and self._opset < _SUMMING_OPSET:
            cause = Refuse.SUM_OPSET(op=op, opset=_SUMMING_OPSET, site=Site.of_caller())
            raise NotTraceable(cause)
        if op == "index_add":
            return _index_add(name, *args, **kwargs)
        return pass_on(func, args, kwargs)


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
        if op == "scatter_add" and opset < _SUMMING_OPSET:
            raise NotTraceable(Refuse.SUM_OPSET(op=op, opset=_SUMMING_OPSET, site=site))


def _script_nodes(block: Any) -> list[Any]:
    nodes = list(block.nodes())
    return nodes + [n for node in nodes for inner in node.blocks() for n in _script_nodes(inner)]
