"""An `autograd.Function` may say in a `symbolic` method what to write for it in ONNX.

`torch.export` ignores that, and traces `forward`, which may be a mere stand-in.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.autograd.function import Function, FunctionCtx

from bnfold.errors import InputError, pass_on
from bnfold.exporter.stages import Attempt, Export, Request, run_attempt
from bnfold.inputs.images import ImageFormat
from bnfold.onnx_model import protos
from bnfold.options import ExportOptions, FoldOptions
from bnfold.torch_model.compat.internals import pytree
from bnfold.torch_model.model import TorchModel

_AS_TRACED = ExportOptions(fold=False, guards=False, dynamic="none")


def exports_of_symbolics(model: TorchModel) -> Iterator[tuple[str, Export]]:
    """Each such Function that writes standard operators, by its name and as a model of its own."""
    for function, arguments in _first_calls(model).items():
        with suppress(InputError):
            alone = TorchModel.of(_Call(function), arguments)
            request = Request.of(alone, _AS_TRACED, FoldOptions(), ImageFormat())
            export = run_attempt(request, Attempt("TorchScript", may_freeze=True))
            if all(n.domain in protos.STANDARD_DOMAINS for n in protos.nodes(export.file.proto)):
                yield function.__name__, export


class _Call(nn.Module):
    def __init__(self, function: type[Function]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any) -> Any:
        return self.function.apply(*arguments)


def _first_calls(model: TorchModel) -> dict[type[Function], tuple[Any, ...]]:
    calls: dict[type[Function], tuple[Any, ...]] = {}

    def watched(function: type[Function], forward: Any) -> Any:
        @wraps(forward)
        def watch(*args: Any) -> Any:
            given = tuple(x for x in args if not isinstance(x, FunctionCtx))
            if function not in calls:
                calls[function] = pytree.tree_map_only(Tensor, Tensor.clone, given)
            return pass_on(forward, args, None)

        return staticmethod(watch)

    forwards = {each: each.forward for each in _subclasses(Function) if hasattr(each, "symbolic")}
    with ExitStack() as stack:
        for function, forward in forwards.items():
            stack.enter_context(mock.patch.object(function, "forward", watched(function, forward)))
        if forwards:
            model.run()
    return calls


def _subclasses(base: type[Function]) -> list[type[Function]]:
    return [each for child in base.__subclasses__() for each in (child, *_subclasses(child))]
