"""What a caller would notice of a model, in words."""

from onnx import ModelProto, TensorProto, ValueInfoProto

from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.names import ends


def interface_of(model: ModelProto) -> dict[str, str]:
    graph, inputs = model.graph, ends(model.graph)[0]
    return {
        "inputs": "; ".join(_described(value) for value in graph.input if value.name in inputs),
        "outputs": "; ".join(map(_described, graph.output)),
        "opset": f"{protos.opset_of(model)}, IR version {model.ir_version}",
    }


def changes_since(before: dict[str, str], model: ModelProto) -> dict[str, str]:
    return {topic: now for topic, now in interface_of(model).items() if now != before[topic]}


def _described(value: ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    sizes = (str(dim.dim_value) if dim.dim_value > 0 else "?" for dim in tensor.shape.dim)
    kind = TensorProto.DataType.Name(tensor.elem_type).lower()
    return f"{value.name} {'x'.join(sizes)} {'float32' if kind == 'float' else kind}"
