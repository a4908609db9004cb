"""PyTorch modules: finding, capturing, folding and exporting them."""

from bnfold.errors import require_extra

require_extra("torch", "torch")
