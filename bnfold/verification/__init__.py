"""Decide whether two models compute the same: a list of comparisons goes in, and a verdict out.

It imports `runtime`, `inputs`, and the parts of `onnx_model` and `torch_model` that hold a model.
It never imports `engine`: nothing here knows who made a model, or how.
"""
