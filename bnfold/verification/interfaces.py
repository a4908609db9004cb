"""What two models declare of their inputs and outputs."""

from collections.abc import Iterator

from bnfold.report.messages import Differs, Message, Note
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


def lost_sizes(reference: Runner, candidate: Runner) -> Iterator[Message]:
    """The user's own inputs or shapes may all fit a candidate that has fixed a dynamic size."""
    theirs = {spec.name: spec for spec in candidate.inputs}
    for spec in reference.inputs:
        other = theirs[spec.name]
        sizes = zip(spec.shape or (), other.shape or (), strict=False)
        if any(isinstance(ours, str) and isinstance(fixed, int) for ours, fixed in sizes):
            yield Note.FEWER_SIZES(name=spec.name, found=other.describe(), wanted=spec.describe())
