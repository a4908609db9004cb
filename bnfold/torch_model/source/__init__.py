"""Read a model's source code, to find out which of its layers it could use apart from their BNs."""
