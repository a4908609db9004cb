"""Read an ONNX graph into the engine's view, and apply the engine's edits."""
