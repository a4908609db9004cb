"""The rewrites of a graph view. `schedule` has their order."""
