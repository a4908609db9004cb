"""Changes to a file that are no folds: its clean-up, its sizes, its outputs and its input."""
