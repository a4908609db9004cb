"""One verdict for a list of comparisons. The last of them is that of the whole models."""

from dataclasses import replace

import numpy as np

from bnfold.report.entries import Regions
from bnfold.report.messages import Differs
from bnfold.report.records import Check
from bnfold.runtime.providers import CPU
from bnfold.verification.comparing import compare
from bnfold.verification.comparison import Comparison

_WORST_FIRST = ("different", "undecided", "equivalent")


def judge(*comparisons: Comparison) -> Check:
    checks = []
    # A model's values may overflow. That is for the verdict to say, not for numpy.
    with np.errstate(all="ignore"):
        for comparison in comparisons:
            check = _with_provider_blamed(compare(comparison), comparison)
            checks.append(_in_part(check, comparison.part) if comparison.part else check)
            if check.verdict == "different":
                break
    return combined(checks)


def combined(checks: list[Check]) -> Check:
    """The worst verdict, with the outputs of the last check and the regions of all."""
    worst = min(checks, key=lambda check: _WORST_FIRST.index(check.verdict))
    *earlier, last = checks
    inner = [tensor for check in earlier for tensor in check.tensors if tensor.role == "inner"]
    regions = [check.regions for check in checks if check.regions]
    return replace(
        last,
        verdict=worst.verdict,
        reason=worst.reason,
        first_divergence=worst.first_divergence,
        tensors=(*inner, *last.tensors),
        notes=tuple(dict.fromkeys(note for check in checks for note in check.notes)),
        regions=_total(regions) if regions else None,
        holds_for=tuple(size for check in checks for size in check.holds_for),
        runtimes=tuple(result for check in checks for result in check.runtimes),
    )


def _with_provider_blamed(check: Check, comparison: Comparison) -> Check:
    """A kernel may be wrong where the models are not."""
    providers = {comparison.reference.provider, comparison.candidate.provider} - {CPU}
    # PyTorch's devices go by other names.
    suspects = sorted(name for name in providers if name.endswith("ExecutionProvider"))
    if check.verdict != "different" or not (check.inputs and suspects):
        return check
    if not compare(comparison.on_cpu()):
        return check
    reason = Differs.BY_PROVIDER(reason=check.reason, providers=" or ".join(suspects))
    return replace(check, reason=str(reason))


def _in_part(check: Check, part: str) -> Check:
    reason = check.reason and str(Differs.IN_PART(part=part, reason=check.reason))
    return replace(check, reason=reason)


def _total(regions: list[Regions]) -> Regions:
    return Regions(
        total=sum(each.total for each in regions),
        changed=sum(each.changed for each in regions),
        run=sum(each.run for each in regions),
        not_run=tuple(skipped for each in regions for skipped in each.not_run),
    )
