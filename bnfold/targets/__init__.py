"""The runtimes besides onnxruntime that a file can be checked in, each in a child process."""
