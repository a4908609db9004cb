"""The judge alone, on runners that are plain functions and have no author."""

import numpy as np
import pytest

from bnfold.arrays import InputSpec
from bnfold.errors import CannotRun
from bnfold.inputs.plan import InputPlan
from bnfold.runtime.runner import Lineage, Runner
from bnfold.verification.comparison import Comparison
from bnfold.verification.judge import judge
from bnfold.verification.numerics.limits import Tolerance

INPUTS = [InputSpec("x", np.dtype(np.float32), ("n", 16))]


class Function(Runner):
    def __init__(self, function):
        super().__init__(INPUTS, ["y"], "NumPy")
        self.function, self.calls = function, 0

    def open(self, inner=()):
        def run(feed):
            self.calls += 1
            return {"y": self.function(feed["x"])}

        return run

    def lineage(self, output):
        return Lineage("float32")


def comparison(reference, candidate, may_refuse=False, **settings):
    cases = InputPlan(INPUTS, may_refuse=may_refuse)
    return Comparison(Function(reference), Function(candidate), cases, Tolerance(), **settings)


def refusing(x):
    raise CannotRun("no such kernel")


def out_of_memory(x):
    raise MemoryError


@pytest.mark.parametrize(
    ("reference", "candidate", "verdict", "reason"),
    [
        (np.sin, np.sin, "equivalent", None),
        (np.sin, np.cos, "different", "y differs by"),
        (np.sin, lambda x: np.sin(x[:1]), "different", "has shape 1x16 instead of 2x16"),
        (np.sin, refusing, "different", "the candidate does not run"),
        (refusing, np.sin, "undecided", "the reference does not run"),
        (np.sin, out_of_memory, "undecided", "not enough memory"),
        (np.zeros_like, np.zeros_like, "undecided", "does not respond"),
        (lambda x: x * np.nan, lambda x: x * np.nan, "undecided", "NaN"),
        (lambda x: x[:0], lambda x: x[:0], "undecided", "is empty"),
    ],
)
def test_one_comparison(reference, candidate, verdict, reason):
    check = judge(comparison(reference, candidate))
    assert check.verdict == verdict
    assert reason in check.reason if reason else check.reason is None


def test_wiring_needs_agreement_but_no_live_output():
    assert judge(comparison(np.zeros_like, np.zeros_like, purpose="wiring"))
    assert not judge(comparison(np.zeros_like, np.ones_like, purpose="wiring"))


def test_the_worst_verdict_counts_wherever_it_stands():
    right, dead = comparison(np.sin, np.sin), comparison(np.zeros_like, np.zeros_like)
    wrong = comparison(np.sin, np.cos)
    assert judge(right, right).verdict == "equivalent"
    assert judge(dead, right).verdict == judge(right, dead).verdict == "undecided"
    assert judge(dead, wrong).verdict == judge(wrong, dead).verdict == "different"


def test_a_difference_ends_the_work_and_names_its_part():
    later = comparison(np.sin, np.sin)
    check = judge(comparison(np.sin, np.cos, part="backbone"), later)
    assert check.reason.startswith("in backbone, y differs")
    assert later.reference.calls == 0


def test_a_bug_in_a_runner_is_no_verdict():
    with pytest.raises(AttributeError):
        judge(comparison(np.sin, lambda x: x.no_such_thing))


def test_a_case_that_may_be_refused_may_still_not_be_wrong():
    def refusing_large(x):
        return refusing(x) if np.abs(x).max() > 10 else np.sin(x)

    def wrong_on_large(x):
        return np.sin(np.clip(x, -10, 10))

    check = judge(comparison(np.sin, refusing_large, may_refuse=True))
    assert (check.verdict, "raises an error on large noise" in check.notes[0]) == (
        "equivalent",
        True,
    )
    assert not judge(comparison(np.sin, refusing_large))
    assert not judge(comparison(np.sin, wrong_on_large, may_refuse=True))
    assert not judge(comparison(np.sin, refusing, may_refuse=True))
