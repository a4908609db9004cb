"""What the oldest libraries that bnfold runs on cannot do."""

import onnx
import onnxruntime as ort

_RELEASE = tuple(map(int, ort.__version__.split(".")[:2]))
RUNS_DEFORM_CONV = _RELEASE >= (1, 25)
COUNTS_NODES = _RELEASE >= (1, 24)
_SCHEMA = onnx.defs.get_schema("GroupNormalization", 21)
INFERS_GROUP_NORM = _SCHEMA.has_type_and_shape_inference_function
