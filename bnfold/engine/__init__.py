"""The folding rules, on a view of the graph that knows neither ONNX nor PyTorch.

One operation does every fold: change what a tensor holds by a per-channel scale or shift, and
have its producer and all of its readers make up for it. A linear or affine node absorbs the
change, a carrier passes it on to its other tensors, and any other node blocks it.
"""
