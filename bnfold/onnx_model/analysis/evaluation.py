"""Compute one node on constant operands."""

import copy
import math
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from bnfold.arrays import Array, Arrays
from bnfold.errors import BadGraph, InputError, first_line, reraise_own_bug
from bnfold.onnx_model.telemetry import import_onnxruntime

_MAX_VALUES_FOR_INFERENCE = 64


def evaluate(node: NodeProto, operands: Arrays, opset: int, room: int) -> Arrays:
    """Its results by name. They may hold at most `room` values."""
    node = copy.deepcopy(node)
    node.domain = ""
    try:
        if (size := _result_size(node, operands, opset)) > room:
            raise InputError(f"{size:,} values are over the limit, which leaves {room:,}")
        results = _run(_model_of(node, operands, opset), operands)
    except Exception as error:
        reraise_own_bug(error)
        cause = first_line(error)
        raise BadGraph(
            f"the constant {node.output[0]} ({node.op_type}) cannot be computed: {cause}"
        ) from error
    return {name: np.asarray(y) for name, y in zip(node.output, results, strict=True)}


def _run(model: ModelProto, operands: Arrays) -> Any:
    """onnxruntime's result is the one that counts. onnx's evaluator has the types that it lacks.

    Both are slow to import, and most models need neither.
    """
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return session.run(None, operands)
    except Exception as error:
        reraise_own_bug(error)
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, operands)


def _model_of(node: NodeProto, operands: Arrays, opset: int) -> ModelProto:
    inputs = [helper.make_value_info(name, _type_of(x)) for name, x in operands.items()]
    outputs = [ValueInfoProto(name=name) for name in node.output]
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(
        helper.make_graph([node], "constant", inputs, outputs),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets, ignore_unknown=True),
    )


def _type_of(x: Array) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)


def _result_size(node: NodeProto, operands: Arrays, opset: int) -> int:
    small = {name: x for name, x in operands.items() if x.size <= _MAX_VALUES_FOR_INFERENCE}
    results = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opset),
        node,
        {name: _type_of(x) for name, x in operands.items()},
        {name: numpy_helper.from_array(x, name) for name, x in small.items()},
        opset_imports=[helper.make_opsetid("", opset)],
    )
    return sum(math.prod(d.dim_value for d in t.tensor_type.shape.dim) for t in results.values())
