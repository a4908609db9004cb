"""A function's syntax tree, and what that says of the result of one call in it."""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from functools import lru_cache
from types import FunctionType

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Syntax:
    """Of one file."""

    def __init__(self, text: str) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self._definitions: dict[tuple[int, str], list[Definition]] = defaultdict(list)
        for node in ast.walk(ast.parse(text)):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, Definition):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                self._definitions[first, getattr(node, "name", "<lambda>")].append(node)

    def definitions_of(self, function: FunctionType) -> list[Definition]:
        """None without source, and several if one line has several lambdas."""
        return self._definitions[function.__code__.co_firstlineno, function.__code__.co_name]

    def next_call(self, call: ast.Call) -> tuple[ast.Call, ast.expr | None] | None:
        """The one call that gets this one's result, and the object that has to exist for that."""
        if outer := self._taking(call):
            return outer, None
        if not (assigned := self._assigned(call)):
            return None
        name, after = assigned
        tested = None
        if isinstance(after, ast.If) and not after.orelse:
            tested, after = _tested_for_none(after.test), after.body[0]
        reads = _reads(name, after)
        if len(reads) != 1 or not isinstance(after, ast.Assign | ast.Return | ast.Expr):
            return None
        is_dead = isinstance(after, ast.Return) or _name_set_by(after) == name
        if not is_dead and len(_reads(name, self._function_around(call))) > 1:
            return None
        return (outer, tested) if (outer := self._taking(reads[0])) else None

    def is_returned(self, value: ast.expr) -> bool:
        if isinstance(parent := self.parents[value], ast.IfExp | ast.Tuple | ast.List | ast.Dict):
            return self.is_returned(parent)
        if assigned := self._assigned(value):
            return isinstance(assigned[1], ast.Return) and any(
                map(self.is_returned, _reads(*assigned))
            )
        return isinstance(parent, ast.Return)

    def _taking(self, value: ast.expr) -> ast.Call | None:
        outer = self.parents[value]
        return outer if isinstance(outer, ast.Call) and outer.args[:1] == [value] else None

    def _assigned(self, value: ast.expr) -> tuple[str, ast.stmt] | None:
        """The variable that it goes into, and the statement after that."""
        statement = self.parents[value]
        if name := _name_set_by(statement):
            for _, block in ast.iter_fields(self.parents[statement]):
                if isinstance(block, list) and statement in block[:-1]:
                    return name, block[block.index(statement) + 1]
        return None

    def _function_around(self, node: ast.AST) -> ast.AST:
        return node if isinstance(node, Definition) else self._function_around(self.parents[node])


def syntax_of(function: FunctionType) -> Syntax:
    return _parsed("".join(linecache.getlines(function.__code__.co_filename, function.__globals__)))


@lru_cache(maxsize=32)
def _parsed(text: str) -> Syntax:
    try:
        return Syntax(text)
    except SyntaxError:
        return Syntax("")


def _name_set_by(statement: ast.AST) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def _reads(name: str, within: ast.AST) -> list[ast.Name]:
    names = (node for node in ast.walk(within) if isinstance(node, ast.Name))
    return [node for node in names if node.id == name and isinstance(node.ctx, ast.Load)]


def _tested_for_none(test: ast.expr) -> ast.expr:
    match test:
        case ast.Compare(left=left, ops=[ast.IsNot()], comparators=[ast.Constant(value=None)]):
            return left
    return test
