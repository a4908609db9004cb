"""PyTorch modules: find one, read it into the engine's view, apply the edits, save or export it.

It imports `engine`, `onnx_model` for an export, and the plain modules beside this package.
torch's private names are in `internals`.
"""

from bnfold.errors import require_extra

require_extra("torch", "torch")
