"""How a module is called, and what it returns, as flat lists of tensors."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError
from bnfold.torch_model.compat.internals import children_of, leaves_with_paths, pytree

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_TRACED = (Tensor, torch.SymInt, torch.SymFloat)


@dataclass(frozen=True)
class Nest:
    """Nested containers with their tensors taken out."""

    spec: pytree.TreeSpec
    # The other leaves, by position.
    plain: dict[int, Any]
    # A path for each tensor, such as `logits` or `features.0`.
    names: tuple[str, ...]

    @staticmethod
    def of(tree: Any, what: str) -> tuple[Nest, list[Any]]:
        leaves, spec = list(leaves_with_paths(tree)), pytree.tree_structure(tree)
        for path, leaf in leaves:
            if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
                _register(type(leaf))
                return Nest.of(tree, what)
            if not isinstance(leaf, _TRACED + PLAIN):
                raise InputError(
                    f"{what}{pytree.keystr(path)} is a {type(leaf).__name__}; only tensors, plain "
                    "values, and tuples, lists, dicts and dataclasses of them are supported"
                )
        plain = {i: leaf for i, (_, leaf) in enumerate(leaves) if not isinstance(leaf, _TRACED)}
        found = [(path, leaf) for path, leaf in leaves if isinstance(leaf, _TRACED)]
        names = tuple(".".join(re.findall(r"[\w-]+", pytree.keystr(path))) for path, _ in found)
        return Nest(spec, plain, names), [leaf for _, leaf in found]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A new process has to learn of the dataclasses again."""
        vars(self).update(state)
        pending = [self.spec]
        while pending:
            spec = pending.pop()
            pending += children_of(spec)
            if dataclasses.is_dataclass(spec.type) and spec.type not in pytree.SUPPORTED_NODES:
                _register(spec.type)

    def filled(self, tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        count = self.spec.num_leaves
        leaves = [self.plain[i] if i in self.plain else next(remaining) for i in range(count)]
        return pytree.tree_unflatten(leaves, self.spec)


def _register(kind: Any) -> None:
    name = f"{kind.__module__}.{kind.__qualname__}"
    torch.export.register_dataclass(kind, serialized_type_name=name)


@dataclass(frozen=True)
class Calling:
    """The arguments of the example call, by the names of `forward`'s parameters."""

    nest: Nest
    arguments: tuple[str, ...]
    positional_count: int
    # All that `forward` takes by position, and the plain defaults of what the example left out.
    parameters: tuple[str, ...]
    defaults: dict[str, Any]

    @staticmethod
    def of(module: nn.Module, example: Any) -> tuple[Calling, list[Tensor]]:
        """`example` is a tensor, a tuple of arguments or a mapping of keyword arguments."""
        args, kwargs = split_example(example)
        declared = _parameters_of(module)
        names = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names += [f"input_{index}" for index in range(len(names), len(args))]
        named = dict(zip(names, args, strict=False)) | kwargs
        nest, tensors = Nest.of(named, "example_inputs")
        if not tensors:
            raise InputError("example_inputs holds no tensor")
        defaults = {p.name: p.default for p in declared if isinstance(p.default, PLAIN)}
        return Calling(nest, tuple(named), len(args), tuple(names), defaults), tensors

    @staticmethod
    def required_count(module: nn.Module) -> int:
        declared = _parameters_of(module)
        return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in declared)

    def unflatten(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        items = list(self.nest.filled(tensors).items())
        args = tuple(value for _, value in items[: self.positional_count])
        return args, dict(items[self.positional_count :])

    def gather(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors of a call, which must otherwise be the example's."""
        named = dict(zip(self.parameters, args, strict=False)) | kwargs
        given = self.defaults | named
        extra = [
            name
            for name, value in named.items()
            if name not in self.arguments
            and (isinstance(value, Tensor) or value != self.defaults.get(name))
        ]
        if extra or len(args) > len(self.parameters) or any(n not in given for n in self.arguments):
            raise InputError(
                f"this model was captured with the arguments {', '.join(self.arguments)}, "
                f"not {', '.join(named)}"
            )
        leaves, spec = pytree.tree_flatten({name: given[name] for name in self.arguments})
        plain = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        if spec != self.nest.spec or plain != self.nest.plain:
            raise InputError("this model was captured with other plain arguments, or other nesting")
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    if not isinstance(module, torch.jit.ScriptModule):
        return list(inspect.signature(module.forward).parameters.values())
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    forward: Any = module.forward
    return [
        inspect.Parameter(
            re.sub(r"\W", "_", a.name),
            kind,
            default=a.default_value if a.has_default_value() else empty,
        )
        for a in forward.schema.arguments[1:]
    ]


def split_example(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Call):
        return example.args, example.kwargs
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if type(example) is tuple else (example,)), {}


@dataclass(frozen=True)
class Call:
    """An example with both kinds of argument, as a .pt2 file may hold."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def output_names(nest: Nest) -> list[str]:
    return [
        name if name[:1].isalpha() else "_".join(filter(None, ["output", name]))
        for name in nest.names
    ]


class Flat(nn.Module):
    """The user's module, taking and returning nothing but tensors."""

    PREFIX = "model"

    def __init__(self, model: nn.Module, calling: Calling) -> None:
        super().__init__()
        self.training = False
        self.model = model
        self.calling = calling

    def run(self, tensors: Sequence[Tensor]) -> tuple[Nest, list[Tensor]]:
        args, kwargs = self.calling.unflatten(tensors)
        return Nest.of(self.model(*args, **kwargs), "the output")

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.run(tensors)[1])
