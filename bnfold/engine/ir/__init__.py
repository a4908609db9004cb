"""The graph view: tensors, nodes, changes to them, and why one is blocked."""
