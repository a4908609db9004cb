"""Which code of a model could use one module of a pair without the other."""

from collections.abc import Iterable, Iterator
from inspect import getattr_static
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any, Literal, NamedTuple

from torch import nn

from bnfold.torch_model.compat.internals import hooks_of
from bnfold.torch_model.names import is_batch_norm
from bnfold.torch_model.seals import Pair
from bnfold.torch_model.source.reading import Findings, Use


class Apart(NamedTuple):
    function: str
    # Why the BN stays: a method of the model's own returns the first one's result, which should
    # stay right, or one computes with weights that no seal covers.
    stays: Literal["returned", "listed"] | None = None
    # The dotted paths of the methods that could hand that result to their caller.
    methods: tuple[str, ...] = ()


def methods_of(found: Iterable[Apart]) -> list[str]:
    return [method for each in found for method in each.methods]


class Source:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._found = model, Findings()
        self._paths = {module: path for path, module in model.named_modules()}
        for module in model.modules():
            if list(module.children()) and not is_batch_norm(module):
                for method in _methods(module):
                    self._found.read(method, [], {})
            if getattr_static(type(module), "forward") is nn.Sequential.forward:
                self._note_sequence(list(module.children()))

    def apart(self, pair: Pair) -> Apart | None:
        first, second = map(self._model.get_submodule, pair)
        uses = self._found.uses
        norm, layer = (first, second) if is_batch_norm(first) else (second, first)
        # A folded BN has no tensors, so a function that reads them fails by itself.
        failing = {use.function for use in uses[norm] if use.reads_weights}
        apart = [
            *(u for u in uses[first] if not u.reads_weights and u.target is not second),
            *(u for u in uses[second] if not u.reads_weights and u.source is not first),
            *(u for u in uses[layer] if u.reads_weights and u.function not in failing),
        ]
        leaking = [
            (use, f"{self._paths.get(owner)}.{name}".removeprefix("."))
            for use in uses[first]
            for owner in use.owners
            if not use.reads_weights and use.target is not second and owner in self._paths
            if (name := use.function.rpartition(".")[2]) != "forward"
            and isinstance(getattr_static(owner, name, None), FunctionType)
            and name not in vars(owner)
        ]
        for use, method in leaking:
            if use.is_returned and "." not in method:
                return Apart(use.function, stays="returned")
        if layer in self._found.multiplied:
            return Apart(self._found.multiplied[layer], stays="listed")
        for holder, function in self._found.unread.items():
            if any(module in (first, second) for module in holder.modules()):
                return Apart(f"{function}, which has no source,")
        methods = tuple(dict.fromkeys(method for _, method in leaking))
        return Apart(apart[0].function, methods=methods) if apart else None

    def _note_sequence(self, children: list[nn.Module]) -> None:
        for (source, child), (_, target) in pairwise(pairwise([None, *children, None])):
            assert child is not None
            self._found.uses[child].append(Use("Sequential.forward", source=source, target=target))


def _methods(module: nn.Module) -> Iterator[Any]:
    """All that can be called once it has been built, with the module as its first argument."""
    # What a library adds to nn.Module itself, as transformers does, is no method of this model.
    for kind in (each for each in type(module).__mro__ if each is not nn.Module):
        for name, member in vars(kind).items():
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, FunctionType) and name != "__init__":
                yield MethodType(function, module)
    yield from (MethodType(hook, module) for hook in hooks_of(module))
    yield from filter(callable, vars(module).values())
