"""Spare a plain convolutional network its second trace.

Before torch translates a program, it traces it again, to decompose some operators and to undo
changes in place. That takes longer than the first trace and the translation together. Where it
would only swap one operator for another, that is done here.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from bnfold.torch_model.compat.internals import BATCH_NORM_IN_EVAL_MODE
from bnfold.torch_model.trace.aliasing import Memory
from bnfold.torch_model.trace.editing import add_call, replace_node

aten = torch.ops.aten
_OUT_OF_PLACE: dict[Any, Any] = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.hardsigmoid_.default: aten.hardsigmoid.default,
    aten.hardswish_.default: aten.hardswish.default,
    aten.hardtanh_.default: aten.hardtanh.default,
    aten.leaky_relu_.default: aten.leaky_relu.default,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.relu_.default: aten.relu.default,
    aten.sigmoid_.default: aten.sigmoid.default,
    aten.silu_.default: aten.silu.default,
}
_TRANSLATED_AS_THEY_ARE = {
    *_OUT_OF_PLACE.values(),
    aten.avg_pool2d.default,
    aten.cat.default,
    aten.conv2d.default,
    aten.linear.default,
    aten.max_pool2d.default,
    aten.mean.dim,
}


def decomposed_if_plain(program: ExportedProgram) -> ExportedProgram:
    """A plain program is changed in place, and any other is left to torch."""
    if not _is_plain(program):
        return program
    for node in _calls(program):
        _swap(program, node)
    program.graph_module.recompile()

    def run_decompositions(untranslatable: dict[Any, Any]) -> ExportedProgram:
        # Another release of torch may lack one of the translations.
        if any(node.target in untranslatable for node in _calls(program)):
            return ExportedProgram.run_decompositions(program, untranslatable)
        return program

    # `torch.onnx.export` has no option to skip this call.
    program.run_decompositions = run_decompositions
    return program


def _is_plain(program: ExportedProgram) -> bool:
    calls = _calls(program)
    if not all(map(_translatable_form, calls)):
        return False
    # The second trace unpacks a subclass, such as a quantized weight, into ordinary tensors.
    stored = *program.state_dict.values(), *program.constants.values()
    has_subclasses = any(type(tensor) not in (Tensor, nn.Parameter) for tensor in stored)
    # With one type throughout, a result has the same type in place and out of place.
    types = {operand.meta["val"].dtype for node in calls for operand in node.all_input_nodes}
    return len(types) == 1 and not has_subclasses and not Memory(program.graph).visible_writes()


def _calls(program: ExportedProgram) -> list[fx.Node]:
    return [node for node in program.graph.nodes if node.op not in ("placeholder", "output")]


def _translatable_form(node: fx.Node) -> tuple[Any, tuple[Any, ...]] | None:
    """An operator that torch has a translation for and its arguments, if one computes the same."""
    match node.target, node.args:
        case target, args if target in _TRANSLATED_AS_THEY_ARE or target in _OUT_OF_PLACE:
            return _OUT_OF_PLACE.get(target, target), args
        case aten.batch_norm.default, (*tensors, False, momentum, epsilon, _):
            return BATCH_NORM_IN_EVAL_MODE, (*tensors, momentum, epsilon)
        case aten.dropout.default | aten.dropout_.default, (x, _, False):
            return aten.clone.default, (x,)
        case aten.flatten.using_ints, (x, *_):
            # A reshape can infer one size.
            sizes = [size if isinstance(size, int) else -1 for size in node.meta["val"].shape]
            return (aten.reshape.default, (x, sizes)) if sizes.count(-1) < 2 else None
    return None


def _swap(program: ExportedProgram, node: fx.Node) -> None:
    form = _translatable_form(node)
    if not form or form[0] is node.target:
        return
    with program.graph.inserting_before(node):
        new = add_call(*form, node.kwargs, like=node)
        if new.target is BATCH_NORM_IN_EVAL_MODE:
            statistics = node.meta["val"].new_empty(0)
            new.meta["val"] = node.meta["val"], statistics, statistics
            new = add_call(operator.getitem, (new, 0), like=node)
    replace_node(program, node, new)
