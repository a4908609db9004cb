"""Export through TorchScript's tracer. It is deprecated, but takes what dynamo refuses.

Nothing outside this package imports more of it than this function.
"""

from bnfold.exporter.torchscript.tracing import export_with_torchscript

__all__ = ["export_with_torchscript"]
