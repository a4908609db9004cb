"""Read weights as people save them, without running code from the file unless it is trusted."""

import argparse
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError, first_line, naming, require_extra
from bnfold.torch_model.internals import COMPILED_CHILD
from bnfold.torch_model.preparing import TORCHSCRIPT_ADVICE

NEEDS_TRUST = "opening it would run code from the file; pass --trust if you trust its source"
_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_WRAPPER_PARTS = ("module", COMPILED_CHILD)

State = dict[str, Tensor]


def read_file(path: Path, *, trust: bool) -> Any:
    with naming(path):
        with path.open("rb") as stream:
            start = stream.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise InputError("this is a Git LFS pointer; run `git lfs pull` to fetch the file")
        try:
            if start[8:9] == b"{":
                require_extra("torch", "safetensors")
                from safetensors.torch import load_file

                return load_file(path)
            if not start.startswith((b"PK", b"\x80")):
                raise ValueError("it is neither safetensors nor a torch checkpoint")
            if _is_torchscript(path):
                raise InputError(TORCHSCRIPT_ADVICE)
            # Training scripts often store their arguments, which are plain data.
            with torch.serialization.safe_globals([argparse.Namespace]):
                return torch.load(path, map_location="cpu", weights_only=not trust)
        except (InputError, ImportError) as error:
            raise InputError(first_line(error)) from error
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and not trust:
                raise InputError(f"it holds pickled Python objects: {NEEDS_TRUST}") from error
            raise InputError(f"it cannot be read: {first_line(error)}") from error


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def read_state(path: Path, *, trust: bool) -> State:
    content = read_file(path, trust=trust)
    while not _is_state(content):
        if isinstance(content, nn.Module):
            return content.state_dict()
        keys = list(content) if isinstance(content, Mapping) else []
        known = [key for key in _CONTAINERS if key in keys]
        nested = [key for key in known if isinstance(content[key], Mapping | nn.Module)]
        nested = nested or [key for key in keys if _is_state(content[key])]
        if not nested or (len(nested) > 1 and nested[0] not in _CONTAINERS):
            raise InputError(f"{path}: it is not clear where the weights are among its keys {keys}")
        content = content[nested[0]]
    return dict(content)


def _is_state(content: Any) -> bool:
    if not isinstance(content, Mapping) or not content:
        return False
    return all(isinstance(v, Tensor) or str(k).endswith("_extra_state") for k, v in content.items())


def load_state(module: nn.Module, state: State, path: Path) -> None:
    expected = set(module.state_dict())
    # Wrappers add their part at any depth, and Lightning puts the network under an attribute.
    bare = {
        ".".join(part for part in key.split(".") if part not in _WRAPPER_PARTS): tensor
        for key, tensor in state.items()
    }
    unprefixed = [
        {key.removeprefix(f"{prefix}."): tensor for key, tensor in version.items()}
        for version in (state, bare)
        for prefix in dict.fromkeys(key.partition(".")[0] for key in version)
    ]
    state = max([state, bare, *unprefixed], key=lambda version: len(expected & version.keys()))
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        causes = [line.strip() for line in str(error).splitlines()[1:]]
        raise InputError(f"{path} does not fit the model: {_some(causes)}") from error
    # safetensors stores a tied weight under one of its names.
    tensors = module.state_dict(keep_vars=True)
    loaded = {id(tensors[key]) for key in expected - set(missing)}
    missing = [key for key in missing if id(tensors[key]) not in loaded]
    problems = [
        f"{title} keys {_some(keys)}"
        for title, keys in (("missing", missing), ("unexpected", unexpected))
        if keys
    ]
    if problems:
        raise InputError(f"{path} does not fit the model: {'; '.join(problems)}")


def _some(items: list[str]) -> str:
    return ", ".join(items[:6]) + (f" and {len(items) - 6} more" if items[6:] else "")
