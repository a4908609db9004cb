"""Find a PyTorch model by the name it is given on the command line."""

import inspect
import logging
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bnfold.errors import BnfoldError, InputError, naming, require_extra
from bnfold.torch_model.calling import Call
from bnfold.torch_model.capture import explain
from bnfold.torch_model.checkpoints import NEEDS_TRUST, State, load_state, read_file, read_state
from bnfold.torch_model.process import quietly

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    module: nn.Module
    # What the model itself says about its input, if anything.
    shape: tuple[int, ...] | None = None
    example: Any = None


def find(name: str, weights: Path | None, *, trust: bool) -> Found:
    log.info("Loading %s", name)
    state = read_state(weights, trust=trust) if weights else None
    hub, _, model_name = name.partition(":")
    try:
        if Path(name).is_file():
            found = _from_file(Path(name), trust)
        elif hub in _HUBS:
            found = _HUBS[hub](model_name, state)
        else:
            found = _from_factory(name)
    except BnfoldError:
        raise
    except Exception as error:
        advice = "\nFor weights that cannot be downloaded, pass --weights"
        advice *= hub in _HUBS and not state
        cause = explain(error).partition("\n")[0] if hub in _HUBS else explain(error)
        raise InputError(f"{name} cannot be loaded: {cause}{advice}") from error
    if weights and state:
        load_state(found.module, state, weights)
    return found


def _from_file(path: Path, trust: bool) -> Found:
    if path.suffix.lower() == ".pt2":
        if not trust:
            raise InputError(f"{path}: a .pt2 file is pickled, so {NEEDS_TRUST}")
        with quietly(), path.open("rb") as stream:
            program = torch.export.load(stream)
        example = program.example_inputs and Call(*program.example_inputs)
        return Found(program.module(), example=example)
    content = read_file(path, trust=trust)
    module = content.get("model") if isinstance(content, dict) else content
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{path} holds weights but no model: name the model, as in "
            f"FILE.py:FACTORY --weights {path}"
        )
    return _described(module)


def _from_factory(name: str) -> Found:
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
    module = made if isinstance(made, nn.Module) or not callable(made) else made()
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} gives a {type(module).__name__}, not a torch.nn.Module")
    return _described(module)


def _described(module: nn.Module) -> Found:
    """timm and Lightning models carry their own input."""
    size = getattr(module, "pretrained_cfg", {}).get("input_size")
    return Found(module, size and (1, *size), getattr(module, "example_input_array", None))


def _timm(name: str, state: State | None) -> Found:
    require_extra("hub", "timm")
    import timm

    module = timm.create_model(name, pretrained=not state)
    # A fine-tuned checkpoint has its own number of classes.
    head = f"{module.pretrained_cfg.get('classifier')}.weight"
    sizes = [len(tensor) for key, tensor in (state or {}).items() if f".{key}".endswith(f".{head}")]
    if len(sizes) == 1 and sizes[0] != module.num_classes:
        module = timm.create_model(name, num_classes=sizes[0])
    return _described(module)


def _torchvision(name: str, state: State | None) -> Found:
    require_extra("hub", "torchvision")
    from torchvision import models

    build, trained = models.get_model_builder(name), models.get_model_weights(name).DEFAULT
    options = {"weights": None if state else trained}
    if "weights_backbone" in inspect.signature(build).parameters:
        options["weights_backbone"] = None
    if state and any("aux_classifier." in key for key in state):
        options["aux_loss"] = True
    crop = getattr(trained.transforms(), "crop_size", [224])
    frames = (16,) if ".video." in build.__module__ else ()
    return Found(build(**options), (1, 3, *frames, crop[0], crop[-1]))


def _hugging_face(name: str, state: State | None) -> Found:
    require_extra("hub", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
    if state:
        module = kind.from_config(config) if kind is transformers.AutoModel else kind(config)
    else:
        module, loading = kind.from_pretrained(name, output_loading_info=True)
        if missing := sorted(k for k in loading["missing_keys"] if "num_batches_tracked" not in k):
            raise InputError(f"hf:{name} has no weights for {', '.join(missing[:6])}")
    if module.main_input_name != "pixel_values":
        return Found(module)
    size = getattr(config, "image_size", None) or 224
    sides = (size, size) if isinstance(size, int) else tuple(size)
    return Found(module, (1, getattr(config, "num_channels", 3), *sides))


_HUBS: dict[str, Callable[[str, State | None], Found]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "hf": _hugging_face,
}
