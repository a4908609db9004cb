"""Rewrites of a fresh trace, for code that says a simple thing in a roundabout way."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from bnfold.torch_model.trace.aliasing import Memory, op_name
from bnfold.torch_model.trace.editing import add_call, replace_node

aten = torch.ops.aten
# An axis, and where a strip along it starts and ends.
Strip = tuple[int, int, int]
_END = sys.maxsize


def inline_disabled_autocasts(program: ExportedProgram) -> set[str]:
    """Returns the device types for which the code turns autocast off somewhere."""
    graph, devices = program.graph, set()
    for node in list(graph.nodes):
        if op_name(node) != "wrap_with_autocast()" or node.args[2]:
            continue
        device, _, _, _, held, *operands = node.args
        body = program.graph_module.get_submodule(held.target).graph
        if body.find_nodes(op="get_attr"):
            continue
        copies = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(body, copies)
        for picked in list(node.users):
            replace_node(program, picked, results[picked.args[1]])
        graph.erase_node(node)
        graph.erase_node(held)
        devices.add(device)
    return devices


def fills_to_shifts(program: ExportedProgram) -> None:
    """A padding whose border is then filled with `f`, as in DBB, is `pad(x - f) + f`."""
    graph = program.graph
    for pad in [node for node in graph.nodes if op_name(node) in ("pad", "constant_pad_nd")]:
        writes = _writes_into(pad)
        fills = {_unexpanded(write.args[1]) for write in writes}
        if len(fills) != 1 or set(writes.values()) != _border(pad):
            continue
        (fill,), last = fills, max(writes)
        readers = [user for user in pad.users if not _only_leads_to(user, writes)]
        # Nothing may see the border before it is filled, or change what is padded meanwhile.
        is_undisturbed = all(last < reader and reader.op != "output" for reader in readers)
        is_undisturbed &= all(
            node in writes or not pad < node < last for node, _ in Memory(graph).writes
        )
        if not (is_undisturbed and _is_per_channel(fill, pad)):
            continue
        with graph.inserting_before(last):
            shifted = add_call(aten.sub.Tensor, (pad.args[0], fill), like=pad)
            shifted.meta["val"] = pad.all_input_nodes[0].meta["val"]
            padded = add_call(pad.target, (shifted, pad.args[1]), like=pad)
            filled = add_call(aten.add.Tensor, (padded, fill), like=pad)
        for reader in readers:
            reader.replace_input_with(pad, filled)
        for write in writes:
            _erase_with_views(graph, write)


def _writes_into(node: fx.Node, strip: Strip | None = None) -> dict[fx.Node, Strip | None]:
    """Each copy into a slice of it, with the strip that this is, if it is one."""
    found: dict[fx.Node, Strip | None] = {}
    for user in (user for user in node.users if user.args[:1] == (node,)):
        if user.target is aten.copy_.default and not user.users:
            found[user] = strip
        elif user.target is aten.slice.Tensor:
            cut: Any = (*user.args[1:], 1)[:4]
            if cut[1:] == (0, _END, 1):
                found |= _writes_into(user, strip)
            else:
                is_strip = strip is None and cut[3:] == (1,)
                found |= _writes_into(user, cut[:3] if is_strip else (0, 0, 0))
    return found


def _border(pad: fx.Node) -> set[Strip]:
    amounts: Any = pad.args[1]
    if not all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        return set()
    last = pad.meta["val"].dim() - 1
    strips = (
        (last - index // 2, *((-amount, _END) if index % 2 else (0, amount)))
        for index, amount in enumerate(amounts)
        if amount
    )
    return set(strips)


def _unexpanded(node: Any) -> Any:
    """An assignment drops leading sizes of one from its value, and expands it."""
    if op_name(node) == "expand":
        node = node.args[0]
    if op_name(node) == "view":
        own, source = (tuple(n.meta["val"].shape) for n in (node, node.args[0]))
        if (
            all(isinstance(size, int) for size in source)
            and (1,) * (len(source) - len(own)) + own == source
        ):
            return node.args[0]
    return node


def _is_per_channel(fill: fx.Node, pad: fx.Node) -> bool:
    value, padded = fill.meta["val"], pad.meta["val"]
    amounts: Any = pad.args[1]
    sides = value.shape[-(len(amounts) // 2) :]
    is_constant_along_sides = all(isinstance(size, int) and size == 1 for size in sides)
    return is_constant_along_sides and value.dtype == padded.dtype and value.dim() <= padded.dim()


def _only_leads_to(node: fx.Node, writes: dict[fx.Node, Any]) -> bool:
    is_view = node.target is aten.slice.Tensor and bool(node.users)
    return node in writes or (is_view and all(_only_leads_to(n, writes) for n in node.users))


def _erase_with_views(graph: fx.Graph, node: fx.Node) -> None:
    operands = node.all_input_nodes
    graph.erase_node(node)
    for operand in operands:
        if not operand.users and op_name(operand) in (
            "slice",
            "view",
            "expand",
            "pad",
            "constant_pad_nd",
        ):
            _erase_with_views(graph, operand)
