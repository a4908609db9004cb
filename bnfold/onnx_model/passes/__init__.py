"""The rewrites of an ONNX model that are not the engine's."""
