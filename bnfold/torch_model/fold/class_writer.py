"""Fold into the user's own class: decide what can be written back, then write it."""

import inspect
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx, nn

from bnfold.engine.edits import Edit, Remove, Rename, Replace, Reweigh
from bnfold.engine.ir.graph import Capabilities, Value
from bnfold.engine.ir.reasons import Cause, Obstacle
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.linear import Linear, Table
from bnfold.engine.passes.chains import join_chains
from bnfold.torch_model.arrays import like
from bnfold.torch_model.compat.internals import hooks_of
from bnfold.torch_model.fold.context import Scope, arguments, is_variable
from bnfold.torch_model.fold.read_layers import NORM_PARAMETERS, is_product, layer_arguments
from bnfold.torch_model.names import module_calls, module_path
from bnfold.torch_model.seals import Pair
from bnfold.torch_model.trace.aliasing import Memory
from bnfold.torch_model.write_back import Copy


class ClassWriter:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._modules = scope.names.modules
        self._holders = holder_counts(scope.program.model)
        self._paths = Counter(id(module) for module in self._modules.values())
        self._calls: dict[str, set[str]] = defaultdict(set)
        self._traced: dict[str, list[fx.Node]] = defaultdict(list)
        for node in scope.program.graph.nodes:
            if node.op != "call_function":
                continue
            for call, path in module_calls(node).items():
                self._calls[path].add(call)
                self._traced[path].append(node)
        self._layers = {module_path(layer.sources[0]) for layer in scope.view.remaining(Linear)}
        # For each BN module that can go: its own affine nodes, and the nodes after them.
        self._parts: dict[str, tuple[list[fx.Node], list[fx.Node]]] = {}

    def restrict(self) -> None:
        """Lock the nodes whose change could not be written back."""
        view = self._scope.view
        view.capabilities = Capabilities(can_rewire=False)
        for layer in view.remaining(Linear):
            layer.locked = layer.locked or self._layer_obstacle(layer)
        by_module: dict[str, list[Affine]] = defaultdict(list)
        for node in view.remaining(Affine):
            by_module[module_path(node.sources[0])].append(node)
        for path, nodes in by_module.items():
            cause = self._norm_obstacle(path, nodes)
            is_writable = not cause and len(nodes) == 1 and self._has_own_statistics(nodes[0])
            for node in nodes:
                if cause and not node.locked:
                    node.locked = cause
                elif not is_writable:
                    node.read_only = True
        join_chains(view)
        for nodes in by_module.values():
            if len(left := [node for node in nodes if not node.removed and not node.locked]) > 1:
                for node in left:
                    node.locked = Cause("as_a_whole")

    def between(self, pairs: set[Pair]) -> dict[Pair, Value]:
        """The tensors that go from the first of a pair to the second, and nowhere else."""
        found = {}
        for value, first, second in self._links():
            if (first, second) in pairs and not self._layers.isdisjoint((first, second)):
                found[first, second] = value
        return found

    def fix_borders(self, open_values: Collection[Value]) -> None:
        """Fix every other tensor that a caller could see."""
        inner = set(open_values)
        for value, first, second in self._links():
            # A layer may call its own BN, and a BN may be several operations.
            is_linear = all(isinstance(n, Linear | Affine) for n in (value.producer, *value.users))
            is_own_norm = is_linear and first in (second, second.rpartition(".")[0])
            is_own_padding = first == second and self._is_layer(first)
            if is_own_norm or is_own_padding:
                inner.add(value)
        for value in self._scope.view.values.values():
            if value.producer and value.users and not value.fixed and value not in inner:
                value.fixed = Obstacle(Cause("crosses_modules"))

    def _links(self) -> Iterator[tuple[Value, str, str]]:
        """Each free tensor with one reader, and the modules that write and read it."""
        for value in self._scope.view.values.values():
            if value.producer and len(value.users) == 1 and not value.fixed:
                (reader,) = value.users
                if value.producer.sources and reader.sources:
                    first, second = value.producer.sources[-1], reader.sources[0]
                    yield value, module_path(first), module_path(second)

    def _is_layer(self, path: str) -> bool:
        return path in self._layers and not list(self._modules[path].children())

    def write(self, model: nn.Module, edits: list[Edit]) -> None:
        """Change `model`, a fresh copy of the one that was captured."""
        gone: list[fx.Node] = []
        for edit in edits:
            if isinstance(edit, Reweigh):
                layer = model.get_submodule(module_path(edit.sources[0]))
                if edit.has_new_weight:
                    _assign(layer, "weight", edit.weight)
                if getattr(layer, "bias", None) is not None or edit.has_bias:
                    _assign(layer, "bias", edit.bias)
            elif isinstance(edit, Remove):
                gone += edit.sources
            elif isinstance(edit, Replace):
                given = arguments(edit.sources[0])
                for role, values in zip(NORM_PARAMETERS, edit.nodes[0].operands, strict=True):
                    path, _, name = given[role].target.rpartition(".")
                    _assign(model.get_submodule(path), name, values)
                gone += edit.sources[1:]
        memory = Memory(self._scope.program.graph, set(gone))
        for path in dict.fromkeys(map(module_path, gone)):
            model.set_submodule(path, self._replacement(path, model.get_submodule(path), memory))

    def changed_returns(self, edits: list[Edit]) -> list[str]:
        """The outermost modules whose result is not what it was. A layer that has absorbed the BN
        after it is not among them, since that is what any fold does."""
        renames = [edit for edit in edits if isinstance(edit, Rename)]
        changed = {edit.old for edit in renames}
        changed |= {
            n.name for e in edits if isinstance(e, Remove | Replace) for n in e.sources[:-1]
        }
        layers = {edit.sources[0].name for edit in edits if isinstance(edit, Reweigh)}
        absorbing = {edit.old for edit in renames if not edit.new.version} & layers
        found: list[str] = []
        for path, nodes in self._traced.items():
            if not path or path not in self._modules:
                continue
            is_layer, inside = not list(self._modules[path].children()), set(nodes)
            results = {n.name for n in nodes if not inside.issuperset(n.users)}
            if is_layer:
                results -= absorbing
            is_inside_found = bool(found) and path.startswith(f"{found[-1]}.")
            if results & changed and not is_inside_found:
                found.append(path)
        return found

    def _call_obstacle(self, path: str) -> Cause | None:
        module = self._modules[path]
        if len(self._calls[path]) > 1 or self._paths[id(module)] > 1:
            return Cause("called_again")
        return Cause("hooked") if hooks_of(module) else None

    def _is_own(self, operand: Any, path: str) -> bool:
        """A stored tensor of this module that nothing else holds or reads."""
        if not isinstance(operand, fx.Node) or operand.op != "get_attr":
            return False
        tensor = self._scope.program.attributes[str(operand.target)]
        is_here = str(operand.target).rpartition(".")[0] == path
        return is_here and self._holders[id(tensor)] == 1 and len(operand.users) == 1

    def _layer_obstacle(self, layer: Linear) -> Cause | None:
        path, given = module_path(layer.sources[0]), layer_arguments(layer.sources[0])
        if not path or is_product(layer.sources[0]):
            return Cause("in_code")
        if cause := self._call_obstacle(path):
            return cause
        if layer.is_recurrent:
            return Cause("recurrent")
        if given["weight"] is None:
            return Cause("missing", "weight")
        for role in ("weight", "bias"):
            operand = given[role]
            if operand is not None and not (
                self._is_own(operand, path) and operand.target.endswith(role)
            ):
                return Cause("shared", role)
        module = self._modules[path]
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        passes_bias = code and not {"bias", "super"}.isdisjoint(code.co_names)
        takes_one = getattr(module, "bias", True) is None and passes_bias
        if given["bias"] is None and not (takes_one or isinstance(layer, Table)):
            layer.no_bias = layer.no_bias or Cause("takes_no_bias")
        return None

    def _has_own_statistics(self, node: Affine) -> bool:
        given, path = arguments(node.sources[0]), module_path(node.sources[0])
        return all(self._is_own(given.get(role), path) for role in NORM_PARAMETERS)

    def _norm_obstacle(self, path: str, nodes: list[Affine]) -> Cause | None:
        if not path or not (path in self._scope.names.batch_norms or nodes[0].state.statistics):
            return Cause("in_code")
        if cause := self._call_obstacle(path):
            return cause
        inside = set(self._traced[path])
        if any(not inside.issuperset(n.users) for n in self._scope.program.stored_under[path]):
            return Cause("shared", "state")
        computed = list(filter(is_variable, self._traced[path]))
        own, tail = computed[: len(nodes)], computed[len(nodes) :]
        if own != [node.sources[0] for node in nodes] or _takes_more(self._modules[path]):
            return Cause("in_code")
        allowed = {own[-1], *tail}
        if any(is_variable(n) and n not in allowed for node in tail for n in node.all_input_nodes):
            return Cause("in_code")
        if any(not inside.issuperset(node.users) for node in computed[:-1]):
            return Cause("in_code")
        needs_nothing_else = all(allowed.issuperset(node.all_input_nodes) for node in tail)
        if not needs_nothing_else and not _children(path, own[-1], tail):
            return Cause("in_code")
        self._parts[path] = own, tail
        return None

    def _replacement(self, path: str, old: nn.Module, memory: Memory) -> nn.Module:
        own, tail = self._parts[path]
        (x,) = filter(is_variable, own[0].all_input_nodes)
        needs_copy = memory.is_seen_after(x, own[0]) and memory.is_written_after(x, own[0])
        rest = {name: old.get_submodule(name) for name in _children(path, own[-1], tail)}
        if tail and not rest:
            rest = {"act": _as_module(own[-1], tail)}
        return replacement_for(old, rest, copies=needs_copy)


def holder_counts(module: nn.Module) -> Counter[int]:
    """Under how many names it has each tensor, by the tensor's id."""
    stored = module.named_parameters, module.named_buffers
    return Counter(id(x) for each in stored for _, x in each(remove_duplicate=False))


def replacement_for(old: nn.Module, rest: dict[str, nn.Module], *, copies: bool) -> nn.Module:
    """What takes the place of a folded BN module. `rest` is what that did after normalizing."""
    new: nn.Module = Copy() if copies else nn.Identity()
    if rest:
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


def _assign(module: nn.Module, name: str, parameter: Any) -> None:
    old, values = getattr(module, name), parameter.compute()
    if old is None:
        weight = module.get_parameter("weight")
        setattr(module, name, nn.Parameter(like(values, weight), weight.requires_grad))
    else:
        with torch.no_grad():
            old.copy_(like(values, old).reshape(old.shape))
