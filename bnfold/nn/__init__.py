"""A BatchNorm layer to train with, and tools that prepare a model's BatchNorms for folding.

It imports `torch_model`, which finds the pairs of a layer and its BN.
"""

from bnfold.errors import require_extra

require_extra("torch", "torch")

from bnfold.nn.conversion import convert, revert  # noqa: E402
from bnfold.nn.freezing import freeze, unfreeze  # noqa: E402
from bnfold.nn.functional import batch_norm  # noqa: E402
from bnfold.nn.layers import BatchNorm1d, BatchNorm2d, BatchNorm3d  # noqa: E402
from bnfold.nn.recalibration import recalibrate  # noqa: E402

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "batch_norm",
    "convert",
    "freeze",
    "recalibrate",
    "revert",
    "unfreeze",
]
