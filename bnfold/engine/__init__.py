"""The folding rules: a view of a graph goes in, and a list of edits comes out.

The idea. One operation does every fold: change what a tensor holds by a per-channel scale or
shift, and have its producer and all of its readers make up for it. A linear or affine node absorbs
the change, a pass-through op hands it on to its other tensors, and any other node blocks it.

The invariant. After every pass, each tensor that is not marked as altered holds what it held in
the original model, up to rounding. Fixed tensors, such as inputs and outputs, are never altered.

It imports NumPy, `errors`, `options` and `report`, and knows neither ONNX, PyTorch nor any flag.
"""
