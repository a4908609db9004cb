"""Write a folded module."""

from pathlib import Path

import torch
from torch import nn
from torch.export import Dim, ShapesCollection

from bnfold.atomic import replacing
from bnfold.errors import InputError
from bnfold.torch_model.compat.internals import export
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.save.checkpoint import save_checkpoint
from bnfold.torch_model.trace.capture import Capture, explain


def save_module(
    original: nn.Module | None, folded: nn.Module, capture: Capture | None, path: Path
) -> None:
    """`original` is given if the class was kept, and `capture` if the model was traced whole."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors" and original is not None:
        save_checkpoint(original, folded, path)
    elif suffix == ".pt2" and capture:
        _save_program(folded, capture, path)
    else:
        causes = {
            ".safetensors": "a checkpoint needs a class to load into, so pass keep_class=True",
            ".pt2": "the model cannot be traced whole, so save it as .safetensors or .onnx",
        }
        cause = causes.get(suffix, "a PyTorch model is saved as .pt2, .safetensors or .onnx")
        raise InputError(f"cannot write {path}: {cause}")


def _save_program(model: nn.Module, capture: Capture, path: Path) -> None:
    """Write a .pt2 that is called like the example, with the dimensions that were dynamic."""
    dynamic = ShapesCollection()
    for tensor, shape in zip(capture.traced, capture.shapes, strict=True):
        dynamic[tensor] = {axis: Dim.AUTO for axis, n in enumerate(shape) if isinstance(n, str)}
    args, kwargs = capture.flat.calling.unflatten(capture.traced)
    try:
        with torch.no_grad(), quietly():
            program = export(model, args, kwargs, dynamic)
    except Exception as error:
        raise InputError(f"the model cannot be saved as .pt2: {explain(error)}") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with replacing(path) as stream, quietly():
        torch.export.save(program, stream)
