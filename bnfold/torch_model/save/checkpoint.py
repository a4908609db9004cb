"""A folded model as safetensors: its weights, and in the metadata what replaces each BN."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, fx, nn

from bnfold.errors import InputError, first_line, naming, reraise_own_bug
from bnfold.files import replacing
from bnfold.torch_model.compat.internals import OpOverload, unwrapped
from bnfold.torch_model.fold.class_writer import replacement_for
from bnfold.torch_model.seals import Pair, checked_methods, seal, sealed_pairs
from bnfold.torch_model.trace.copies import eval_copy
from bnfold.torch_model.write_back import Copy

FORMAT = 1
_KEY = "bnfold"
# Besides pointwise ones, these may follow a BN inside its module. A file can name no others.
_ALSO_HARMLESS = (
    "alias clone contiguous dropout feature_dropout gelu glu hardswish leaky_relu log_softmax mish "
    "relu6 softmax softplus"
)


def save_checkpoint(original: nn.Module, folded: nn.Module, path: Path) -> None:
    classes = _classes(original)
    replacements: dict[str, Any] = {}
    for name, module in folded.named_modules():
        is_inside = any(name.startswith(f"{other}.") for other in replacements)
        if not is_inside and type(module).__name__ != classes.get(name):
            replacements[name] = _describe(name, module)
    state = folded.state_dict()
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise InputError(f"cannot write {path}: safetensors cannot hold {others[0]}")
    # Tied weights are stored once for each name.
    tensors = {
        key: x.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, x in state.items()
    }
    described = {"format": FORMAT, "classes": classes, "stand_ins": replacements}
    if pairs := sealed_pairs(folded):
        described |= {"pairs": pairs, "methods": checked_methods(folded)}
    with replacing(path) as stream:
        stream.write(save(tensors, {"format": "pt", _KEY: json.dumps(described)}))


def load_checkpoint(model: nn.Module, path: Path) -> None:
    with naming(path):
        try:
            path.stat()
            with safe_open(path, "pt") as file:
                text, names = (file.metadata() or {}).get(_KEY), file.keys()
                state = {name: file.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise InputError(f"this is no safetensors file: {first_line(error)}") from error
        classes, replacements, pairs, methods = _read_metadata(text)
        _require_same_classes(_classes(unwrapped(model)), classes)
        # On a copy first, so that a failure leaves the caller's model as it was.
        trial = eval_copy(model)
        try:
            _apply(trial, replacements, state)
            seal(trial, pairs, methods)
        except (AttributeError, RuntimeError) as error:
            reraise_own_bug(error)
            causes = str(error).splitlines()[1:2] or [first_line(error)]
            raise InputError(f"it does not fit the model: {causes[0].strip()}") from error
    _apply(unwrapped(model), replacements, state)
    seal(unwrapped(model), pairs, methods)
    model.eval()


@dataclass(frozen=True)
class _Replacement:
    """What takes the place of one BN module."""

    copies: bool
    children: list[str]
    tail: fx.GraphModule | None


def _read_metadata(
    text: str | None,
) -> tuple[dict[str, str], dict[str, _Replacement], list[Pair], list[str]]:
    if not text:
        raise InputError("this is no folded checkpoint: load it with load_state_dict")
    # Nothing but the file's own JSON is handled here, so these errors are the file's.
    try:
        described = json.loads(text)
        if described["format"] > FORMAT:
            raise InputError(f"it has format {described['format']}, from a later release of bnfold")
        replacements = {
            name: _Replacement(
                copies=entry["copies"],
                children=list(map(str, entry["children"])),
                tail=_rebuild(entry["tail"]) if entry["tail"] else None,
            )
            for name, entry in described["stand_ins"].items()
        }
        pairs = [(str(first), str(second)) for first, second in described.get("pairs", ())]
        return (
            dict(described["classes"]),
            replacements,
            pairs,
            list(map(str, described.get("methods", ()))),
        )
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"its metadata is damaged: {error!r}") from error


def _classes(model: nn.Module) -> dict[str, str]:
    return {name: type(module).__name__ for name, module in model.named_modules()}


def _require_same_classes(found: dict[str, str], wanted: dict[str, str]) -> None:
    for name in wanted | found:
        # The outermost class may have been renamed, or subclassed for deployment.
        if name and found.get(name) != wanted.get(name):
            had, has = (classes.get(name, "nothing") for classes in (wanted, found))
            raise InputError(
                f"it is for a model with {had} at {name}, and this one has {has} there"
            )


def _describe(name: str, module: nn.Module) -> dict[str, Any]:
    children = dict(module.named_children())
    first, tail = children.pop("folded", module), None
    if isinstance(graph := children.get("act"), fx.GraphModule):
        nodes = list(graph.graph.nodes)
        tail = [
            [
                str(node.target),
                *fx.map_arg((node.args, node.kwargs), lambda n: {"result": nodes.index(n)}),
            ]
            for node in nodes[1:-1]
        ]
        try:
            _rebuild(json.loads(json.dumps(tail)))
        except (InputError, TypeError) as error:
            raise InputError(f"what is left of {name} cannot be stored: {error}") from error
    return {
        "copies": isinstance(first, Copy),
        "children": [] if tail else list(children),
        "tail": tail,
    }


def _rebuild(tail: list[Any]) -> fx.GraphModule:
    graph = fx.Graph()
    nodes = [graph.placeholder("x")]

    def operand(value: Any) -> Any:
        if isinstance(value, list):
            return [operand(item) for item in value]
        return nodes[value["result"]] if isinstance(value, dict) else value

    for target, args, kwargs in tail:
        name, _, overload = target.removeprefix("aten.").partition(".")
        op = getattr(getattr(torch.ops.aten, name, None), overload, None)
        is_harmless = name.removesuffix("_") in _ALSO_HARMLESS.split()
        if not isinstance(op, OpOverload) or not (is_harmless or torch.Tag.pointwise in op.tags):
            raise InputError(f"{target} is no activation")
        if not all(key.isidentifier() for key in kwargs):
            raise InputError(f"{target} has a damaged argument")
        keywords = {key: operand(value) for key, value in kwargs.items()}
        nodes.append(graph.call_function(op, tuple(operand(args)), keywords))
    graph.output(nodes[-1])
    return fx.GraphModule(nn.Module(), graph)


def _apply(
    model: nn.Module, replacements: dict[str, _Replacement], state: dict[str, Tensor]
) -> None:
    for name, new in replacements.items():
        old = model.get_submodule(name)
        rest = {child: old.get_submodule(child) for child in new.children}
        if new.tail:
            rest["act"] = copy.deepcopy(new.tail)
        model.set_submodule(name, replacement_for(old, rest, copies=new.copies))
    for name, layer in model.named_modules():
        if (bias := state.get(f"{name}.bias")) is not None and getattr(layer, "bias", True) is None:
            weight = layer.get_parameter("weight")
            layer.bias = nn.Parameter(weight.new_empty(bias.shape), weight.requires_grad)
    model.load_state_dict(state)
