"""One small model for every kind of fold and merge."""

from tests.engine.foldable import FOLDS
from tests.engine.passes import test_branches, test_sequences, test_shuffles, test_strides
from tests.engine.passes.test_hard_swish import GATES, SWISHES

KINDS = FOLDS | {
    **{f"branches, {name}": make for name, make in test_branches.MERGED.items()},
    **{f"row, {name}": make for name, make in test_sequences.MERGED.items()},
    **{f"shuffle, {name}": make for name, make in test_shuffles.ABSORBED.items()},
    **{f"stride, {name}": make for name, (make, _) in test_strides.MOVED.items()},
    "hard-swish": lambda n: n.conv(SWISHES["product divided"](n, n.bn(n.conv(n.image())))),
    "hard sigmoid": lambda n: n.conv(GATES["divided last"](n, n.bn(n.conv(n.image())))),
}
