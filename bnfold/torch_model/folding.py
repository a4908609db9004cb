"""Capture a module, fold its view, and write the result as a graph or into the user's class."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from bnfold.atomic import replacing
from bnfold.engine.edits import Remove, Replace, TensorName
from bnfold.engine.outcome import Outcome
from bnfold.engine.planner import Options, fold_graph
from bnfold.errors import InputError
from bnfold.folded import Folded
from bnfold.report import Size
from bnfold.torch_model.aliasing import op_name
from bnfold.torch_model.calling import Flat, output_names
from bnfold.torch_model.capture import (
    Capture,
    all_axes,
    batch_axes,
    capture,
    explain,
    no_axes,
    quietly,
)
from bnfold.torch_model.class_writer import ClassWriter
from bnfold.torch_model.folded_module import FoldedModule
from bnfold.torch_model.model import Taps, TorchModel
from bnfold.torch_model.preparing import eval_copy
from bnfold.torch_model.program import Program, Tapped
from bnfold.torch_model.reader import read
from bnfold.torch_model.writer import write

log = logging.getLogger(__name__)


def fold(model: TorchModel, options: Options, *, keep_class: bool) -> Folded:
    flat, example = model.flat, model.example
    captured = capture(flat, example, [axes(example) for axes in (all_axes, batch_axes, no_axes)])
    log.info("Folding")
    scope = read(Program(captured))
    before, taken = _size(scope.program, flat.model), set(output_names(captured.returns))
    if class_writer := keep_class and ClassWriter(scope):
        class_writer.restrict()
    edits = fold_graph(scope.view, replace(options, merge=options.merge and not keep_class))
    outcome, warnings = Outcome([scope.view]), scope.names.untrained_warnings()
    module: nn.Module
    if class_writer:
        class_writer.write(module := eval_copy(flat.model), edits)
        found = [class_writer.observable(name) for name in outcome.boundaries]
        paths = [path for path in dict.fromkeys(found) if path and path not in taken]
        hints = {"boundaries": paths, "are_covered": all(found)}
        taps = [_hooked(side, paths) for side in (flat, Flat(module, flat.calling))]
        gone = [e for e in edits if isinstance(e, Remove | Replace)]
        fewer = sum(len(edit.sources) - isinstance(edit, Replace) for edit in gone)
        after = replace(before, nodes=before.nodes - fewer, bytes=_byte_count(module))
        warnings += captured.other_path_warnings()
    else:
        labels, boundaries = {}, set(outcome.boundaries)
        for node in (node for node in scope.values if node.name in boundaries):
            label = scope.names.of_node(node)
            labels[node.name] = f"{label} ({node.name})" if label in taken else label
            taken.add(label)
        nodes, graph = write(scope.program, edits), scope.program.to_module()
        ranks = [tensor.dim() for tensor in example]
        module = FoldedModule(graph, flat.calling, captured.returns, ranks, captured.guards)
        moved = {nodes[TensorName(name)].name: label for name, label in labels.items()}
        taps = [Tapped(Program(captured).to_module(), labels), Tapped(graph, moved)]
        hints, after = {"boundaries": list(labels.values())}, _size(scope.program, module)
        warnings += captured.batch_warnings()
    original = TorchModel(flat, example, captured.shapes, taps=taps[0])
    result = replace(
        original, flat=Flat(module, flat.calling), guards=captured.guards, taps=taps[1]
    )
    fates, save = scope.names.by_module(outcome.fates), partial(_save, module, captured)
    return Folded(original, result, save, outcome, fates, (before, after), warnings, hints)


def _hooked(flat: Flat, paths: list[str]) -> Taps:
    def run(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        taps: dict[str, Tensor] = {}

        def keep(path: str) -> Callable[..., None]:
            return lambda module, args, out: taps.update(
                {path: out.clone()} if isinstance(out, Tensor) else {}
            )

        hooks = [flat.model.get_submodule(p).register_forward_hook(keep(p)) for p in paths]
        try:
            flat(*tensors)
        finally:
            for hook in hooks:
                hook.remove()
        return taps

    return run


def _size(program: Program, module: nn.Module) -> Size:
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    ops = [op_name(n) for n in calls if n.target is not getattr and not n.meta.get("is_constant")]
    return Size(len(ops), sum(op.startswith("conv") for op in ops), _byte_count(module))


def _byte_count(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _save(model: nn.Module, capture: Capture, path: Path) -> None:
    """Write a .pt2 that is called like the example, with the dimensions that were dynamic."""
    if path.suffix.lower() != ".pt2":
        raise InputError(f"cannot write {path}: a PyTorch model is saved as .pt2 or .onnx")
    dynamic = ShapesCollection()
    for tensor, shape in zip(capture.traced, capture.shapes, strict=True):
        dynamic[tensor] = {axis: Dim.AUTO for axis, n in enumerate(shape) if isinstance(n, str)}
    args, kwargs = capture.flat.calling.unflatten(capture.traced)
    try:
        with torch.no_grad(), quietly():
            program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic, strict=False)
    except Exception as error:
        raise InputError(f"the model cannot be saved as .pt2: {explain(error)}") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with replacing(path) as stream, quietly():
        torch.export.save(program, stream)
