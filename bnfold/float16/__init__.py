"""A folded float32 model to float16: which nodes can go, and the conversion itself.

It imports `onnx_model` and `runtime`, since what fits into float16 shows only in a run.
"""
