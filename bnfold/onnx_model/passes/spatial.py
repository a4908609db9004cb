"""Read what an exporter wrote wrongly as it was meant."""

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis import shapes
from bnfold.onnx_model.model import OnnxModel
from bnfold.report.messages import Warn, some


def fix_spatial(model: OnnxModel) -> None:
    """`spatial=0` asks for parameters for each pixel, but old MXNet gave them for each channel."""
    graph = model.proto.graph
    norms = (node for node in graph.node if protos.op_of(node) == "BatchNormalization")
    if not (suspects := [node for node in norms if protos.attributes(node).get("spatial") == 0]):
        return
    known = {name: found.shape for name, found in shapes.inferred_types(model).items()}
    known |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    fixed = []
    for node in suspects:
        x, gamma = (known.get(name) or () for name in node.input[:2])
        # Without pixels, both readings are the same.
        channels = x[1] if len(x) > 2 and isinstance(x[1], int) else None
        if len(gamma) == 1 and len(x) != 2 and channels in (gamma[0], None):
            protos.remove_named(node.attribute, {"spatial"})
            fixed.append(node.name or node.output[0])
    if fixed:
        model.content = None
        model.warnings.append(Warn.SPATIAL_FIXED(layers=some(fixed)))
