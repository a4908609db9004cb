"""Which node of one graph writes each tensor, and which nodes read it."""

from collections import defaultdict

from onnx import GraphProto, NodeProto

from bnfold.onnx_model import protos


class UseDef:
    """As the graph was when this was made. A node whose body reads a tensor is a reader of it."""

    def __init__(self, graph: GraphProto) -> None:
        self.nodes = list(graph.node)
        self.producer_positions = {n: i for i, node in enumerate(self.nodes) for n in node.output}
        self.producers = {name: self.nodes[i] for name, i in self.producer_positions.items()}
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for name in protos.reads(node):
                self._positions[name].append(position)

    def reader_positions(self, name: str) -> list[int]:
        """One entry for each operand that is this tensor."""
        return self._positions.get(name, [])

    def readers(self, name: str) -> list[NodeProto]:
        return [self.nodes[position] for position in self.reader_positions(name)]
