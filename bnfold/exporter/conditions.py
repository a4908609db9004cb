"""Turn the decisions of a TorchScript trace into outputs of its graph, and those into guards."""

import torch
from torch import Tensor

from bnfold.exporter.decisions import Decision, Site
from bnfold.exporter.dependence import Dependence, dependences
from bnfold.exporter.guards import Guard
from bnfold.exporter.interface import Unfolded, model_batch_axes
from bnfold.exporter.probing import Influence, influences, numbers_that_change
from bnfold.exporter.rewriting import Rewriting
from bnfold.exporter.sums import RightSums
from bnfold.report.messages import Holds
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.model import TorchModel


class WithConditions(Flat):
    """For each decision it also returns whether that reads the same, and whether it is nonzero."""

    def __init__(self, flat: Flat, opset: int) -> None:
        super().__init__(flat.model, flat.calling)
        self._opset = opset
        self._harmless: set[Site] = set()
        self.decisions: list[Decision] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with Rewriting(), RightSums(self._opset) as recorder:
            outputs = list(super().forward(*tensors))
        # torch would name an input that is returned after the output, or give two outputs one name.
        for index, output in enumerate(outputs):
            if any(output is other for other in (*tensors, *outputs[:index])):
                outputs[index] = output.clone()
        self.decisions = [d for site, d in recorder.decisions.items() if site not in self._harmless]
        for decision in self.decisions:
            outputs += [decision.holds(), decision.holds(only_nonzero=True)]
        return tuple(outputs)

    def leave_out_harmless(self, model: TorchModel) -> bool:
        """False if there are none."""
        if self.decisions:
            found = influences(model, [decision.site for decision in self.decisions])
            self._harmless = {site for site in found if found[site] is Influence.NONE}
        return bool(self._harmless)


def add_guards(unfolded: Unfolded, root: WithConditions, model: TorchModel) -> None:
    """A decision that no input can change needs none, as one on a fixed size or on a weight."""
    proto = unfolded.model.proto
    names = [value.name for value in proto.graph.output[-2 * len(root.decisions) :]]
    depends_on = dependences(proto)
    varying = [
        (decision, same, nonzero)
        for decision, same, nonzero in zip(root.decisions, names[::2], names[1::2], strict=True)
        if depends_on.get(same)
    ]
    if not varying:
        return
    found = influences(model, [decision.site for decision, _, _ in varying])
    numbers: dict[Site, Dependence] = {}
    for decision, same, nonzero in varying:
        site = decision.site
        if found[site] is Influence.ZERO:
            unfolded.guards.append(Guard(Holds.BRANCH(site=site), output=nonzero))
        elif found[site] is Influence.FULL and decision.kind in ("branch", "count"):
            unfolded.guards.append(Guard(Holds.BRANCH(site=site), output=same))
        elif found[site] is Influence.FULL:
            unfolded.guards.append(Guard(Holds.NUMBER(site=site), output=same))
            numbers[site] = depends_on[same]
    unfolded.frozen = [str(site) for site in _following_values(numbers, model)]
    unfolded.has_frozen_batch = _follow_the_batch(numbers, model)


def _following_values(numbers: dict[Site, Dependence], model: TorchModel) -> list[Site]:
    """A guard on such a number would let little but the example through."""
    changing: set[Site] = set()
    if Dependence.COUNTS in numbers.values():
        others = [
            0.6 * x.flip(-1) if x.is_floating_point() and x.dim() else x for x in model.example
        ]
        changing = numbers_that_change(model, others)
    return [
        site
        for site, dependence in numbers.items()
        if dependence is Dependence.VALUES or (dependence is Dependence.COUNTS and site in changing)
    ]


def _follow_the_batch(numbers: dict[Site, Dependence], model: TorchModel) -> bool:
    if not numbers:
        return False
    pairs = zip(model.example, model_batch_axes(model), strict=True)
    doubled = [torch.cat([x, x]) if axes else x for x, axes in pairs]
    return not numbers_that_change(model, doubled).isdisjoint(numbers)
