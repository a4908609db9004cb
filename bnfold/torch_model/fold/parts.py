"""Fold a module whole or, if it cannot be traced, in the largest parts that can.

Detectors and decoders branch on values, but their BNs sit in submodules that do not. Each of those
is folded without changing what it returns, and put back into a copy of the user's class.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from bnfold.engine.ir.reasons import Cause
from bnfold.engine.outcome import LayerStatus, Outcome
from bnfold.engine.passes.schedule import Options
from bnfold.errors import InputError
from bnfold.folded import Folded
from bnfold.provenance import Provenance
from bnfold.report.records import Size
from bnfold.torch_model.calling import Call, Calling, Flat
from bnfold.torch_model.fold.whole import byte_count, fold_whole
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names
from bnfold.torch_model.save.program import save_module
from bnfold.torch_model.trace.capture import NotTraceable
from bnfold.torch_model.trace.copies import eval_copy
from bnfold.torch_model.trace.recording import record

log = logging.getLogger(__name__)


def fold(model: TorchModel, options: Options, *, keep_class: bool) -> Folded:
    if isinstance(model.flat.model, torch.jit.ScriptModule):
        raise InputError(
            "TorchScript cannot be captured. Pass the Python model (FILE.py:FACTORY with "
            "--weights), or export it to ONNX"
        )
    try:
        folded = fold_whole(model, options, keep_class=keep_class)
    except NotTraceable as error:
        if options.kept_as:
            raise InputError(f"kept_as needs a graph, so export it instead: {error}") from error
        folded = _fold_in_parts(model, options, str(error))
    folded.warnings[:0] = Names(model.flat.model).untrained_warnings()
    return folded


class Part(nn.Module):
    """Modules that run one after another, under the paths that they have in the whole model."""

    def __init__(self, members: dict[str, nn.Module]) -> None:
        super().__init__()
        self.paths = list(members)
        for path, module in members.items():
            *parents, name = path.split(".")
            holder: nn.Module = self
            for parent in parents:
                if parent not in dict(holder.named_children()):
                    holder.add_module(parent, nn.Module())
                holder = holder.get_submodule(parent)
            holder.add_module(name, module)

    def forward(self, *args: object, **kwargs: object) -> object:
        result = self.get_submodule(self.paths[0])(*args, **kwargs)
        for path in self.paths[1:]:
            result = self.get_submodule(path)(result)
        return result


def _fold_in_parts(model: TorchModel, options: Options, cause: str) -> Folded:
    original, finder = model.flat.model, _PartFinder(model, options)
    parts, module = dict(finder.within("")), eval_copy(original)
    for paths, part in parts.items():
        for path in paths:
            module.set_submodule(path, part.result.native().get_submodule(path))
    names, statuses = finder.names, [status for part in parts.values() for status in part.statuses]
    listed = {status.name for status in statuses}
    for path in (p for p in names.modules if p in names.batch_norms and p not in listed):
        is_reached = path in finder.recording.calls
        statuses.append(
            LayerStatus(path, "batch_norm", Cause("not_traced" if is_reached else "not_reached"))
        )
    warnings = [f"folded in parts, since {cause}"]
    warnings += [warning for part in parts.values() for warning in part.warnings]
    before, after = (
        Size(sum(s.nodes for s in sizes), sum(s.convolutions for s in sizes), byte_count(whole))
        for at, whole in enumerate((original, module))
        for sizes in [[part.sizes[at] for part in parts.values()]]
    )
    checked = {paths[-1]: (p.original, p.result, p.provenance) for paths, p in parts.items()}
    return Folded(
        model,
        TorchModel(Flat(module, model.flat.calling), model.example),
        partial(save_module, original, module, None),
        Outcome([graph for part in parts.values() for graph in part.outcome.graphs]),
        statuses,
        (before, after),
        warnings,
        Provenance(parts=checked, chooses=finder.recording.chooses),
    )


class _PartFinder:
    def __init__(self, model: TorchModel, options: Options) -> None:
        self.names, self._options = Names(model.flat.model), options
        self.recording = record(model.flat, model.example)
        self._holders = _holders(model.flat.model)

    def within(self, parent: str) -> Iterator[tuple[tuple[str, ...], Folded]]:
        for name, _ in self.names.modules[parent].named_children():
            path = f"{parent}.{name}".removeprefix(".")
            if path in self.names.batch_norms:
                source = self.recording.sole_sources.get(path)
                is_single = source and all(
                    len(self.recording.calls[p]) == 1 for p in (source, path)
                )
                if source and is_single and (part := self._fold(source, path)):
                    yield (source, path), part
            elif any(norm.startswith(f"{path}.") for norm in self.names.batch_norms):
                if part := self._fold(path):
                    yield (path,), part
                else:
                    yield from self.within(path)

    def _fold(self, *paths: str) -> Folded | None:
        calls = [call for call, _ in self.recording.calls.get(paths[0], ())]
        if not calls or not all(map(self._is_self_contained, paths)):
            return None
        log.info("Tracing %s", paths[0])
        try:
            part = Part({path: self.names.modules[path] for path in paths})
            # Other plain arguments may take it down another path.
            if len({_form(part, call) for call in calls}) > 1:
                return None
            return fold_whole(TorchModel.of(part, calls[0]), self._options, keep_class=True)
        except (InputError, KeyError):
            return None

    def _is_self_contained(self, path: str) -> bool:
        """Nothing inside it is called or held from outside."""
        inner = (
            c
            for p, calls in self.recording.calls.items()
            if p.startswith(f"{path}.")
            for c in calls
        )
        own = _holders(self.names.modules[path])
        return all(path in running for _, running in inner) and all(
            self._holders[key] == n for key, n in own.items()
        )


def _holders(module: nn.Module) -> Counter[int]:
    stored = module.named_parameters, module.named_buffers
    return Counter(id(x) for each in stored for _, x in each(remove_duplicate=False))


def _form(part: Part, call: Call) -> str:
    calling, tensors = Calling.of(part, call)
    return repr((calling.nest, [tensor.dim() for tensor in tensors]))
