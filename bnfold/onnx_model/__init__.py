"""ONNX files and protos, read into the engine's view and written back."""
