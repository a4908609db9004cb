"""Export through TorchScript's tracer. It is deprecated, but takes what dynamo refuses.

It follows one path through any branch, so each decision that matters leaves the graph as a further
output, which is true where the code would decide the same.
"""

from __future__ import annotations

import logging
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import ModelProto, NodeProto
from torch import Tensor

from bnfold.errors import InputError, reraise_own_bug
from bnfold.exporter.decisions import Decision, DecisionRecorder, Site
from bnfold.exporter.dependence import Dependence, dependences
from bnfold.exporter.guards import Guard
from bnfold.exporter.interface import Interface, Unfolded, dynamic_axes
from bnfold.exporter.probing import Influence, influences, numbers_read
from bnfold.onnx_model import protos
from bnfold.options import ExportOptions
from bnfold.report.messages import Holds, Refuse
from bnfold.torch_model.calling import Flat
from bnfold.torch_model.compat.internals import torchscript_log_on_stderr
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.conditions import Conditions
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names, user_path
from bnfold.torch_model.trace.capture import Axes, NotTraceable, explain, run_example
from bnfold.torch_model.trace.copies import eval_copy
from bnfold.torch_model.trace.state import carried_state, repeatable, same_randomness

log = logging.getLogger(__name__)

_OPSET = 17
# The first whose ScatterElements can add.
_SUMMING_OPSET = 16


def export_with_torchscript(
    model: TorchModel, interface: Interface, options: ExportOptions
) -> Unfolded:
    log.info("Exporting to ONNX with the TorchScript exporter")
    axes = dynamic_axes(model, options.dynamic, interface.inputs)[0]
    if options.dynamic == "all":
        axes = [free_axes(model, index) for index in range(len(axes))]
    opset, state = options.opset or _OPSET, carried_state(model.flat, model.example)
    with quietly():
        if isinstance(model.flat.model, torch.jit.ScriptModule):
            root = None
        else:
            model = model if state else _with_useful_caches(model)
            root = _WithConditions(model.flat, influences(model), opset)
        with repeatable(model.flat.model):
            proto = _trace(model, root, interface, axes, opset)
    if unused := set(interface.inputs) - {value.name for value in proto.graph.input}:
        raise NotTraceable(
            f"it drops the input {min(unused)}, which the traced branch does not use"
        )
    _name_nodes(proto, Names(model.flat.model))
    shapes = [
        tuple(dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in proto.graph.input
    ]
    unfolded = Unfolded(
        proto=proto,
        conditions=Conditions.of(shapes, ()),
        traced_shapes=[tuple(x.shape) for x in model.example],
        state=state,
        decomposed_norms=[],
    )
    if root and root.decisions:
        _add_guards(unfolded, root)
    return unfolded


def _with_useful_caches(model: TorchModel) -> TorchModel:
    """A number that only the first call reads is one that the module itself keeps from then on."""
    first = numbers_read(model)
    if not first:
        return model
    warm = replace(model, flat=Flat(eval_copy(model.flat.model), model.flat.calling))
    with torch.no_grad(), same_randomness(warm.flat):
        warm.flat(*(tensor.clone() for tensor in model.example))
    return warm if numbers_read(warm) < first else model


class _WithConditions(Flat):
    def __init__(self, flat: Flat, known: dict[Site, Influence], opset: int) -> None:
        super().__init__(flat.model, flat.calling)
        self._known, self._opset = known, opset
        # Those that matter, in the order of the further outputs.
        self.decisions: list[Decision] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _RightSums(self._opset) as recorder:
            outputs = super().forward(*tensors)
        found = recorder.decisions.values()
        self.decisions = [each for each in found if self._influence(each) is not Influence.NONE]
        conditions = (each.holds(only_nonzero=self.is_test(each)) for each in self.decisions)
        return *outputs, *conditions

    def is_test(self, decision: Decision) -> bool:
        return self._influence(decision) is Influence.ZERO

    def _influence(self, decision: Decision) -> Influence:
        return self._known.get(decision.site, Influence.FULL)


class _RightSums(DecisionRecorder):
    """The exporter writes most sums over repeated indices as overwrites."""

    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def compute(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        op = name.removesuffix("_")
        if op == "index_put" and kwargs.get("accumulate", args[3:] == (True,)):
            raise NotTraceable(Refuse.INDEXED_SUM(op=op, site=Site.of_caller()))
        if op in ("scatter_add", "index_add") and self._opset < _SUMMING_OPSET:
            cause = Refuse.SUM_OPSET(op=op, opset=_SUMMING_OPSET, site=Site.of_caller())
            raise NotTraceable(cause)
        if op == "index_add":
            return _index_add(name, *args, **kwargs)
        return func(*args, **kwargs)


def _index_add(
    name: str, input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1
) -> Tensor:
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    scatter = getattr(input, name.replace("index", "scatter"))
    values = source if alpha == 1 else alpha * source
    return scatter(dim, index.long().reshape(shape).expand_as(source), values)


def _trace(
    model: TorchModel, root: Any, interface: Interface, axes: Axes, opset: int
) -> ModelProto:
    """A TorchScript model has no `root` around it."""
    flat, example = model.flat, [tensor.clone() for tensor in model.example]
    arguments = tuple(example)
    if root is None:
        args, kwargs = flat.calling.unflatten(example)
        root, arguments = flat.model, (*args, *kwargs.values())
        _require_right_sums(root, opset)
    dynamic = {
        name: {axis: f"{name}_dim{axis}" if axis else "batch" for axis in chosen}
        for name, chosen in zip(interface.inputs, axes, strict=True)
    }
    with tempfile.TemporaryDirectory(prefix="bnfold-") as folder, torchscript_log_on_stderr():
        path = Path(folder) / "model.onnx"
        try:
            torch.onnx.export(
                root,
                arguments,
                path,
                dynamo=False,
                # That would fold BNs too, also where it is not safe.
                do_constant_folding=False,
                opset_version=opset,
                input_names=interface.inputs,
                output_names=interface.returned,
                dynamic_axes=dynamic,
            )
        except NotTraceable:
            raise
        except Exception as error:
            reraise_own_bug(error)
            raise NotTraceable(explain(error)) from error
        return onnx.load(path)


def _require_right_sums(script: torch.jit.ScriptModule, opset: int) -> None:
    for node in _script_nodes(script.inlined_graph):
        op, site = node.kind().removeprefix("aten::").removesuffix("_"), "the TorchScript code"
        if op == "index_add" or (op == "index_put" and node.inputsAt(3).toIValue() is not False):
            raise NotTraceable(Refuse.INDEXED_SUM(op=op, site=site))
        if op == "scatter_add" and opset < _SUMMING_OPSET:
            raise NotTraceable(Refuse.SUM_OPSET(op=op, opset=_SUMMING_OPSET, site=site))


def _script_nodes(block: Any) -> list[Any]:
    nodes = list(block.nodes())
    return nodes + [n for node in nodes for inner in node.blocks() for n in _script_nodes(inner)]


def _add_guards(unfolded: Unfolded, root: _WithConditions) -> None:
    """A decision that no input can change needs none, as one on a fixed size or on a weight."""
    outputs = unfolded.proto.graph.output[-len(root.decisions) :]
    depends_on = dependences(unfolded.proto)
    for decision, output in zip(root.decisions, outputs, strict=True):
        dependence = depends_on.get(output.name, Dependence.NOTHING)
        if dependence is Dependence.NOTHING:
            continue
        if decision.kind != "number" or root.is_test(decision):
            words = Holds.BRANCH(site=decision.site)
        else:
            words = Holds.NUMBER(site=decision.site)
            frozen = unfolded.frozen_sizes if dependence is Dependence.SIZES else unfolded.frozen
            frozen.append(str(decision.site))
        unfolded.guards.append(Guard(words, output=output.name))


def free_axes(model: TorchModel, index: int) -> list[int]:
    """The axes of an input along which the model takes twice the example."""
    x = model.example[index]
    free = []
    for axis in range(x.dim()):
        # The inputs share their batch.
        others = [
            torch.cat([y, y]) if not axis and y.shape[:1] == x.shape[:1] else y
            for y in model.example
        ]
        with suppress(InputError):
            run_example(
                model.flat, [*others[:index], torch.cat([x, x], axis), *others[index + 1 :]]
            )
            free.append(axis)
    return free


def _name_nodes(model: ModelProto, names: Names) -> None:
    stored = {tensor.name for tensor in model.graph.initializer}
    stored |= {node.output[0] for node in protos.nodes(model) if node.op_type == "Identity"}
    by_scope: dict[str, list[str]] = {}
    for path in names.modules:
        # A scope is a module's own name, and any numbers that follow it.
        by_scope.setdefault(re.sub(r"^.*\.(?=\D)", "", path), []).append(path)
    for node in protos.nodes(model):
        path = _path_by_parameter(node, stored, names) or _path_by_scope(node.name, by_scope)
        node.name = names.of(path, node.name.rpartition("/")[2])


def _path_by_parameter(node: NodeProto, stored: set[str], names: Names) -> str | None:
    if node.op_type == "BatchNormalization":
        paths = (user_path(name).rpartition(".")[0] for name in node.input[:0:-1] if name in stored)
        return next((path for path in paths if path in names.modules), None)
    return None


def _path_by_scope(name: str, by_scope: dict[str, list[str]]) -> str:
    path = ""
    for scope in name.split("/")[1:-1]:
        scope = user_path(scope) if not path else scope
        # A second call adds a number.
        known = by_scope.get(scope) or by_scope.get(re.sub(r"_\d+$", "", scope), [])
        path = next((p for p in known if not path or p.startswith(f"{path}.")), path)
    return path
