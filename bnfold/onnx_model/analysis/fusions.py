"""Find the constants that runtimes need in place to fuse GELU, LayerNorm or attention."""

from onnx import NodeProto

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.use_def import UseDef

_ARITHMETIC = ("Mul", "Add", "Div")


class Fusions:
    """`protected` maps the output of each such node to the name of its pattern."""

    def __init__(self, use_def: UseDef, constants: Constants) -> None:
        self._constants = constants
        self._use_def = use_def
        self._producers = use_def.producers
        self.protected: dict[str, str] = {}
        self.layer_norms: set[str] = set()
        # The scales of normalizations that stay in place as layers, and so may take other numbers.
        self.gammas: set[str] = set()
        for node in use_def.nodes:
            if (op := protos.op_of(node)) in ("Erf", "Tanh"):
                self._protect(self._gelu(node), "GELU")
            elif op == "Sqrt" and (norm := self._layer_norm(node)):
                self._protect(norm, "LayerNorm")
                self.layer_norms.add(node.output[0])
            elif op == "InstanceNormalization":
                # Between reshapes, and with a gamma after it, that is how torch writes GroupNorm.
                gamma = self._next(self._next(node, "Reshape"), "Mul")
                if gamma and self._varies(gamma) == 1:
                    self.gammas.add(gamma.output[0])
            elif op == "Softmax":
                self._protect(self._attention(node), "attention")

    def _protect(self, nodes: list[NodeProto], pattern: str) -> None:
        self.protected |= {node.output[0]: pattern for node in nodes}

    def _next(self, node: NodeProto | None, *ops: str) -> NodeProto | None:
        readers = self._use_def.readers(node.output[0]) if node else []
        return readers[0] if len(readers) == 1 and readers[0].op_type in ops else None

    def _before(self, node: NodeProto | None, *ops: str) -> NodeProto | None:
        producers = (
            (self._producers.get(n) for n in node.input if n not in self._constants) if node else ()
        )
        return next((other for other in producers if other and other.op_type in ops), None)

    def _has_constant(self, node: NodeProto | None, value: float | None = None) -> bool:
        for name in node.input if node else ():
            if name in self._constants:
                array = self._constants[name]
                return value is None or (array.size == 1 and array.item() == value)
        return False

    def _gelu(self, curve: NodeProto) -> list[NodeProto]:
        """`0.5 * x * (1 + curve(...))`, with its three factors in any order."""
        plus_one = self._next(curve, "Add")
        product = self._next(plus_one, "Mul")
        if not (plus_one and product and self._has_constant(plus_one, 1)):
            return []
        halves = [product, self._next(product, "Mul")]
        halves += [self._producers.get(name) for name in product.input]
        found = [n for n in halves if n and n.op_type == "Mul" and self._has_constant(n, 0.5)]
        # The argument's own constants: 1 / sqrt(2), or those of the cubic. The input of the whole
        # pattern has several readers, and ends the walk.
        pending = [curve] if found else []
        while pending:
            for name in pending.pop().input:
                node = self._producers.get(name)
                if node and len(self._use_def.readers(name)) == 1 and node.op_type in _ARITHMETIC:
                    found.append(node)
                    pending.append(node)
        return [plus_one, *found] if found else []

    def _layer_norm(self, root: NodeProto) -> list[NodeProto]:
        """`x / sqrt(mean(x ** 2) + epsilon) * gamma + beta`, where RMSNorm has no beta."""
        epsilon = self._before(root, "Add")
        square = self._before(self._before(epsilon, "ReduceMean"), "Pow", "Mul")
        quotient = self._next(root, "Div") or self._next(self._next(root, "Reciprocal"), "Mul")
        if not (epsilon and square and quotient):
            return []
        gamma = self._next(self._next(quotient, "Cast") or quotient, "Mul")
        beta = self._next(gamma, "Add")
        if gamma and self._varies(gamma) == 1:
            self.gammas.add(gamma.output[0])
            gamma = beta = None
        return [node for node in (epsilon, gamma, beta) if node and self._has_constant(node)]

    def _attention(self, softmax: NodeProto) -> list[NodeProto]:
        """The scale of the queries or the keys in `softmax(q @ k + mask)`."""
        scores = self._before(self._before(softmax, "Add") or softmax, "MatMul")
        if not scores or self._has_constant(scores):
            return []
        ends = filter(None, map(self._producers.get, scores.input))
        # Paddle follows each scale with a shift of zero.
        scales = (self._before(n, "Mul") if self._has_constant(n, 0) else n for n in ends)
        return [n for n in scales if n and n.op_type in ("Mul", "Div") and self._varies(n) == 0]

    def _varies(self, node: NodeProto) -> int | None:
        """Along how many axes its constant does, if it has one."""
        shapes = (self._constants.header(n).shape for n in node.input if n in self._constants)
        return next((sum(size > 1 for size in shape) for shape in shapes), None)
