"""Run a model of either format: runners, onnxruntime's providers, and timing.

It imports `inputs`, and the parts of `onnx_model` and `torch_model` that hold and call a model.
"""
