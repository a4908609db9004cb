"""Pairs of ONNX models for the check to compare."""

import numpy as np
from onnx import helper

import bnfold
from tests.nets import Net


def named(n, name, value):
    """Give the result of the newest node a name, so that two models share it."""
    assert n.nodes[-1].output[0] == value
    n.nodes[-1].output[0] = name
    return name


def renamed(model):
    """The same model with no inner name in common, so that only a run end to end can compare."""
    ends = {value.name for value in (*model.graph.input, *model.graph.output)}
    stored = {tensor.name for tensor in model.graph.initializer}
    model.graph.ClearField("value_info")
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [name if name in ends | stored else f"{name}'" for name in names]
    return model


def model_of(make, setting, **settings):
    """`make(net, setting)` returns the outputs. They are named y0, y1 and so on."""
    n = Net(**settings)
    results = make(n, setting)
    results = [results] if isinstance(results, str) else results
    outputs = [f"y{index}" for index in range(len(results))]
    for result, output in zip(results, outputs, strict=True):
        n.nodes.append(helper.make_node("Identity", [result], [output]))
    return n.model(*outputs)


def by_regions(make, ours, theirs, inputs=None, dtype=np.float32, **options):
    """The check of two settings of one model, whose inner tensors have the same names."""
    pair = model_of(make, ours, dtype=dtype), model_of(make, theirs, dtype=dtype)
    return bnfold.verify(*pair, inputs, **options)


def end_to_end(make, ours, theirs, inputs=None, dtype=np.float32, **options):
    pair = model_of(make, ours, dtype=dtype), renamed(model_of(make, theirs, dtype=dtype))
    return bnfold.verify(*pair, inputs, **options)
