"""Read weights as people save them, without running code from the file unless it is trusted."""

import argparse
import json
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnfold.errors import (
    BnfoldError,
    InputError,
    first_line,
    naming,
    require_extra,
    reraise_own_bug,
)
from bnfold.files import is_torchscript
from bnfold.report.messages import Refuse, some
from bnfold.torch_model.compat.internals import COMPILED_CHILD, module_versions
from bnfold.torch_model.compat.process import quietly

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
            return _unpack(path, start, trust)
        except BnfoldError:
            raise
        except Exception as error:
            reraise_own_bug(error)
            if isinstance(error, pickle.UnpicklingError) and not trust:
                raise InputError(
                    Refuse.NEEDS_TRUST(what="it holds pickled Python objects")
                ) from error
            raise InputError(f"it cannot be read: {first_line(error)}") from error


def _unpack(path: Path, start: bytes, trust: bool) -> Any:
    if start[8:9] == b"{":
        require_extra("torch", "safetensors")
        from safetensors import torch as safetensors

        return safetensors.load_file(path)
    if not start.startswith((b"PK", b"\x80")):
        raise InputError("it cannot be read: it is neither safetensors nor a torch checkpoint")
    if is_torchscript(path):
        if not trust:
            raise InputError(Refuse.NEEDS_TRUST(what="it is TorchScript"))
        with quietly(), path.open("rb") as stream:
            return torch.jit.load(stream, map_location="cpu")
    with torch.serialization.safe_globals(_plain_data()):
        return torch.load(path, map_location="cpu", weights_only=not trust)


def _plain_data() -> list[Any]:
    """Training scripts often store their arguments, and scores as NumPy's numbers or arrays."""
    makers: list[Any] = [x.__reduce__()[0] for x in (np.float64(0), np.zeros(0))]
    # NumPy 2 has moved them.
    names = [
        (x, f"numpy.{core}.multiarray.{x.__name__}") for x in makers for core in ("core", "_core")
    ]
    numbers = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"}
    return [argparse.Namespace, np.dtype, np.ndarray, *names, *numbers]


def _weights_in(folder: Path) -> Path:
    # macOS leaves a "._" file beside each file that it copies to a foreign disk.
    found = sorted(folder.glob("[!.]*.index.json")) or sorted(folder.glob("[!.]*.safetensors"))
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
        if _is_state(shard):
            state |= shard
    if missing := [key for key in files if key not in state]:
        raise InputError(f"its shards lack {_some(missing)}")
    return state


def choose(content: Any, key: str | None, path: Path, *, as_module: bool = False) -> Any:
    """One set of weights in a checkpoint, or a whole module."""
    sets = dict(_sets_in(content, "", _MAX_DEPTH))
    if as_module:
        sets = {name: found for name, found in sets.items() if isinstance(found, nn.Module)}
    if key is not None:
        return _named(sets, key, path, as_module)
    if as_module and not sets:
        raise InputError(Refuse.WEIGHTS_AS_MODEL(path=path))
    if not sets:
        keys = list(content) if isinstance(content, Mapping) else []
        raise InputError(f"{path}: it is not clear where the weights are among its keys {keys}")
    ranks = {name: [_rank(part) for part in name.split(".")] for name in sets}
    best, *others = sorted(sets, key=ranks.__getitem__)
    if others and ranks[others[0]] == ranks[best]:
        raise InputError(Refuse.WHICH_WEIGHTS(path=path, keys=list(sets)))
    if alike := [other for other in others if _are_alike(sets[best], sets[other])]:
        raise InputError(Refuse.OTHER_WEIGHTS(path=path, keys=", ".join([best, *alike])))
    return sets[best]


def _named(sets: dict[str, Any], key: str, path: Path, as_module: bool) -> Any:
    if key in sets:
        return sets[key]
    # Lightning and others keep two networks in one flat dict.
    for name, found in sets.items():
        if not as_module and (state := _under(found, key.removeprefix(f"{name}."))):
            return state
    raise InputError(f"{path} has no weights under {key}, only {list(sets)}")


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
    return _renamed(state, lambda key: None if key.rpartition(".")[2] == "n_averaged" else key)


def _renamed(state: State, rename: Callable[[str], str | None]) -> State:
    """None drops a key. The versions of the modules go along: MNASNet is built by its version."""
    found = OrderedDict((new, x) for key, x in state.items() if (new := rename(key)) is not None)
    versions = {
        new.rpartition(".")[0]: version
        for path, version in module_versions(state).items()
        if (new := rename(f"{path}.weight".removeprefix("."))) is not None
    }
    module_versions(found).update(versions)
    return found


def _without_prefix(state: State, prefix: str) -> State:
    return _renamed(state, lambda key: key.removeprefix(f"{prefix}."))


def _under(weights: Any, prefix: str) -> State:
    inside = _renamed(as_state(weights), lambda key: key if key.startswith(f"{prefix}.") else None)
    return _without_prefix(inside, prefix)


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
    bare = _renamed(
        state, lambda key: ".".join(part for part in key.split(".") if part not in _WRAPPER_PARTS)
    )
    unprefixed = [
        _without_prefix(version, prefix)
        for version in (state, bare)
        for prefix in dict.fromkeys(key.partition(".")[0] for key in version)
    ]
    state = max([state, bare, *unprefixed], key=lambda version: len(expected & version.keys()))
    if not module_versions(state) and expected <= state.keys():
        # safetensors records none, and weights with today's names are of today's version.
        module_versions(state).update(module_versions(module.state_dict()))
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except Exception as error:
        reraise_own_bug(error)
        causes = [line.strip() for line in str(error).splitlines()[1:]] or [first_line(error)]
        raise InputError(Refuse.OTHER_SIZES(path=path, causes=_some(causes))) from error
    # safetensors stores a tied weight under one of its names.
    tensors = module.state_dict(keep_vars=True)
    loaded = {id(tensors[key]) for key in expected - set(missing)}
    missing = [key for key in missing if id(tensors[key]) not in loaded]
    # thop leaves its counters in each module that it has profiled.
    unexpected = [
        k for k in unexpected if k.rpartition(".")[2] not in ("total_ops", "total_params")
    ]
    if missing:
        also = f"; unexpected keys {_some(unexpected)}" if unexpected else ""
        raise InputError(f"{path} does not fit the model: missing keys {_some(missing)}{also}")
    if unexpected:
        raise InputError(Refuse.EXTRA_WEIGHTS(path=path, keys=_some(unexpected)))


def _some(items: list[str]) -> str:
    return some(items, most=6)
