"""PyTorch modules: load one, trace it, fold it, save it.

It imports `engine`, `inputs`, `report` and the plain modules beside this package. Stored pickles
name `folded_module`, `calling`, `conditions`, `seals` and `write_back`, so those stay in place.
"""

from bnfold.errors import require_extra

require_extra("torch", "torch")
