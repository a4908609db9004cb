"""Name the tensors of a module and of its fold, so that the check can line them up.

A wrong name cannot make a wrong fold pass. It only makes a region wider.
"""

from collections import Counter
from collections.abc import Iterator

from torch import fx, nn

from bnfold.engine.edits import Edit, Rename, TensorName
from bnfold.errors import reraise_own_bug
from bnfold.torch_model.calling import output_names
from bnfold.torch_model.model import Trace
from bnfold.torch_model.names import Names, module_path
from bnfold.torch_model.trace.aliasing import op_name
from bnfold.torch_model.trace.capture import Capture, recapture
from bnfold.torch_model.trace.passes import runnable_module
from bnfold.torch_model.trace.program import Program


class Labels:
    def __init__(self, captured: Capture) -> None:
        self._captured = captured
        self._names = Names(captured.flat.model)
        self._outputs = output_names(captured.returns)

    def of_original(self) -> Trace:
        return Trace(runnable_module(Program(self._captured)), self._by_node(), self._outputs)

    def of_graph(self, module: nn.Module, nodes: dict[TensorName, fx.Node]) -> Trace:
        assert isinstance(module, fx.GraphModule)
        old = self._by_node()
        labels = {n.name: old[t.name] for t, n in nodes.items() if not t.version and t.name in old}
        return Trace(module, labels, self._outputs)

    def of_class(self, module: nn.Module, edits: list[Edit]) -> Trace | None:
        """The class is traced anew, since that is what the user gets."""
        try:
            program = Program(recapture(self._captured, module))
        except Exception as error:
            reraise_own_bug(error)
            # The run end to end has to decide then, and says why the model fails if it does.
            return None
        old = dict(_places(self._captured.program.graph))
        renamed = {edit.old: edit.new for edit in edits if isinstance(edit, Rename)}
        nodes = {
            renamed.get(old[place].name, TensorName(old[place].name)): node
            for place, node in _places(program.graph)
            if place in old
        }
        return self.of_graph(runnable_module(program), nodes)

    def _by_node(self) -> dict[str, str]:
        labels = {}
        taken = {*self._outputs, *self._captured.flat.calling.nest.names}
        for _, node in _places(self._captured.program.graph):
            label = self._names.of_node(node)
            labels[node.name] = f"{label} ({node.name})" if label in taken else label
            taken.add(label)
        return labels


def _places(graph: fx.Graph) -> Iterator[tuple[tuple[str, str, int], fx.Node]]:
    """Each operation by its module, and its count there. That stays when other modules change."""
    counts = Counter[tuple[str, str]]()
    for node in graph.nodes:
        if node.op == "call_function":
            key = module_path(node), op_name(node)
            counts[key] += 1
            yield (*key, counts[key]), node
