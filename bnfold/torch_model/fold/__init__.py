"""Read a trace into the engine's view, and apply the edits to a graph or a class."""
