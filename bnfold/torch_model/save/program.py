"""Write a folded module."""

from pathlib import Path

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ShapesCollection

from bnfold.errors import InputError, failing_with
from bnfold.files import replacing
from bnfold.report.messages import Refuse
from bnfold.torch_model.compat.internals import export, pytree, require_type
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.fold.result import ModuleFold
from bnfold.torch_model.save.checkpoint import save_checkpoint
from bnfold.torch_model.trace.capture import Capture, explain


def save_module(fold: ModuleFold, path: Path) -> None:
    suffix, folded = path.suffix.lower(), fold.result.flat.model
    if suffix == ".safetensors":
        if not fold.keeps_class:
            raise InputError(Refuse.CHECKPOINT_OF_GRAPH(path=path))
        save_checkpoint(fold.original.flat.model, folded, path)
    elif suffix == ".pt2":
        if not fold.capture:
            raise InputError(Refuse.PROGRAM_OF_PARTS(path=path))
        _save_program(folded, fold.capture, path, guards_types=fold.reads_types)
    else:
        raise InputError(Refuse.OUTPUT_FORMAT(path=path))


def _save_program(model: nn.Module, capture: Capture, path: Path, *, guards_types: bool) -> None:
    """Write a .pt2 that is called like the example, with the dimensions that were dynamic."""
    dynamic = ShapesCollection()
    for tensor, shape in zip(capture.traced, capture.conditions.shapes, strict=True):
        dynamic[tensor] = {axis: Dim.AUTO for axis, n in enumerate(shape) if isinstance(n, str)}
    args, kwargs = capture.flat.calling.unflatten(capture.traced)
    cannot = failing_with(lambda e: InputError(f"the model cannot be saved as .pt2: {explain(e)}"))
    with cannot, torch.no_grad(), quietly():
        program = export(model, args, kwargs, dynamic)
    if guards_types:
        for node in program.graph.find_nodes(op="placeholder"):
            is_input = node.name in program.graph_signature.user_inputs
            if is_input and isinstance(node.meta.get("val"), Tensor):
                require_type(program.graph, node)
    # Stack traces tell of the user's machine, and the example is the user's data.
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    # Without any example, the loaded program would not check its sizes.
    program.example_inputs = pytree.tree_map_only(Tensor, torch.zeros_like, program.example_inputs)
    with replacing(path) as stream, quietly():
        torch.export.save(program, stream)
