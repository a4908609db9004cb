"""Say things in the user's own module paths."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import torch
from torch import fx, nn

from bnfold.engine.outcome import LayerStatus
from bnfold.report.messages import Message, Warn, some
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.compat.internals import slots
from bnfold.torch_model.trace.rebinding import users_hooks


def user_path(path: str) -> str:
    return "" if path == Flat.PREFIX else path.removeprefix(f"{Flat.PREFIX}.")


def module_calls(node: fx.Node) -> dict[str, str]:
    """The calls that a node was traced in, from the outermost, with each module's path."""
    stack = node.meta.get("nn_module_stack") or {}
    return {call: user_path(path) for call, (path, _) in stack.items()}


def module_path(node: fx.Node) -> str:
    return next(reversed(module_calls(node).values()), "")


def is_batch_norm(module: nn.Module) -> bool:
    """A module of any class that holds a mean and a variance, or calls itself a BN."""
    attributes = slots(module, "buffers") | slots(module, "parameters") | vars(module)
    held = " ".join(name for name, value in attributes.items() if value is not None).lower()
    is_named = any("batchnorm" in kind.__name__.lower() for kind in type(module).__mro__)
    is_named |= "batchnorm" in getattr(module, "original_name", "").lower()
    if not slots(module, "modules"):
        return is_named or ("mean" in held and "var" in held)
    # timm's have an activation as a child. One that holds a BN is a container, whatever its name.
    return is_named and not any(map(is_batch_norm, islice(module.modules(), 1, None)))


class Names:
    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.batch_norms = {p for p, module in self.modules.items() if p and is_batch_norm(module)}

    def of(self, path: str, operation: str) -> str:
        """A layer goes by its path, and an operation in a container by that plus its name."""
        module = self.modules.get(path)
        is_layer = module is not None and set(slots(module, "modules")) <= {"parametrizations"}
        if path in self.batch_norms or (path and is_layer):
            return path
        return f"{path}.{operation}" if path else operation

    def of_node(self, node: fx.Node) -> str:
        path = module_path(node)
        stored = [
            str(n.target).rpartition(".")[0] for n in node.all_input_nodes if n.op == "get_attr"
        ]
        # A graph or TorchScript has lost its calls, but its parameters keep their paths.
        has_no_calls = isinstance(self.modules.get(path), fx.GraphModule | torch.jit.ScriptModule)
        if stored and stored[0] and has_no_calls:
            return stored[0]
        return self.of(path, node.name)

    def by_module(self, statuses: Iterable[LayerStatus]) -> list[LayerStatus]:
        """One entry for each BN module, however many calls and operations it was traced as."""
        merged: dict[object, LayerStatus] = {}
        for index, status in enumerate(statuses):
            if status.name not in self.batch_norms:
                merged[index] = status
            elif status.name not in merged or merged[status.name].reason is None:
                merged[status.name] = replace(status, kind="batch_norm")
        return list(merged.values())

    def with_hooks(self) -> list[str]:
        return [path or "the model" for path, module in self.modules.items() if users_hooks(module)]

    def untrained_warnings(self) -> list[Message]:
        paths = [
            p for p in self.modules if p in self.batch_norms and _is_untrained(self.modules[p])
        ]
        return [Warn.UNTRAINED(layers=some(paths, most=1))] if paths else []


def _is_untrained(module: nn.Module) -> bool:
    starts = [
        bool((buffer == ("var" in name)).all())
        for name, buffer in module.named_buffers(recurse=False)
        if "mean" in name or "var" in name
    ]
    return bool(starts) and all(starts)
