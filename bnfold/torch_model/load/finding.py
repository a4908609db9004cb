"""Find a PyTorch model by the name it is given on the command line."""

import logging
import runpy
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from bnfold.errors import BnfoldError, InputError, naming
from bnfold.torch_model.calling import Call
from bnfold.torch_model.compat.process import quietly
from bnfold.torch_model.load.checkpoints import NEEDS_TRUST, as_state, choose, load_state, read_file
from bnfold.torch_model.load.hubs import HUBS
from bnfold.torch_model.model import SourceModule
from bnfold.torch_model.trace.capture import explain

log = logging.getLogger(__name__)


def find(
    name: str,
    weights: Path | None,
    *,
    trust: bool,
    key: str | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> SourceModule:
    """`key` chooses among the sets of weights in a file, and `arguments` go to the factory."""
    log.info("Loading %s", name)
    hub, _, model_name = name.partition(":")
    is_file, state, warnings, arguments = (
        Path(name).is_file(),
        None,
        list[str](),
        dict(arguments or {}),
    )
    if (is_file and arguments) or (key is not None and not (weights or is_file)):
        raise InputError("--model-arg is for a factory, and --weights-key for a checkpoint")
    if weights:
        chosen, warnings = choose(read_file(weights, trust=trust), key, weights)
        state = as_state(chosen)
    try:
        if is_file:
            found = _from_file(Path(name), trust, None if weights else key)
        elif hub in HUBS:
            found = HUBS[hub](model_name, state, arguments)
        else:
            found = _from_factory(name, arguments)
    except BnfoldError:
        raise
    except Exception as error:
        advice = "\nFor weights that cannot be downloaded, pass --weights"
        advice *= hub in HUBS and not state
        cause = explain(error).partition("\n")[0] if hub in HUBS else explain(error)
        raise InputError(f"{name} cannot be loaded: {cause}{advice}") from error
    if weights and state and not found.has_given_weights:
        load_state(found.module, state, weights)
    return replace(found, warnings=(*warnings, *found.warnings), is_loaded=True)


def _from_file(path: Path, trust: bool, key: str | None) -> SourceModule:
    if path.suffix.lower() == ".pt2":
        if not trust:
            raise InputError(f"{path}: a .pt2 file is pickled, so {NEEDS_TRUST}")
        with quietly(), path.open("rb") as stream:
            program = torch.export.load(stream)
        example = program.example_inputs and Call(*program.example_inputs)
        return SourceModule(program.module(), example=example)
    module, warnings = choose(read_file(path, trust=trust), key, path, as_module=True)
    module = module.module if isinstance(module, AveragedModel) else module
    return replace(SourceModule.of(module), warnings=tuple(warnings))


def _from_factory(name: str, arguments: dict[str, Any]) -> SourceModule:
    place, _, attribute = name.rpartition(":")
    is_file = place.lower().endswith(".py")
    # As for `python FILE.py` and `python -m`, the code can import what lies beside it.
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))
    if is_file:
        with naming(place):
            Path(place).stat()
    members = (
        runpy.run_path(place, run_name=Path(place).stem) if is_file else vars(import_module(place))
    )
    if attribute not in members:
        raise InputError(f"{place} defines no {attribute!r}")
    made = members[attribute]
    if arguments and isinstance(made, nn.Module):
        raise InputError(f"--model-arg is for a factory, and {name} is a model already")
    module = made if isinstance(made, nn.Module) or not callable(made) else made(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} gives a {type(module).__name__}, not a torch.nn.Module")
    return SourceModule.of(module)
