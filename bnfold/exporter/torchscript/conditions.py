"""Turn the decisions of a TorchScript trace into outputs of its graph, and into assumptions."""

from functools import cache

from onnx import ModelProto
from torch import Tensor

from bnfold.exporter.interface import model_batch_axes
from bnfold.exporter.torchscript.decisions import Decision, DecisionRecorder, Site
from bnfold.exporter.torchscript.dependence import Dependence, dependences
from bnfold.exporter.torchscript.probing import Influence, influences, numbers_that_change
from bnfold.exporter.torchscript.rewriting import Rewriting
from bnfold.guards.assumptions import Assumption
from bnfold.report.messages import Holds
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.trace.capture import with_double_batch


class WithConditions(Flat):
    """For each decision it also returns whether that reads the same, and whether it is nonzero."""

    def __init__(self, flat: Flat, opset: int) -> None:
        super().__init__(flat.model, flat.calling)
        self._opset = opset
        self._harmless: set[Site] = set()
        self.decisions: list[Decision] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with Rewriting(self._opset), DecisionRecorder() as recorder:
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


def assumed_decisions(
    proto: ModelProto, root: WithConditions, model: TorchModel
) -> list[Assumption]:
    """Without those that no input can change, as one on a fixed size or on a weight."""
    names = [value.name for value in proto.graph.output[-2 * len(root.decisions) :]]
    depends_on = dependences(proto)
    varying = [
        (decision, same, nonzero)
        for decision, same, nonzero in zip(root.decisions, names[::2], names[1::2], strict=True)
        if depends_on.get(same)
    ]
    found = influences(model, [decision.site for decision, _, _ in varying]) if varying else {}

    @cache
    def changing_with_values() -> set[Site]:
        others = [
            0.6 * x.flip(-1) if x.is_floating_point() and x.dim() else x for x in model.example
        ]
        return numbers_that_change(model, others)

    @cache
    def changing_with_batch() -> set[Site]:
        return numbers_that_change(model, with_double_batch(model.example, model_batch_axes(model)))

    def assumed(decision: Decision, same: str, nonzero: str) -> Assumption:
        site, dependence = decision.site, depends_on[same]
        if found[site] is Influence.ZERO or decision.kind in ("branch", "count"):
            output = nonzero if found[site] is Influence.ZERO else same
            return Assumption("branch", Holds.BRANCH(), str(site), output=output)
        is_changing_count = dependence is Dependence.COUNTS and site in changing_with_values()
        return Assumption(
            "number",
            Holds.NUMBER(),
            str(site),
            output=same,
            follows_values=dependence is Dependence.VALUES or is_changing_count,
            follows_batch=site in changing_with_batch(),
        )

    return [assumed(*each) for each in varying if found[each[0].site] is not Influence.NONE]
