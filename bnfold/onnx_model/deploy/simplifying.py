"""Clean up a model with onnxslim, and leave its interface as it is."""

import logging
import warnings
from itertools import count

from onnx import ModelProto, TensorProto, helper

from bnfold.errors import failing_with, first_line
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.analysis.shapes import infer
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
_DRAW = "bnfold.Draw"


class CannotSimplify(Exception):
    pass


def simplified(source: OnnxModel) -> OnnxModel:
    log.info("Simplifying")
    if source.tensor_bytes() > MAX_INLINE_BYTES:
        raise CannotSimplify("onnxslim needs all of it in one file, which holds 2 GiB")
    result = source.inlined().copy()
    result.had_data_file = source.needs_data_file
    model = result.native()
    protos.leave_ir_version_3(model)
    with failing_with(lambda error: CannotSimplify(f"onnxslim fails: {first_line(error)}")):
        _take_nodes(model, _slimmed(model))
        unshare_zero_points(model)
        validate(model)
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


def _slimmed(source: ModelProto) -> ModelProto:
    """With shapes from here: its own inference holds that a free size equals no number."""
    import_onnxruntime()
    import onnxslim

    model = OnnxModel(source).copy().proto
    # An input's stored value is only a default.
    protos.remove_named(model.graph.initializer, {value.name for value in model.graph.input})
    while True:
        before = len(model.graph.node)
        _declare_inferred_shapes(model)
        draws = _hide_draws(model)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = onnxslim.slim(
                model,
                no_shape_infer=True,
                skip_fusion_patterns=_LEFT_OUT,
                size_threshold=_MAX_EXPANDED_BYTES,
            )
        _restore_draws(model, draws)
        # Sizes that have become constants may give further shapes.
        if len(model.graph.node) >= before:
            return model


def _declare_inferred_shapes(model: ModelProto) -> None:
    """In place of the file's own, which may be false. Each unknown size has its own name."""
    graph, numbers = model.graph, count()
    drop_inner_shapes(model)
    inferred = infer(OnnxModel(model))
    found = {value.name: value for value in (*inferred.value_info, *inferred.input)}
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.ClearField("shape")
        value.CopyFrom(found.pop(value.name, value))
    graph.value_info.extend(found.values())
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if not dim.WhichOneof("value"):
                dim.dim_param = f"size_{next(numbers)}"


def _hide_draws(model: ModelProto) -> dict[str, str]:
    """onnxslim would store a random draw, or take two for one. Each gets an input of its own."""
    fresh, draws = FreshNames(model), {}
    for node in protos.nodes(model):
        is_training = node.op_type == "Dropout" and any(node.input[2:])
        if node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) or is_training:
            draws[name := fresh("draw")], node.op_type = node.op_type, _DRAW
            node.input.append(name)
            model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, []))
    return draws


def _restore_draws(model: ModelProto, draws: dict[str, str]) -> None:
    for node in protos.nodes(model):
        if node.op_type == _DRAW:
            node.op_type = draws[node.input.pop()]
    protos.remove_named(model.graph.input, set(draws))


def _take_nodes(model: ModelProto, slim: ModelProto) -> None:
    graph = model.graph
    inputs = {value.name for value in graph.input}
    protos.remove_named(graph.initializer, {t.name for t in graph.initializer} - inputs)
    graph.initializer.extend(slim.graph.initializer)
    for field in "node", "sparse_initializer":
        graph.ClearField(field)
        getattr(graph, field).extend(getattr(slim.graph, field))
    drop_inner_shapes(model)
