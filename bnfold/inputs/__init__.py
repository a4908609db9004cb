"""What models are run on: the user's samples, and generated inputs.

It imports only the plain modules beside this package, and `torch_model.arrays` for tensors.
"""
