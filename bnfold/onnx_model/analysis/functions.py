"""A model's own functions: what they expand to, and inlining those that a fold may need."""

from dataclasses import dataclass

from onnx import ModelProto, NodeProto, checker, inliner

from bnfold.errors import InputError, first_line
from bnfold.onnx_model import protos

MAX_EXPANDED_NODES = 2**20
_MAX_CALL_DEPTH = 100
_LAYERS = {
    "BatchNormalization", "Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "MatMul",
    "LSTM", "GRU", "RNN",
}  # fmt: skip
# All that a frozen BN or a hard-swish is made of.
_ARITHMETIC = {
    "Add", "Cast", "Clip", "Constant", "Div", "Identity", "Mul", "Pow", "Reciprocal", "Reshape",
    "Sqrt", "Sub", "Unsqueeze",
}  # fmt: skip


@dataclass(frozen=True)
class _Expansion:
    ops: set[str]
    node_count: int


def _key(domain: str, name: str, overload: str) -> str:
    return f"{domain}.{name}:{overload}".removesuffix(":")


def _called(node: NodeProto) -> str:
    is_standard = node.domain in protos.STANDARD_DOMAINS
    return node.op_type if is_standard else _key(node.domain, node.op_type, node.overload)


class Functions:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._by_name = {_key(f.domain, f.name, f.overload): f for f in model.functions}
        self._expansions: dict[str, _Expansion] = {}
        for name in self._by_name:
            self._expand(name, ())

    def check_size(self) -> None:
        """Shape inference and onnxruntime expand every call, whether or not a fold does."""
        known, graphs = self._expansions, protos.graphs(self._model.graph)
        calls = (_called(node) for graph in graphs for node in graph.node)
        if known and sum(known[op].node_count for op in calls if op in known) > MAX_EXPANDED_NODES:
            raise InputError(f"its functions expand to more than {MAX_EXPANDED_NODES:,} nodes")

    def inlined(self, *, everything: bool = False) -> ModelProto:
        """A model in which each call has weights of its own, or the same one if none needs that."""
        chosen = [
            (self._by_name[name].domain, self._by_name[name].name)
            for name, expansion in self._expansions.items()
            if everything or expansion.ops & _LAYERS or expansion.ops <= _ARITHMETIC
        ]
        try:
            return inliner.inline_selected_functions(self._model, chosen) if chosen else self._model
        except (RuntimeError, ValueError, checker.ValidationError) as error:
            raise InputError(f"its functions cannot be inlined: {first_line(error)}") from error

    def _expand(self, name: str, callers: tuple[str, ...]) -> _Expansion:
        if name not in self._by_name:
            return _Expansion({name}, 1)
        if name in callers or len(callers) > _MAX_CALL_DEPTH:
            raise InputError(
                f"the function {name} calls itself, or is called more than {_MAX_CALL_DEPTH} deep"
            )
        if name not in self._expansions:
            body = self._by_name[name].node
            inner = [node for graph in protos.nested_graphs(body) for node in graph.node]
            parts = [self._expand(_called(n), (*callers, name)) for n in (*body, *inner)]
            self._expansions[name] = _Expansion(
                {op for part in parts for op in part.ops}, sum(part.node_count for part in parts)
            )
        return self._expansions[name]
