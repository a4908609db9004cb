"""A folded module, with what the check and the writers need to know of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from torch import fx

from bnfold.engine.edits import Edit, TensorName
from bnfold.engine.outcome import Summary
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.seals import Pair
from bnfold.torch_model.source.pairs import Apart
from bnfold.torch_model.trace.capture import Capture
from bnfold.torch_model.trace.labels import Labels


@dataclass(kw_only=True)
class ModuleFold:
    original: TorchModel
    result: TorchModel
    summary: Summary
    # None if the module could not be traced whole.
    capture: Capture | None = None
    # The edits, and for a graph the node that now computes each tensor.
    edits: list[Edit] = field(default_factory=list)
    graph_nodes: dict[TensorName, fx.Node] | None = None
    # Its code looks at types, so a trace holds for the example's alone.
    reads_types: bool = False
    # For each sealed pair, what could use it apart.
    seals: dict[Pair, Apart] = field(default_factory=dict)
    # For a module that was folded in parts, each of those by its path.
    parts: dict[str, ModuleFold] = field(default_factory=dict)

    @property
    def keeps_class(self) -> bool:
        return self.graph_nodes is None

    def with_traces(self) -> tuple[TorchModel, TorchModel]:
        """The original and the result, each with a graph that regions can be cut from."""
        if not self.capture:
            return self.original, self.result
        labels, module = Labels(self.capture), self.result.flat.model
        if self.graph_nodes is None:
            trace = labels.of_class(module, self.edits)
        else:
            trace = labels.of_graph(module.get_submodule("folded"), self.graph_nodes)
        return replace(self.original, trace=labels.of_original()), replace(self.result, trace=trace)
