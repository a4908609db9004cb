"""Build the model that a command line names, with its weights."""
