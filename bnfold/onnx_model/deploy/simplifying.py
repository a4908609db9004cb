"""Clean up a model with onnxslim, and leave its interface as it is."""

import logging
import warnings
from itertools import count

from onnx import ModelProto

from bnfold.errors import InputError, first_line, reraise_own_bug
from bnfold.onnx_model import protos
from bnfold.onnx_model.io.validation import validate
from bnfold.onnx_model.model import MAX_INLINE_BYTES, OnnxModel
from bnfold.onnx_model.passes.spelling import drop_inner_shapes, unshare_zero_points
from bnfold.onnx_model.telemetry import import_onnxruntime

log = logging.getLogger(__name__)

# The engine makes these folds, within its limits and the user's. FusionGemm adds reshapes.
_LEFT_OUT = [
    *(f"Fusion{layer}{op}" for layer in ("Conv", "ConvTranspose") for op in ("Add", "BN", "Mul")),
    *("FusionGemm", "FusionGemmAdd", "FusionGemmMul"),
    # It holds for a batch of one alone, which may be about to be freed.
    "EliminationTransposeAsReshape",
]
# A fill or a Tile of more bytes is still computed at run time.
_MAX_EXPANDED_BYTES = 2**20


class CannotSimplify(Exception):
    pass


def simplified(source: OnnxModel) -> OnnxModel:
    log.info("Simplifying")
    if source.tensor_bytes() > MAX_INLINE_BYTES:
        raise CannotSimplify("onnxslim needs all of it in one file, which holds 2 GiB")
    import_onnxruntime()
    import onnxslim

    result = source.inlined().copy()
    result.had_data_file = source.needs_data_file
    model = result.native()
    protos.leave_ir_version_3(model)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            slim = onnxslim.slim(
                _without_claims(model),
                skip_fusion_patterns=_LEFT_OUT,
                size_threshold=_MAX_EXPANDED_BYTES,
            )
        _take_nodes(model, slim)
        unshare_zero_points(model)
        validate(model)
    except Exception as error:
        if not isinstance(error, InputError):
            reraise_own_bug(error)
        raise CannotSimplify(f"onnxslim fails: {first_line(error)}") from error
    return result


def is_untidy(model: ModelProto) -> bool:
    """It has a node of a kind that the clean-up is for, apart from arithmetic on sizes."""
    stored = {tensor.name for tensor in model.graph.initializer} | {""}
    writers = {name: node.op_type for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        pair = writers.get("".join(node.input[:1])), node.op_type
        # QuantizeLinear and DequantizeLinear are meant to stay.
        is_constant = stored.issuperset(node.input) and not node.op_type.endswith("Linear")
        if is_constant or "Identity" in pair or pair in (("Pad", "Conv"), ("Transpose",) * 2):
            return True
    return False


def _without_claims(model: ModelProto) -> ModelProto:
    """A copy without what may be false: shapes, "?" as a size, or an input's value."""
    copy, numbers = OnnxModel(model).copy().proto, count()
    graph = copy.graph
    drop_inner_shapes(copy)
    protos.remove_named(graph.initializer, {value.name for value in graph.input})
    for value in graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_param = f"size_{next(numbers)}"
    for dim in (dim for value in graph.input for dim in value.type.tensor_type.shape.dim):
        if dim.dim_value <= 0 and not dim.dim_param.isidentifier():
            dim.dim_param = f"size_{next(numbers)}"
    return copy


def _take_nodes(model: ModelProto, slim: ModelProto) -> None:
    graph = model.graph
    inputs = {value.name for value in graph.input}
    protos.remove_named(graph.initializer, {t.name for t in graph.initializer} - inputs)
    graph.initializer.extend(slim.graph.initializer)
    for field in "node", "sparse_initializer":
        graph.ClearField(field)
        getattr(graph, field).extend(getattr(slim.graph, field))
    drop_inner_shapes(model)
