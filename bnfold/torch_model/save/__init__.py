"""Write a folded module, and read a folded checkpoint."""
