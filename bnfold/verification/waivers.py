"""Differences that do not count, on generated values that the user has not asked for."""

from bnfold.inputs.plan import Input
from bnfold.report.messages import Differs, Message, Note
from bnfold.verification.comparison import Comparison
from bnfold.verification.numerics.findings import Difference


def waiver(comparison: Comparison, choice: Input, difference: Difference) -> Message | None:
    """The note that says why this difference does not count, if it does not."""
    if _is_loud_refusal(comparison, difference):
        return Note.REFUSED(input=choice.label)
    if choice.is_loud and _has_saturated_scores(comparison, choice, difference):
        return Note.SATURATED_SCORES(input=choice.label)
    return None


def _is_loud_refusal(comparison: Comparison, difference: Difference) -> bool:
    has_raised = difference.reason.kind is Differs.DOES_NOT_RUN
    return difference.is_by_guard or (has_raised and comparison.is_traced)


def _has_saturated_scores(comparison: Comparison, choice: Input, difference: Difference) -> bool:
    """Loud inputs make scores exactly equal, and each runtime breaks such ties its own way."""
    finding = difference.findings.get(difference.tensor or "")
    if not finding or finding.error.role != "output":
        return False
    reference, feed = comparison.reference, comparison.candidate.nearest(choice.feed)
    is_chosen = "choose" in reference.lineage(finding.error.name).effects
    return is_chosen and reference.has_equal_scores(feed)
