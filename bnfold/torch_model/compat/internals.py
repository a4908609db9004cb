"""Every use of a name that torch keeps private. A new release of torch may need changes here."""

import inspect
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import SymInt, Tensor, nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.modules.batchnorm import _BatchNorm as TorchBatchNorm
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "TorchBatchNorm", "TorchDispatchMode", "pytree"]

# Where torch.compile keeps the module that it wraps.
COMPILED_CHILD = "_orig_mod"
# It returns the result and two empty tensors.
BATCH_NORM_IN_EVAL_MODE = torch.ops.aten._native_batch_norm_legit_no_training.default
_CUDNN_BATCH = "[0] <= 65535"
_CALL_MODULE = torch.fx.Tracer.call_module
_CALL_CODE = nn.Module._call_impl.__code__
_LIBRARIES = (torch.__path__[0] + os.sep, str(Path(__file__).parents[2]) + os.sep, "<frozen ")


def schema(operation: OpOverload) -> Any:
    return operation._schema


def slots(module: nn.Module, kind: str) -> dict[str, Any]:
    """The module's own "parameters", "buffers" or "modules", to read or to change."""
    held = getattr(module, f"_{kind}")
    # TorchScript keeps them in C++.
    return held if isinstance(held, dict) else dict(held.items())


def set_slots(module: nn.Module, kind: str, held: dict[str, Any]) -> None:
    vars(module)[f"_{kind}"] = held


def is_a_module_running() -> bool:
    """This thread has called one, or a method of one's own class, and that has not returned."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if code is _CALL_CODE:
            return True
        if code.co_argcount and is_models_own(code.co_filename):
            owner = frame.f_locals.get(name := code.co_varnames[0])
            # A user's `train(model)` only shares its name with one of torch's methods.
            own, torchs = (getattr(kind, code.co_name, None) for kind in (type(owner), nn.Module))
            if (name == "self" or own is not torchs) and isinstance(owner, nn.Module):
                return True
    return False


def is_models_own(file: str) -> bool:
    """Rather than torch's code, or bnfold's."""
    return not file.startswith(_LIBRARIES)


def module_versions(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a state dict records of each module, by its path, to read or to change."""
    return getattr(state, "__dict__", {}).setdefault("_metadata", {})


def load_own_state(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """As any module does, without what its base classes add."""
    nn.Module._load_from_state_dict(module, *args, **kwargs)


def is_plain_convolution(layer: nn.Module) -> bool:
    """It computes as torch's does, whatever its class."""
    kind: Any = type(layer)
    return any(
        kind.forward is base.forward and kind._conv_forward is base._conv_forward
        for base in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    )


def convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With the layer's own padding, strides and groups."""
    return layer._conv_forward(x, weight, bias)


def is_in_reentrant_checkpoint() -> bool:
    """A forward is being repeated for a backward, which takes nothing but tensors from it."""
    if torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1:
        return False
    # The other kind of checkpoint collects what is saved through hooks.
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers for parallelism and compilation."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = slots(module, "modules").get(COMPILED_CHILD)
    return module if compiled is None else unwrapped(compiled)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Each has hooks by a number that is unique in the process, and that a copy keeps."""
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return [getattr(module, f"_{kind}_hooks") for kind in kinds]


def hooks_of(module: nn.Module) -> list[Any]:
    return [hook for table in hook_tables(module) for hook in table.values()]


def require_type(graph: torch.fx.Graph, node: torch.fx.Node) -> None:
    """Have a graph raise if an input has another type than it was traced with."""
    first = next(other for other in graph.nodes if other.op != "placeholder")
    with graph.inserting_before(first):
        check = graph.call_function(
            torch.ops.aten._assert_tensor_metadata.default,
            (node,),
            {"dtype": node.meta["val"].dtype},
        )
    check.meta.update(val=None, nn_module_stack=first.meta.get("nn_module_stack", {}))


def forget_compilation(module: nn.Module) -> None:
    """Module.compile() leaves a function that stays bound to the original in a copy."""
    vars(module).pop("_compiled_call_impl", None)


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def version(tensor: Tensor) -> int:
    """It grows with every change in place."""
    return tensor._version


def export(
    module: nn.Module, args: Any, kwargs: Any, dynamic: Any, *, strict: bool = False
) -> ExportedProgram:
    """`torch.export`, with its conditions on sizes in a form that torch 2.9 can run too."""
    register_missing_shape_functions()
    with (
        mock.patch.object(torch.fx.Tracer, "call_module", _call_module),
        mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", _is_called_causal),
        free_recurrent_lengths(),
    ):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic, strict=strict)
    # Whether a kernel may index with 32 bits does not change what it computes.
    sources = [source for source in program._guards_code if str(2**31 - 1) not in source]
    if any(isinstance(x, Tensor) and x.is_cuda for x in pytree.tree_leaves((args, kwargs))):
        # Nor does whether cuDNN takes a BN.
        sources = [source for source in sources if not source.endswith(_CUDNN_BATCH)]
    for name, parameter in inspect.signature(module.forward).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            sources = [re.sub(rf"L\['{name}'\]\[(\d+)\]", rf"L['{name}_\1']", s) for s in sources]
        elif parameter.kind is parameter.VAR_KEYWORD:
            sources = [source.replace(f"L['{name}']", "L") for source in sources]
    program._guards_code = sources
    return program


@contextmanager
def free_recurrent_lengths() -> Iterator[None]:
    """torch finds the shapes of an LSTM or a GRU by unrolling it. Since 2.10 it has a loop too."""
    with ExitStack() as stack:
        with suppress(ImportError):
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


def _call_module(tracer: torch.fx.Tracer, *args: Any) -> Any:
    """torch leaves a call that raises on its stack, and fails if the model's code goes on."""
    depth = len(tracer.module_stack)
    try:
        return _CALL_MODULE(tracer, *args)
    finally:
        while len(tracer.module_stack) > depth:
            tracer.module_stack.popitem()


def _is_called_causal(mask: Tensor | None, is_causal: bool | None, size: object) -> bool:
    """torch reads a mask's values to choose a faster kernel. Applying it computes the same."""
    return is_causal is True


def recorded_conditions(program: ExportedProgram) -> list[str]:
    """What a trace of flat inputs assumed of their sizes, in terms of `shapes[input][axis]`."""
    place = r"L\['(?:\w+_(\d+)'|flat_args'\]\[(\d+))\]\.size\(\)"
    sources = (re.sub(place, r"shapes[\1\2]", source) for source in program._guards_code)
    # The others are about strides, which a graph of ATen operations does not depend on.
    return [source for source in sources if "L[" not in source]


def depends_on_values(error: BaseException) -> bool:
    """A trace has failed because Python needed a value of a tensor."""
    kinds = GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException
    return isinstance(error, kinds) or (
        error.__cause__ is not None and depends_on_values(error.__cause__)
    )


def get_precision(backend: str, operation: str) -> str:
    """A float32 switch. The public attributes do not reach every level of them."""
    return torch._C._get_fp32_precision_getter(backend, operation)


def set_precision(backend: str, operation: str, value: str) -> None:
    torch._C._set_fp32_precision_setter(backend, operation, value)


def conditions_so_far(size: SymInt) -> list[Any]:
    """What a trace has assumed of its sizes."""
    return getattr(size.node.shape_env, "guards", [])


def example_shape(traced: object) -> tuple[int | None, ...] | None:
    """What a traced tensor's sizes were for the example. It adds no condition to the trace."""
    if not isinstance(traced, Tensor):
        return None
    sizes: Any = traced.shape
    return tuple(size if isinstance(size, int) else size.node.hint for size in sizes)


def children_of(spec: Any) -> list[Any]:
    """Of a tree's spec. torch 2.10 has replaced the attribute with a method."""
    return spec.children() if hasattr(spec, "children") else spec.children_specs


def leaves_with_paths(tree: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Older releases of transformers register their outputs with torch, but not the keys."""

    def lacks_keys(node: Any) -> bool:
        rules = pytree.SUPPORTED_NODES.get(type(node))
        return bool(rules and not rules.flatten_with_keys_fn) and isinstance(node, Mapping)

    for path, leaf in pytree.tree_leaves_with_path(tree, is_leaf=lacks_keys):
        inner = leaves_with_paths(dict(leaf)) if lacks_keys(leaf) else [((), leaf)]
        yield from ((path + rest, value) for rest, value in inner)


def traced_operations(module: nn.Module, example: tuple[Tensor, ...]) -> list[object]:
    """What TorchScript's trace computes, in a form that is equal for equal graphs."""
    graph, _ = torch.jit._get_trace_graph(module, example, strict=False)
    torch._C._jit_pass_inline(graph)
    torch._C._jit_pass_dce(graph)
    places = {value.unique(): index for index, value in enumerate(graph.inputs())}
    operations: list[object] = []
    for node in (*graph.nodes(), graph.return_node()):
        constant = node.output().toIValue() if node.kind() == "prim::Constant" else None
        if isinstance(constant, Tensor):
            constant = constant.shape, constant.flatten().view(torch.uint8).cpu().numpy().tobytes()
        operands = [places[value.unique()] for value in node.inputs()]
        operations.append((node.kind(), repr(constant), operands))
        for value in node.outputs():
            places[value.unique()] = len(places)
    return operations


def traced_uses(tensor: Tensor) -> int:
    """How many nodes read it so far, while TorchScript traces."""
    return len(torch._C._get_value_trace(tensor).uses())  # type: ignore[attr-defined]


def torchscript_log_off() -> AbstractContextManager[object]:
    """When it fails it prints its whole graph, from C++."""
    return mock.patch.object(torch._C, "_jit_onnx_log", lambda *texts: None)


def source_of_node(node: object) -> str:
    """The stack of calls that made a node of either tracer's graph, as text."""
    if isinstance(node, torch.fx.Node):
        return node.meta.get("stack_trace") or ""
    return str(node.sourceRange()) if isinstance(node, torch._C.Node) else ""


@cache
def register_missing_shape_functions() -> torch.library.Library:
    """Without them, a trace through a fake quantizer cannot have any dynamic size."""
    library = torch.library.Library("aten", "IMPL")
    for name in (
        "fake_quantize_per_tensor_affine_cachemask",
        "fake_quantize_per_channel_affine_cachemask",
        "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    ):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
            library.impl(name, _values_and_mask, "Meta")
    return library


def _values_and_mask(x: Tensor, *settings: object) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
