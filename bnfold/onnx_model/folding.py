"""Read an ONNX model, fold its views, and write them back."""

from __future__ import annotations

from onnx import FunctionProto, ModelProto, checker, inliner

from bnfold import protos
from bnfold.engine.outcome import Outcome
from bnfold.engine.planner import Options, fold_graph
from bnfold.errors import InputError, first_line
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.pruning import remove_named
from bnfold.onnx_model.reader import read
from bnfold.onnx_model.validation import validate
from bnfold.onnx_model.writer import write

_LAYERS = {
    "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN",
}  # fmt: skip
# All that a frozen BN is made of.
_ARITHMETIC = {
    "Add", "Cast", "Constant", "Div", "Identity", "Mul", "Pow", "Reciprocal", "Reshape", "Sqrt",
    "Sub", "Unsqueeze",
}  # fmt: skip
MAX_INLINED_NODES = 2**20


def fold_in_place(model: OnnxModel, options: Options, *, trust_shapes: bool = False) -> Outcome:
    original, model.content = model.proto, None
    model.proto = _inlined(original)
    scopes = read(model, trust_declared_shapes=trust_shapes)
    for scope in scopes:
        fold_graph(scope.view, options)
    outcome = Outcome([scope.view for scope in scopes])
    if outcome.is_changed:
        write(model, scopes)
    else:
        model.proto = original
    return outcome


def freeze_initializers(model: ModelProto) -> None:
    if model.ir_version >= 4:
        remove_named(model.graph.input, {tensor.name for tensor in model.graph.initializer})


def _inlined(model: ModelProto) -> ModelProto:
    """Inline the functions that a fold may need: each call has weights of its own."""
    functions = {f"{f.domain}.{f.name}": f for f in model.functions}
    contents: dict[str, tuple[set[str], int]] = {}
    for name in functions:
        _expand(name, functions, contents, ())
    chosen = [name for name, (ops, _) in contents.items() if ops & _LAYERS or ops <= _ARITHMETIC]
    if not chosen:
        return model
    calls = (protos.op_of(node) for graph in protos.graphs(model.graph) for node in graph.node)
    if sum(contents[op][1] for op in calls if op in contents) > MAX_INLINED_NODES:
        raise InputError(f"its functions expand to more than {MAX_INLINED_NODES:,} nodes")
    try:
        ids = [(functions[name].domain, functions[name].name) for name in chosen]
        inlined = inliner.inline_selected_functions(model, ids)
    except (RuntimeError, ValueError, checker.ValidationError) as error:
        raise InputError(f"its functions cannot be inlined: {first_line(error)}") from error
    validate(inlined)
    return inlined


def _expand(
    name: str,
    functions: dict[str, FunctionProto],
    contents: dict[str, tuple[set[str], int]],
    callers: tuple[str, ...],
) -> tuple[set[str], int]:
    """The operators in a function and those it calls, and how many nodes they come to."""
    if name not in functions:
        return {name}, 1
    if name in callers or len(callers) > 100:
        raise InputError(f"the function {name} calls itself, or is called more than 100 deep")
    if name not in contents:
        body = functions[name].node
        inner = [node for graph in protos.nested_graphs(body) for node in graph.node]
        parts = [
            _expand(protos.op_of(n), functions, contents, (*callers, name)) for n in (*body, *inner)
        ]
        contents[name] = {op for ops, _ in parts for op in ops}, sum(count for _, count in parts)
    return contents[name]
