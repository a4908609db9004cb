"""Facts about an ONNX graph. Nothing here folds."""
