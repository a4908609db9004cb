"""What two models declare of their inputs and outputs."""

from bnfold.report.messages import Differs, Message
from bnfold.runtime.runner import Runner


def interface_difference(reference: Runner, candidate: Runner) -> Message | None:
    ours = {spec.name: spec for spec in reference.inputs}
    theirs = {spec.name: spec for spec in candidate.inputs}
    ends = [("inputs", list(ours), list(theirs)), ("outputs", reference.outputs, candidate.outputs)]
    for what, wanted, found in ends:
        if wanted is None or found is None or set(wanted) == set(found):
            continue
        if len(wanted) == len(found):
            return Differs.NAMES_IN_ORDER(
                what=what, found=", ".join(found), wanted=", ".join(wanted)
            )
        return Differs.NAMES(what=what, found=", ".join(found), wanted=", ".join(wanted))
    for name, spec in ours.items():
        if spec.dtype != theirs[name].dtype:
            return Differs.INPUT_TYPE(name=name, found=theirs[name].dtype, wanted=spec.dtype)
    return None
