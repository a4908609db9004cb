"""Find a PyTorch model by the name it is given on the command line."""

import logging
import runpy
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from bnfold.errors import BnfoldError, InputError, first_line, naming, reraise_own_bug
from bnfold.options import LoadOptions
from bnfold.report.messages import Refuse
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.load.checkpoints import State, as_state, choose, load_state, read_file
from bnfold.torch_model.load.hubs import HUBS, call_factory
from bnfold.torch_model.model import SourceModule
from bnfold.torch_model.trace.capture import explain

log = logging.getLogger(__name__)


def find(name: str, options: LoadOptions) -> SourceModule:
    log.info("Loading %s", name)
    is_file, weights = Path(name).is_file(), options.weights
    has_no_checkpoint = options.weights_key is not None and not (weights or is_file)
    if has_no_checkpoint or (is_file and options.model_args):
        raise InputError(Refuse.MISPLACED_LOAD_OPTION())
    state: State | None = None
    if weights:
        content = read_file(weights, trust=options.trust)
        state = as_state(choose(content, options.weights_key, weights))
    found = _build(name, state, options)
    if weights and state and not found.has_given_weights:
        load_state(found.module, state, weights)
    return replace(found, is_loaded=True)


def _build(name: str, state: State | None, options: LoadOptions) -> SourceModule:
    hub, _, model_name = name.partition(":")
    try:
        if Path(name).is_file():
            key = None if options.weights else options.weights_key
            return _from_file(Path(name), options.trust, key)
        if hub in HUBS:
            return HUBS[hub](model_name, state, dict(options.model_args))
        return _from_factory(name, dict(options.model_args))
    except BnfoldError:
        raise
    except Exception as error:
        reraise_own_bug(error)
        if hub in HUBS and not state:
            raise InputError(Refuse.CANNOT_DOWNLOAD(name=name, cause=first_line(error))) from error
        cause = first_line(error) if hub in HUBS else explain(error)
        raise InputError(f"{name} cannot be loaded: {cause}") from error


def _from_file(path: Path, trust: bool, key: str | None) -> SourceModule:
    if path.suffix.lower() == ".pt2":
        if not trust:
            raise InputError(Refuse.NEEDS_TRUST(what=f"{path}: a .pt2 file is pickled"))
        with quietly(), path.open("rb") as stream:
            return SourceModule.of_program(torch.export.load(stream))
    module = choose(read_file(path, trust=trust), key, path, as_module=True)
    module = module.module if isinstance(module, AveragedModel) else module
    return SourceModule.of(module)


def _from_factory(name: str, arguments: dict[str, Any]) -> SourceModule:
    place, _, attribute = name.rpartition(":")
    is_file = place.lower().endswith(".py")
    # As for `python FILE.py` and `python -m`, the code can import what lies beside it.
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))
    if is_file:
        with naming(place):
            Path(place).stat()
        members = runpy.run_path(place, run_name=Path(place).stem)
    else:
        members = vars(import_module(place))
    if attribute not in members:
        raise InputError(f"{place} defines no {attribute!r}")
    module = members[attribute]
    if isinstance(module, nn.Module) and arguments:
        raise InputError(Refuse.ARGUMENTS_FOR_MODEL(name=name))
    if callable(module) and not isinstance(module, nn.Module):
        module = call_factory(module, arguments, name)
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} gives a {type(module).__name__}, not a torch.nn.Module")
    return SourceModule.of(module)
