"""List each place in a function that could call a layer, or compute with its weights.

The function is read, not run. Each expression stands for a list of the objects that it may be:
modules, their weights, functions, literal names, and lists of these. So `self.blocks[i].conv`
stands for the `conv` of every block. "*" stands for anything else, and as a name it matches all.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from bnfold.torch_model.compat.internals import is_models_own, slots
from bnfold.torch_model.seals import METADATA
from bnfold.torch_model.source import listings
from bnfold.torch_model.source.listings import Listed
from bnfold.torch_model.source.syntax import Definition, Syntax, syntax_of
from bnfold.torch_model.trace.objects import items

Objects = list[Any]

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# They yield tuples.
_ZIPPING = ("enumerate", "zip", "items", "named_children", "named_modules")
_HARMLESS = ("hasattr", "id", "isinstance", "len", "super", "type")
# With these, code gets at what a module takes or returns.
_CALLING = ("forward", "__call__", "register_forward_hook", "register_forward_pre_hook")
_MAX_DEPTH = 8


@dataclass
class Use:
    function: str
    # The modules that this function's first parameter may be, as for one of their methods.
    owners: list[nn.Module] = field(default_factory=list)
    # It reads the module's tensors, and does not call it.
    reads_weights: bool = False
    # The one module whose result it is called with, and the one that alone gets its own.
    source: nn.Module | None = None
    target: nn.Module | None = None
    # The function hands its result to the caller.
    is_returned: bool = False


@dataclass
class Findings:
    uses: dict[nn.Module, list[Use]] = field(default_factory=lambda: defaultdict(list))
    # The modules that a function without source gets hold of, and its name.
    unread: dict[nn.Module, str] = field(default_factory=dict)
    # Likewise, the layers whose listed weights a function multiplies by.
    multiplied: dict[nn.Module, str] = field(default_factory=dict)
    _results: dict[object, Objects] = field(default_factory=dict)
    _depth: int = 0

    def read(self, callee: Any, args: list[Objects], kwargs: dict[str, Objects]) -> Objects | None:
        """What a call may return, or None unless the callee is a function of the model's own."""
        if isinstance(callee, MethodType):
            return self.read(callee.__func__, [[callee.__self__], *args], kwargs)
        if isinstance(callee, partial):
            return self.read(callee.func, [*map(_held, callee.args), *args], kwargs)
        if isinstance(callee, type):
            # It may take apart what it is given, and keep that.
            self.read(inspect.getattr_static(callee, "__init__"), [["*"], *args], kwargs)
        if not isinstance(callee, FunctionType):
            return None
        if not is_models_own((function := inspect.unwrap(callee)).__code__.co_filename):
            return None
        variables = _bound(function, args, kwargs)
        known = [(name, *_modules(x), *_among(x, Listed)) for name, x in variables.items()]
        key = function, *known
        is_due = any(objects for _, *objects in known) and key not in self._results
        if is_due and self._depth < _MAX_DEPTH:
            self._results[key], self._depth = [], self._depth + 1
            reader = _Reader(self, function, syntax := syntax_of(function), variables)
            for definition in (definitions := syntax.definitions_of(function)):
                self._results[key] += reader.body(definition)
            if not definitions:
                given = _modules(list(variables.values()))
                self.unread.update(dict.fromkeys(given, function.__qualname__))
            self._depth -= 1
        return self._results.get(key, [])


def _bound(function: Any, args: list[Objects], kwargs: dict[str, Objects]) -> dict[str, Objects]:
    """Its closure and its parameters."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = _held(cell.cell_contents)
    rest, parameters = list(args), inspect.signature(function).parameters
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            variables[name], rest = [_joined(rest)], []
        else:
            variables[name] = kwargs.get(name) or (rest.pop(0) if rest else [])
    return variables


class _Reader(ast.NodeVisitor):
    def __init__(
        self, found: Findings, function: Any, syntax: Syntax, variables: dict[str, Objects]
    ) -> None:
        self._found, self._function, self._syntax = found, function, syntax
        self._variables, self._returned = variables, Objects()
        first = next(iter(inspect.signature(function).parameters), "")
        self._owners = _modules(variables.get(first, []))
        self._sources: dict[ast.Call, nn.Module] = {}

    def body(self, definition: Definition) -> Objects:
        returned = self.generic_visit(definition)
        return returned if isinstance(definition, ast.Lambda) else self._returned

    def generic_visit(self, node: ast.AST) -> Objects:
        return _joined(map(self.visit, ast.iter_child_nodes(node)))

    def visit_Constant(self, node: ast.Constant) -> Objects:
        return [node.value] if isinstance(node.value, str) else []

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Objects:
        self.generic_visit(node)
        return [
            "".join(
                getattr(x, "value", "") if isinstance(x, ast.Constant) else "*" for x in node.values
            )
        ]

    def visit_Compare(self, node: ast.Compare) -> Objects:
        self.generic_visit(node)
        return ["*"]

    def visit_IfExp(self, node: ast.IfExp) -> Objects:
        self.visit(node.test)
        return self.visit(node.body) + self.visit(node.orelse)

    def visit_BinOp(self, node: ast.BinOp) -> Objects:
        operands = self.generic_visit(node)
        if isinstance(node.op, ast.MatMult):
            self._note_product(operands)
        return ["*" if isinstance(x, str) else x for x in operands]

    def visit_Name(self, node: ast.Name) -> Objects:
        if node.id in self._variables:
            return self._variables[node.id] or ["*"]
        return _held(self._function.__globals__.get(node.id, getattr(builtins, node.id, None)))

    def visit_Attribute(self, node: ast.Attribute) -> Objects:
        return self._attribute(self.visit(node.value), node.attr, node)

    def visit_Subscript(self, node: ast.Subscript) -> Objects:
        holders, keys = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.slice, ast.Slice):
            return [_elements(holders)]
        if all(isinstance(holder, _CONTAINERS) for holder in holders):
            with suppress(ValueError, TypeError, LookupError):
                return [holder[ast.literal_eval(node.slice)] for holder in holders]
        return [x.at(_patterns(keys)) if isinstance(x, Listed) else x for x in _elements(holders)]

    def visit_Starred(self, node: ast.Starred) -> Objects:
        return _elements(self.visit(node.value))

    def visit_List(self, node: ast.AST) -> Objects:
        return [self.generic_visit(node)]

    visit_Tuple = visit_Set = visit_Dict = visit_List

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Objects:
        for loop in node.generators:
            self.visit(loop)
        return [self.visit(node.elt)]

    visit_GeneratorExp = visit_ListComp

    def visit_For(self, node: ast.For | ast.comprehension) -> Objects:
        self._assign(node.target, _elements(self.visit(node.iter)))
        return self.generic_visit(node)

    visit_comprehension = visit_For

    def visit_Assign(
        self, node: ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr
    ) -> Objects:
        objects = self.visit(node.value) if node.value else []
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            self._assign(target, objects)
        return objects

    visit_AnnAssign = visit_AugAssign = visit_NamedExpr = visit_Assign

    def visit_Return(self, node: ast.Return | ast.Yield | ast.YieldFrom) -> Objects:
        self._returned += self.generic_visit(node)
        return []

    visit_Yield = visit_YieldFrom = visit_Return

    def visit_Call(self, node: ast.Call) -> Objects:
        callees, args = self.visit(node.func), list(map(self.visit, node.args))
        kwargs = {str(keyword.arg): self.visit(keyword.value) for keyword in node.keywords}
        given, name = _joined([*args, *kwargs.values()]), _called_name(node)
        if modules := _modules(callees):
            self._note_call(node, modules)
            self._note(_modules(given))
            return []
        holders = self.visit(node.func.value) if isinstance(node.func, ast.Attribute) else []
        if name == "getattr" and len(args) > 1:
            return _joined(self._attribute(args[0], each, node) for each in _patterns(args[1]))
        if name == "get_submodule":
            inner = (each for module in _modules(holders) for each in module.named_modules())
            return [x for path, x in inner if any(fnmatchcase(path, p) for p in _patterns(given))]
        if name == "partial" and len(args) == 1 and not _modules(given):
            return args[0]
        if name in _HARMLESS:
            return ["*"]
        self._follow_listed(node, [*callees, *given])
        results = [self._found.read(callee, args, kwargs) for callee in callees]
        if results and None not in results:
            return _joined(result or [] for result in results) or ["*"]
        if name in ("map", "append") or name not in vars(builtins):
            # Other code may call what it is given.
            self._note(_modules(given))
        elements: Objects
        if name.endswith("children"):
            elements = [child for module in _modules(holders) for child in module.children()]
        elif name.endswith("modules"):
            elements = [inner for module in _modules(holders) for inner in module.modules()]
        else:
            elements = _elements(holders if name in ("items", "values", "get") else given)
        elements = ["*" if isinstance(x, str) else x for x in elements]
        if re.fullmatch(listings.IMITATES_ARGUMENT, name):
            elements = [x for x in elements if not _among([x], Listed)]
        elements += [listed.at(_patterns(given)) for listed in _among(callees, Listed)]
        return [[elements]] if name in _ZIPPING else [elements]

    def _note_call(self, call: ast.Call, modules: list[nn.Module]) -> None:
        source = target = None
        if len(modules) == 1:
            source = self._sources.get(call)
            if following := self._syntax.next_call(call):
                outer, tested = following
                takers = _modules(self.visit(outer.func))
                if len(takers) == 1 and (not tested or self.visit(tested) == takers):
                    target, self._sources[outer] = takers[0], modules[0]
        is_returned = len(modules) == 1 and self._syntax.is_returned(call)
        self._note(modules, source=source, target=target, is_returned=is_returned)

    def _follow_listed(self, call: ast.Call, operands: Objects) -> None:
        if re.fullmatch(listings.MULTIPLIES, name := _called_name(call)):
            self._note_product(operands)
        elif re.fullmatch(listings.STORES, name) and isinstance(call.func, ast.Attribute):
            self._assign(call.func.value, _among(operands, Listed))

    def _note_product(self, operands: Objects) -> None:
        for listed in _among(operands, Listed):
            self._found.multiplied |= dict.fromkeys(listed.owners(), self._function.__qualname__)

    def _note(self, modules: Iterable[nn.Module], **how: Any) -> None:
        for module in modules:
            self._found.uses[module].append(Use(self._function.__qualname__, self._owners, **how))

    def _assign(self, target: ast.expr, objects: Objects) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = _joined([self._variables.get(target.id, []), objects])
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._assign(
                    getattr(part, "value", part) if isinstance(part, ast.Starred) else part,
                    _elements(objects),
                )
        else:
            # Any other method may call it from there.
            self._note(_modules(objects))
            if isinstance(target, ast.Subscript):
                self._assign(target.value, _among(objects, Listed))

    def _attribute(self, holders: Objects, pattern: str, node: ast.expr) -> Objects:
        found = _joined(_held(vars(x).get(pattern)) for x in holders if isinstance(x, ModuleType))
        if pattern not in METADATA and not re.fullmatch(listings.IMITATES_OWNER, pattern):
            found += _among(holders, Listed)
        for module in _modules(holders):
            if re.fullmatch(listings.LISTS, pattern):
                found.append(Listed(module))
            children = slots(module, "modules")
            found += [
                x for name, x in children.items() if x is not None and fnmatchcase(name, pattern)
            ]
            if pattern in slots(module, "parameters") | slots(module, "buffers"):
                if self._is_computed_with(node):
                    self._note([module], reads_weights=True)
            elif pattern in _CALLING:
                self._note([module])
            elif pattern in vars(module):
                found += _held(vars(module)[pattern])
            elif isinstance(member := getattr(type(module), pattern, None), property):
                found += self._found.read(member.fget, [[module]], {}) or []
            elif isinstance(member, FunctionType):
                found += _held(getattr(module, pattern))
        return found or ["*"]

    def _is_computed_with(self, tensor: ast.AST) -> bool:
        """Rather than asked for its size or its existence, or initialized."""
        match parent := self._syntax.parents[tensor]:
            case ast.Attribute(attr="data"):
                return self._is_computed_with(parent)
            case ast.Attribute(attr=name):
                return name not in METADATA and not name.endswith("_")
            case ast.Call():
                return not _called_name(parent).endswith("_")
        return not isinstance(parent, ast.Compare)


def _called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _patterns(objects: Objects) -> list[str]:
    return [x for x in objects if isinstance(x, str)] or ["*"]


def _held(value: Any) -> Objects:
    """An object of the running program. Its text or number may be another one tomorrow."""
    if isinstance(value, MethodType) and getattr(value, "__name__", "") == "forward":
        return _held(value.__self__)
    if isinstance(value, list | tuple | set | dict):
        return [[x for x in items(value) if isinstance(x, nn.Module)] or ["*"]]
    kinds = nn.Module, FunctionType, MethodType, ModuleType, partial, type
    return [value] if isinstance(value, kinds) else ["*"]


def _elements(objects: Objects) -> Objects:
    return _joined(
        list(x.children()) if isinstance(x, _CONTAINERS) else x if isinstance(x, list) else [x]
        for x in objects
    )


def _modules(objects: Objects) -> list[nn.Module]:
    return _among(objects, nn.Module)


def _among(objects: Objects, kind: type) -> Objects:
    nested = (_among(x, kind) if isinstance(x, list) else [x] for x in objects)
    return [x for x in _joined(nested) if isinstance(x, kind)]


def _joined(lists: Iterable[Objects]) -> Objects:
    found = {x if isinstance(x, str | Listed) else id(x): x for each in lists for x in each}
    return list(found.values())
