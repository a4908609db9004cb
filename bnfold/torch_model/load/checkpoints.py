"""Read weights as people save them, without running code from the file unless it is trusted."""

import argparse
import json
import pickle
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError, first_line, naming, require_extra
from bnfold.torch_model.compat.internals import COMPILED_CHILD
from bnfold.torch_model.compat.process import quietly

NEEDS_TRUST = "opening it would run code from the file; pass --trust if you trust its source"
_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_WRAPPER_PARTS = ("module", COMPILED_CHILD)
_MAX_DEPTH = 4

State = dict[str, Tensor]


def read_file(path: Path, *, trust: bool) -> Any:
    with naming(path):
        if path.is_dir():
            return read_file(_weights_in(path), trust=trust)
        if path.suffix.lower() == ".json":
            return _read_shards(path, trust)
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
                if not trust:
                    raise InputError(f"it is TorchScript, so {NEEDS_TRUST}")
                with quietly(), path.open("rb") as stream:
                    return torch.jit.load(stream, map_location="cpu")
            # Training scripts often store their arguments, which are plain data.
            with torch.serialization.safe_globals([argparse.Namespace]):
                return torch.load(path, map_location="cpu", weights_only=not trust)
        except (InputError, ImportError) as error:
            raise InputError(first_line(error)) from error
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and not trust:
                raise InputError(f"it holds pickled Python objects: {NEEDS_TRUST}") from error
            raise InputError(f"it cannot be read: {first_line(error)}") from error


def _weights_in(folder: Path) -> Path:
    found = sorted(folder.glob("*.index.json")) or sorted(folder.glob("*.safetensors"))
    found = [path for path in found if "safetensors" in path.name] or found
    if len(found) != 1:
        raise InputError(
            "name a file in this folder, which has no single index or safetensors file"
        )
    return found[0]


def _read_shards(index: Path, trust: bool) -> State:
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError("this is no index of shards, with a weight_map") from error
    state: State = {}
    for name in dict.fromkeys(map(str, files.values())):
        if (
            Path(name).name != name
            or name.lower().endswith(".json")
            or index.with_name(name).is_dir()
        ):
            raise InputError(f"the shard {name!r} must be a file beside the index")
        shard = read_file(index.with_name(name), trust=trust)
        state |= shard if _is_state(shard) else {}
    if missing := [key for key in files if key not in state]:
        raise InputError(f"its shards lack {_some(missing)}")
    return state


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def choose(
    content: Any, key: str | None, path: Path, *, as_module: bool = False
) -> tuple[Any, list[str]]:
    """One set of weights in a checkpoint, or a whole module, and a warning if there are more."""
    sets = dict(_sets_in(content, "", _MAX_DEPTH))
    sets = {
        name: found for name, found in sets.items() if isinstance(found, nn.Module) or not as_module
    }
    if key is not None:
        # Lightning and others keep two networks in one flat dict.
        under = (
            _under(found, key.removeprefix(f"{name}."))
            for name, found in sets.items()
            if not as_module
        )
        if (found := sets[key] if key in sets else next(filter(None, under), None)) is None:
            raise InputError(f"{path} has no weights under {key}, only {list(sets)}")
        return found, []
    if as_module and not sets:
        raise InputError(
            f"{path} holds weights but no model: name the model, as in "
            f"FILE.py:FACTORY --weights {path}"
        )
    ranks = {name: [_rank(part) for part in name.split(".")] for name in sets}
    name = min(sets, key=ranks.__getitem__, default=None)
    others = [
        other
        for other in sets
        if name is not None and other != name and _are_alike(sets[name], sets[other])
    ]
    if name is None or any(ranks[other] == ranks[name] for other in sets if other != name):
        keys = list(sets or (content if isinstance(content, Mapping) else ()))
        advice = "; choose with --weights-key" * bool(sets)
        raise InputError(
            f"{path}: it is not clear where the weights are among its keys {keys}{advice}"
        )
    also = f"{name} was used, but {path} also holds {', '.join(others)}; --weights-key chooses"
    return sets[name], [also] if others else []


def _sets_in(content: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(content, nn.Module) or _is_state(content):
        yield name, content
    elif isinstance(content, Mapping) and depth:
        for key, item in content.items():
            # An optimizer keeps its tensors under numbers.
            if isinstance(key, str):
                yield from _sets_in(item, f"{name}.{key}".removeprefix("."), depth - 1)


def _rank(key: str) -> int:
    return _CONTAINERS.index(key) if key in _CONTAINERS else len(_CONTAINERS)


def as_state(weights: Any) -> State:
    state = weights.state_dict() if isinstance(weights, nn.Module) else weights
    # torch's AveragedModel counts its steps beside the weights.
    return {key: tensor for key, tensor in state.items() if key.rpartition(".")[2] != "n_averaged"}


def _under(weights: Any, prefix: str) -> State:
    state = as_state(weights)
    return {
        key.removeprefix(f"{prefix}."): x
        for key, x in state.items()
        if key.startswith(f"{prefix}.")
    }


def _are_alike(a: Any, b: Any) -> bool:
    """They could be weights of one model. An average may leave out the buffers."""
    ours, theirs = (
        Counter(x.shape for x in as_state(w).values() if isinstance(x, Tensor)) for w in (a, b)
    )
    return 4 * (ours & theirs).total() > ours.total()


def _is_state(content: Any) -> bool:
    if not isinstance(content, Mapping) or not content:
        return False
    return all(
        isinstance(k, str) and (isinstance(v, Tensor) or k.endswith("_extra_state"))
        for k, v in content.items()
    )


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
        advice = "; if it holds several networks, name one with --weights-key" * (not missing)
        raise InputError(f"{path} does not fit the model: {'; '.join(problems)}{advice}")


def _some(items: list[str]) -> str:
    return ", ".join(items[:6]) + (f" and {len(items) - 6} more" if items[6:] else "")
