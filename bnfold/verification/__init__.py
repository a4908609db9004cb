"""Decide whether two models compute the same: runners for both formats, inputs, limits, verdict.

It imports the parts of `onnx_model` and `torch_model` that hold and call a model, and never
`engine`: nothing here knows how a fold is made.
"""
