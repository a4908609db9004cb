"""Remove what a fold left unused. What was unused before is not ours to remove."""

from collections import Counter

from onnx import GraphProto, ModelProto

from bnfold.onnx_model import protos


def used_names(graph: GraphProto) -> set[str]:
    used = set()
    for inner in protos.graphs(graph):
        used |= {name for node in inner.node for name in node.input}
        used |= {value.name for value in inner.output}
    return used


def prune(model: ModelProto, used_before: set[str]) -> None:
    # Inner graphs first: what they stop reading may belong to an outer one.
    for graph in reversed(list(protos.graphs(model.graph))):
        uses = Counter(name for node in graph.node for name in protos.reads(node))
        uses.update(value.name for value in graph.output)
        for index in reversed(range(len(graph.node))):
            outputs = set(filter(None, graph.node[index].output))
            if outputs & used_before and not any(uses[name] for name in outputs):
                uses.subtract(protos.reads(graph.node[index]))
                del graph.node[index]
        inputs = {value.name for value in graph.input} if model.ir_version >= 4 else set()
        unused = {t.name for t in graph.initializer if t.name in used_before and not uses[t.name]}
        protos.remove_named(graph.initializer, unused - inputs)
        protos.remove_named(graph.input, unused - inputs)
        described = {info.name for info in graph.value_info}
        protos.remove_named(
            graph.value_info, described - protos.defined_names(graph) - (+uses).keys()
        )
