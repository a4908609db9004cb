"""Fold into the user's own class: decide what can be written back, then write it."""

from __future__ import annotations

import inspect
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, fx, nn

from bnfold.engine.affine import Affine
from bnfold.engine.chains import join_chains
from bnfold.engine.graph import NoRule
from bnfold.engine.linear import Linear
from bnfold.torch_model.aliasing import Memory
from bnfold.torch_model.arrays import like
from bnfold.torch_model.context import Scope, arguments, is_variable
from bnfold.torch_model.names import module_calls, module_path
from bnfold.torch_model.rules import NORM_PARAMETERS, is_matmul

_BECAUSE = "with keep_class"
_IN_CODE = f"which is written out in a forward method, and must stay {_BECAUSE}"


class Copy(nn.Identity):
    """Stands in for a BN whose result is changed in place while its input is still needed."""

    def forward(self, input: Tensor) -> Tensor:
        return input.clone()


class WriteBack:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._modules = scope.names.modules
        model = scope.program.model
        stored = (
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        )
        self._holders = Counter(id(tensor) for _, tensor in stored)
        self._paths = Counter(id(module) for module in self._modules.values())
        self._by_name = {node.name: node for node in scope.values}
        self._calls: dict[str, set[str]] = defaultdict(set)
        self._traced: dict[str, list[fx.Node]] = defaultdict(list)
        for node in scope.program.graph.nodes:
            for call, path in module_calls(node).items() if node.op == "call_function" else ():
                self._calls[path].add(call)
                self._traced[path].append(node)
        # For each BN module that can go: its own affine nodes, and the nodes after them.
        self._parts: dict[str, tuple[list[fx.Node], list[fx.Node]]] = {}

    def restrict(self) -> None:
        """Lock the nodes whose change could not be written back."""
        view = self._scope.view
        for layer in view.live(Linear):
            layer.locked = layer.locked or self._layer_obstacle(layer)
        by_module: dict[str, list[Affine]] = defaultdict(list)
        for node in view.live(Affine):
            by_module[module_path(node.sources[0])].append(node)
        for path, nodes in by_module.items():
            clause = self._norm_obstacle(path, nodes)
            is_writable = not clause and len(nodes) == 1 and self._has_own_statistics(nodes[0])
            for node in nodes:
                if clause and not node.locked:
                    node.locked, node.reason = clause, NoRule(clause).as_sentence()
                elif not is_writable:
                    node.read_only = f"whose numbers cannot be rewritten {_BECAUSE}"
        join_chains(view)
        for nodes in by_module.values():
            if len(left := [node for node in nodes if not node.removed and not node.locked]) > 1:
                for node in left:
                    node.locked = f"which can only be removed as a whole {_BECAUSE}"
                    node.reason = NoRule(node.locked).as_sentence()

    def write(self, model: nn.Module) -> None:
        """Change `model`, a fresh copy of the one that was captured."""
        gone: list[fx.Node] = []
        for node in self._scope.view.nodes:
            if isinstance(node, Linear) and node.rewritten:
                layer = model.get_submodule(module_path(node.sources[0]))
                if node.is_scaled:
                    _assign(layer, "weight", node.folded_weight())
                if layer.bias is not None or node.state.bias.any():
                    _assign(layer, "bias", node.folded_bias())
            elif isinstance(node, Affine) and node.removed:
                gone += node.sources
            elif isinstance(node, Affine) and node.rewritten:
                given = arguments(node.sources[0])
                for role, values in zip(
                    NORM_PARAMETERS, node.state.batch_norm_parameters(), strict=True
                ):
                    path, _, name = given[role].target.rpartition(".")
                    _assign(model.get_submodule(path), name, values)
                gone += node.sources[1:]
        memory = Memory(self._scope.program.graph, set(gone))
        for path in dict.fromkeys(map(module_path, gone)):
            model.set_submodule(path, self._replacement(path, model.get_submodule(path), memory))

    def observable(self, value_name: str) -> str | None:
        """The module whose output shows this value, if that output kept its meaning."""
        path = module_path(self._by_name[value_name])
        if not path or self._call_obstacle(path):
            return None
        last = self._scope.values.get(self._traced[path][-1])
        return path if last and last.shape is not None and not last.altered else None

    def _call_obstacle(self, path: str) -> str | None:
        module = self._modules[path]
        if len(self._calls[path]) > 1 or self._paths[id(module)] > 1:
            return f"which is called more than once, and must stay {_BECAUSE}"
        if module._forward_hooks or module._forward_pre_hooks:
            return f"which has hooks, and must stay {_BECAUSE}"
        return None

    def _is_own(self, operand: Any, path: str) -> bool:
        """A stored tensor of this module that nothing else holds or reads."""
        if not isinstance(operand, fx.Node) or operand.op != "get_attr":
            return False
        tensor = self._scope.program.attributes[str(operand.target)]
        is_here = str(operand.target).rpartition(".")[0] == path
        return is_here and self._holders[id(tensor)] == 1 and len(operand.users) == 1

    def _layer_obstacle(self, layer: Linear) -> str | None:
        path, given = module_path(layer.sources[0]), arguments(layer.sources[0])
        if not path or is_matmul(layer.sources[0]):
            return _IN_CODE
        if clause := self._call_obstacle(path):
            return clause
        if layer.no_output_change:
            return f"which is recurrent, and must stay {_BECAUSE}"
        for role in ("weight", "bias"):
            operand = given[role]
            if operand is not None and not (
                self._is_own(operand, path) and operand.target.endswith(role)
            ):
                return f"whose {role} is shared or computed, and must stay {_BECAUSE}"
        module = self._modules[path]
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        passes_bias = code and not {"bias", "super"}.isdisjoint(code.co_names)
        if given["bias"] is None and not (getattr(module, "bias", True) is None and passes_bias):
            layer.no_bias = f"which cannot be given a bias {_BECAUSE}"
        return None

    def _has_own_statistics(self, node: Affine) -> bool:
        given, path = arguments(node.sources[0]), module_path(node.sources[0])
        return all(self._is_own(given.get(role), path) for role in NORM_PARAMETERS)

    def _norm_obstacle(self, path: str, nodes: list[Affine]) -> str | None:
        if not path or not (path in self._scope.names.batch_norms or nodes[0].state.statistics):
            return _IN_CODE
        if clause := self._call_obstacle(path):
            return clause
        inside = set(self._traced[path])
        if any(not inside.issuperset(n.users) for n in self._scope.program.stored_under[path]):
            return f"whose parameters are also read elsewhere, and must stay {_BECAUSE}"
        computed = list(filter(is_variable, self._traced[path]))
        own, tail = computed[: len(nodes)], computed[len(nodes) :]
        if own != [node.sources[0] for node in nodes] or _takes_more(self._modules[path]):
            return _IN_CODE
        allowed = {own[-1], *tail}
        if any(is_variable(n) and n not in allowed for node in tail for n in node.all_input_nodes):
            return _IN_CODE
        if any(not inside.issuperset(node.users) for node in computed[:-1]):
            return _IN_CODE
        needs_nothing_else = all(allowed.issuperset(node.all_input_nodes) for node in tail)
        if not needs_nothing_else and not _children(path, own[-1], tail):
            return _IN_CODE
        self._parts[path] = own, tail
        return None

    def _replacement(self, path: str, old: nn.Module, memory: Memory) -> nn.Module:
        own, tail = self._parts[path]
        (x,) = filter(is_variable, own[0].all_input_nodes)
        needs_copy = memory.is_seen_after(x, own[0]) and memory.is_written_after(x, own[0])
        new: nn.Module = Copy() if needs_copy else nn.Identity()
        if tail:
            names = _children(path, own[-1], tail)
            rest = {n: old.get_submodule(n) for n in names} or {"act": _as_module(own[-1], tail)}
            new = nn.Sequential(OrderedDict({"folded": new} | rest))
        if hasattr(old, "num_features"):
            new.num_features = old.num_features
        return new.eval()


def _takes_more(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) > 1


def _children(path: str, start: fx.Node, tail: list[fx.Node]) -> list[str]:
    """The child modules that compute `tail` one after another, or none if it is not so simple."""
    by_child: dict[str, list[fx.Node]] = defaultdict(list)
    calls = set()
    for node in tail:
        inner = [(c, p) for c, p in module_calls(node).items() if p.startswith(f"{path}.")]
        if not inner:
            return []
        calls.add(inner[0][0])
        by_child[inner[0][1].removeprefix(f"{path}.")].append(node)
    for name, nodes in by_child.items():
        read = {n for node in nodes for n in node.all_input_nodes if is_variable(n)}
        if read - set(nodes) != {start} or "." in name:
            return []
        start = nodes[-1]
    return list(by_child) if len(calls) == len(by_child) else []


def _as_module(start: fx.Node, tail: list[fx.Node]) -> nn.Module:
    graph = fx.Graph()
    copies = {start: graph.placeholder("x")}
    for node in tail:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output(copies[tail[-1]])
    return fx.GraphModule(nn.Module(), graph)


def _assign(module: nn.Module, name: str, values: NDArray[Any]) -> None:
    old = getattr(module, name)
    if old is None:
        weight = module.get_parameter("weight")
        setattr(module, name, nn.Parameter(like(values, weight), weight.requires_grad))
    else:
        with torch.no_grad():
            old.copy_(like(values, old))
