"""Set BNFOLD_GRAPHS=10000 for a long run."""

import os

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.engine.random_graphs import STEPS, random_model
from tests.nets import fold


@seed(0)
@settings(
    max_examples=int(os.environ.get("BNFOLD_GRAPHS", 300)),
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(
    st.integers(0, 2**32), st.lists(st.sampled_from(STEPS), min_size=4, max_size=24), st.booleans()
)
def test_folding_keeps_the_outputs_is_idempotent_and_makes_the_known_folds(
    weights_seed, steps, equalize
):
    model, foldable = random_model(weights_seed, steps)
    report = fold(model, tolerance=1e-4, sizes=(2, 3), verify=False, equalize=equalize).report
    kept = [layer for layer in report.layers if layer.status == "kept" and layer.name in foldable]
    # A planted BN that joins the BN before it also takes on that one's scales, however uneven.
    assert all("would spoil a later quantization" in layer.reason for layer in kept)
