"""The engine's view of a small ONNX model."""

import numpy as np

from bnfold.engine.ir.change import along
from bnfold.onnx_model.fold.reader import read
from bnfold.onnx_model.model import OnnxModel
from tests.nets import build

POSITIVE = np.array([0.5, 2, 3, 0.25])
SIGNED = np.array([0.5, -2, 3, -0.25])


def view_of(make):
    """Its nodes by name."""
    (scope,) = read(OnnxModel(build(make)))
    return {node.name: node for node in scope.view.nodes}


def per_channel(values):
    return along(-3, values)
