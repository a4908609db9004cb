"""Fold a module whole or, if it cannot be traced, in the largest parts that can.

Detectors and decoders branch on values, but their BNs sit in submodules that do not. Each of those
is folded without changing what it returns, and put back into a copy of the user's class.
"""

import logging
from collections.abc import Iterator

import torch
from torch import nn

from bnfold.engine.ir.reasons import Cause
from bnfold.engine.outcome import LayerStatus, Outcome, Summary
from bnfold.errors import InputError
from bnfold.options import FoldOptions
from bnfold.report.entries import Size
from bnfold.report.messages import Refuse, Warn, some
from bnfold.torch_model.calling import Call, Calling
from bnfold.torch_model.fold.class_writer import holder_counts
from bnfold.torch_model.fold.result import ModuleFold
from bnfold.torch_model.fold.whole import byte_count, fold_into_class, fold_into_graph
from bnfold.torch_model.model import TorchModel
from bnfold.torch_model.names import Names
from bnfold.torch_model.seals import seal
from bnfold.torch_model.source.pairs import Source, methods_of
from bnfold.torch_model.trace.capture import NotTraceable
from bnfold.torch_model.trace.copies import eval_copy
from bnfold.torch_model.trace.recording import record

log = logging.getLogger(__name__)


def fold_whole_or_in_parts(
    model: TorchModel, options: FoldOptions, *, keep_class: bool
) -> ModuleFold:
    if isinstance(model.flat.model, torch.jit.ScriptModule):
        raise InputError(Refuse.TORCHSCRIPT())
    names = Names(model.flat.model)
    # A graph would hold what a hook computes, and lose all else that it does.
    hooked = [] if keep_class else names.with_hooks()
    try:
        if keep_class or hooked:
            fold = fold_into_class(model, options)
        else:
            fold = fold_into_graph(model, options)
    except NotTraceable as error:
        if options.kept_as:
            raise InputError(Refuse.KEPT_AS_IN_PARTS(cause=error)) from error
        fold = _fold_in_parts(model, options, str(error))
    if hooked:
        fold.summary.warnings.append(Warn.KEPT_FOR_HOOKS(modules=some(hooked)))
    for function in dict.fromkeys(found.function for found in fold.seals.values()):
        layers = [pair[0] for pair, found in fold.seals.items() if found.function == function]
        fold.summary.warnings.append(Warn.SEALED(function=function, layers=some(layers)))
    fold.summary.warnings[:0] = names.untrained_warnings()
    return fold


class Part(nn.Module):
    """Modules that run one after another, under the paths that they have in the whole model."""

    def __init__(self, members: dict[str, nn.Module]) -> None:
        super().__init__()
        # No module of the user's can have this name.
        vars(self)["member paths"] = list(members)
        for path, module in members.items():
            *parents, name = path.split(".")
            holder: nn.Module = self
            for parent in parents:
                if parent not in dict(holder.named_children()):
                    holder.add_module(parent, nn.Module())
                holder = holder.get_submodule(parent)
            holder.add_module(name, module)

    def forward(self, *args: object, **kwargs: object) -> object:
        first, *others = vars(self)["member paths"]
        result = self.get_submodule(first)(*args, **kwargs)
        for path in others:
            result = self.get_submodule(path)(result)
        return result


def _fold_in_parts(model: TorchModel, options: FoldOptions, cause: str) -> ModuleFold:
    original, finder = model.flat.model, _PartFinder(model, options)
    parts = dict(finder.within(""))
    module = eval_copy(original)
    for paths, part in parts.items():
        for path in paths:
            module.set_submodule(path, part.result.flat.model.get_submodule(path))
    # The parts have sealed their own pairs.
    seals = {pair: found for part in parts.values() for pair, found in part.seals.items()}
    seal(module, [], methods_of(seals.values()))
    summaries = [part.summary for part in parts.values()]
    statuses = [status for summary in summaries for status in summary.statuses]
    statuses += finder.statuses_of_others({status.name for status in statuses})
    by_path = {paths[-1]: part for paths, part in parts.items()}
    summary = Summary(
        outcome=Outcome([graph for each in summaries for graph in each.outcome.graphs]),
        statuses=statuses,
        before=_total([each.before for each in summaries], original),
        after=_total([each.after for each in summaries], module),
        warnings=[Warn.IN_PARTS(cause=cause), *(w for each in summaries for w in each.warnings)],
        parts=tuple(by_path),
    )
    result = model.with_module(module)
    return ModuleFold(original=model, result=result, summary=summary, parts=by_path, seals=seals)


def _total(sizes: list[Size], whole: nn.Module) -> Size:
    nodes = sum(size.nodes for size in sizes)
    return Size(nodes, sum(size.convolutions for size in sizes), byte_count(whole))


class _PartFinder:
    def __init__(self, model: TorchModel, options: FoldOptions) -> None:
        self.names, self._options = Names(model.flat.model), options
        self.recording = record(model, with_arguments=True)
        self._feeders = {second: first for first, second in self.recording.pairs}
        self._holders, self._source = holder_counts(model.flat.model), Source(model.flat.model)

    def within(self, parent: str) -> Iterator[tuple[tuple[str, ...], ModuleFold]]:
        for name, _ in self.names.modules[parent].named_children():
            path = f"{parent}.{name}".removeprefix(".")
            if path in self.names.batch_norms:
                source = self._feeders.get(path)
                is_single = source and all(
                    len(self.recording.calls[p]) == 1 for p in (source, path)
                )
                is_layer = source not in self.names.batch_norms
                if source and is_single and is_layer and (part := self._fold(source, path)):
                    yield (source, path), part
            elif any(norm.startswith(f"{path}.") for norm in self.names.batch_norms):
                if part := self._fold(path):
                    yield (path,), part
                else:
                    yield from self.within(path)

    def statuses_of_others(self, listed: set[str]) -> Iterator[LayerStatus]:
        """Of the BNs that are in no part."""
        for path in self.names.modules:
            if path in self.names.batch_norms and path not in listed:
                cause = Cause("not_traced" if path in self.recording.calls else "not_reached")
                yield LayerStatus(path, "batch_norm", cause)

    def _fold(self, *paths: str) -> ModuleFold | None:
        calls = [call for call, _ in self.recording.calls.get(paths[0], ())]
        if not calls or not all(map(self._is_self_contained, paths)):
            return None
        log.info("Tracing %s", paths[0])
        try:
            part = Part({path: self.names.modules[path] for path in paths})
            # Other plain arguments may take it down another path.
            if len({_form(part, call) for call in calls}) > 1:
                return None
            return fold_into_class(TorchModel.of(part, calls[0]), self._options, self._source)
        except InputError:
            return None

    def _is_self_contained(self, path: str) -> bool:
        """Nothing inside it is called or held from outside."""
        inner = (
            c
            for p, calls in self.recording.calls.items()
            if p.startswith(f"{path}.")
            for c in calls
        )
        own = holder_counts(self.names.modules[path])
        return all(path in running for _, running in inner) and all(
            self._holders[key] == n for key, n in own.items()
        )


def _form(part: Part, call: Call) -> str:
    calling, tensors = Calling.of(part, call)
    return repr((calling.nest, [tensor.dim() for tensor in tensors]))
