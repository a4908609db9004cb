"""PyTorch to folded ONNX: one of torch's exporters, a clean-up, the ONNX fold, another clean-up.

It imports `torch_model`, `onnx_model`, `engine` and `inputs`.
"""

from bnfold.errors import require_extra

require_extra("torch", "torch", "onnxscript")
