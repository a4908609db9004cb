"""Cut a model off at some of its tensors."""

from collections.abc import Sequence
from difflib import get_close_matches

from onnx import ValueInfoProto, helper

from bnfold.errors import InputError
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.shapes import TensorType, inferred_types, types_in
from bnfold.onnx_model.model import OnnxModel
from bnfold.onnx_model.passes.pruning import prune, used_names
from bnfold.report.messages import Refuse, some


def cut_at(model: OnnxModel, names: Sequence[str]) -> None:
    """In place. Nodes, weights and inputs that these tensors do not need are dropped."""
    graph, types = model.edit(), inferred_types(model)
    written = [name for node in graph.node for name in node.output if name]
    old = {value.name: value for value in graph.output}
    for name in names:
        if name not in written and name not in old:
            of_node = [y for node in graph.node if node.name == name for y in node.output]
            longer = [other for other in written if name.lower() in other.lower()]
            alike = of_node or get_close_matches(name, written) or longer or list(old)
            raise InputError(Refuse.NO_SUCH_TENSOR(name=name, alike=some(alike)))
    known = types_in(graph)
    outputs = [
        old.get(name) or _declaration(name, types.get(name) or known.get(name))
        for name in dict.fromkeys(names)
    ]
    del graph.output[:]
    graph.output.extend(outputs)
    prune(model.proto, protos.defined_names(graph))
    unused = protos.given_names(graph) - used_names(graph)
    protos.remove_named(graph.input, unused)
    protos.remove_named(graph.initializer, unused)
    protos.remove_named(graph.value_info, set(names))


def _declaration(name: str, known: TensorType | None) -> ValueInfoProto:
    if not (known and known.elem_type):
        raise InputError(Refuse.TENSOR_WITHOUT_TYPE(name=name))
    if known.shape is None:
        return helper.make_tensor_value_info(name, known.elem_type, None)
    sizes = [size if isinstance(size, int) else None for size in known.shape]
    return helper.make_tensor_value_info(name, known.elem_type, sizes)
