"""ONNX models: open one, read it into the engine's view, apply the edits, save it.

It imports `engine`, `report` and the plain modules beside this package, and never torch.
"""
