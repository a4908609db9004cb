"""Find everything that has to change with one tensor, and whether that pays."""
