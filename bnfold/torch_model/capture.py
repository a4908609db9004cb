"""Trace a module with torch.export, with as many dynamic dimensions as it allows."""

import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from bnfold.errors import InputError, first_line
from bnfold.torch_model.calling import Flat, Nest
from bnfold.torch_model.internals import conditions_so_far, guards_of
from bnfold.torch_model.preparing import repeatable

log = logging.getLogger(__name__)

# The dynamic axes of each input.
Axes = list[Sequence[int]]
# Plain convolutional networks stay under 3,000, and windowed attention goes far over.
_MAX_GUARD_CHARACTERS = 8000
# Factors and increments that cross the usual tests of a size: parity, multiples and thresholds.
_GROWTH = ((1, 1), (1, 2), (1, 4), (1, 8), (2, 0), (1, 16), (1, 32), (4, 0), (1, 64), (1, 128))


@dataclass
class Capture:
    flat: Flat
    program: ExportedProgram
    returns: Nest
    example: list[Tensor]
    # What was traced. A size of one would have been taken as fixed, so the batch may be doubled.
    traced: list[Tensor]
    # Raises AssertionError for shapes that the trace does not hold for.
    guards: Callable[..., None]

    @property
    def shapes(self) -> list[tuple[int | str, ...]]:
        inputs = self.program.graph.find_nodes(op="placeholder")[-len(self.example) :]
        return [tuple(map(dimension, node.meta["val"].shape)) for node in inputs]

    def untraced_shapes(self) -> list[list[tuple[int, ...]]]:
        """For each dynamic size, larger input shapes at which the model's code goes another way."""
        shapes, found = self.shapes, []
        symbols = (dim for shape in shapes for dim in shape if isinstance(dim, str))
        for symbol in dict.fromkeys(symbols):
            for factor, more in _GROWTH:
                grown = [
                    tuple(
                        n * factor + more if d == symbol else n
                        for d, n in zip(shape, x.shape, strict=True)
                    )
                    for shape, x in zip(shapes, self.traced, strict=True)
                ]
                try:
                    self.guards(*(torch.empty(shape, device="meta") for shape in grown))
                except AssertionError:
                    found.append(grown)
                    break
        return found

    def other_path_warnings(self) -> list[str]:
        return [
            f"the model's code goes another way for some sizes, such as "
            f"{'x'.join(map(str, first))}; check those that you use with verify"
            for first, *_ in self.untraced_shapes()[:1]
        ]

    def batch_warnings(self) -> list[str]:
        is_fixed = isinstance(next(iter(self.shapes[0]), None), int)
        return fixed_batch_warning(self.example) if is_fixed else []


def fixed_batch_warning(example: list[Tensor]) -> list[str]:
    batches = example[0].shape[:1]
    return [f"the batch is fixed at {n}, because the model's code depends on it" for n in batches]


def dimension(size: Any) -> int | str:
    """A number, or the expression that gives it at run time."""
    text = str(size)
    return int(text) if text.isdecimal() else text


def all_axes(tensors: Sequence[Tensor]) -> Axes:
    return [range(tensor.dim()) for tensor in tensors]


def batch_axes(tensors: Sequence[Tensor]) -> Axes:
    return [range(min(tensor.dim(), 1)) for tensor in tensors]


def no_axes(tensors: Sequence[Tensor]) -> Axes:
    return [() for _ in tensors]


def capture(flat: Flat, example: list[Tensor], choices: Sequence[Axes]) -> Capture:
    """Use the first choice of dynamic axes that gives a faithful trace."""
    log.info("Capturing the model")
    with torch.no_grad(), quietly():
        try:
            with repeatable(flat):
                returns, outputs = flat.run([tensor.clone() for tensor in example])
                expected = [output.clone() for output in outputs]
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the model fails on the example: {explain(error)}") from error
        failure: Exception | None = None
        for axes in choices:
            for traced in _examples_to_trace(example, axes):
                try:
                    with nullcontext() if axes is choices[-1] else _simple_sizes_only(flat):
                        return _trace(flat, returns, example, expected, traced, axes)
                except Exception as error:
                    failure = error
    assert failure
    raise InputError(f"the model cannot be captured: {explain(failure)}") from failure


@contextmanager
def _simple_sizes_only(flat: Flat) -> Iterator[None]:
    """Give up a trace whose conditions on the sizes pile up: torch can take hours to solve them."""
    lengths: list[int] = []

    def watch(module: nn.Module, args: tuple[Any, ...]) -> None:
        sizes: list[Any] = [size for x in args if isinstance(x, Tensor) for size in x.shape]
        if symbolic := [size for size in sizes if isinstance(size, torch.SymInt)]:
            guards = conditions_so_far(symbolic[0])
            lengths.extend(len(str(guard.expr)) for guard in guards[len(lengths) :])
            if sum(lengths) > _MAX_GUARD_CHARACTERS:
                raise InputError("its conditions on dynamic sizes are too intricate")

    hooks = [module.register_forward_pre_hook(watch) for module in flat.model.modules()]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _examples_to_trace(example: list[Tensor], axes: Axes) -> Iterator[list[Tensor]]:
    single = [i for i, tensor in enumerate(example) if 0 in axes[i] and len(tensor) == 1]
    # All inputs may share the batch, or the later ones may be broadcast over it.
    for doubled in [single, single[:1]] if single[1:] else [single]:
        yield [_doubled(x) if i in doubled else x.detach().clone() for i, x in enumerate(example)]


def _doubled(tensor: Tensor) -> Tensor:
    return torch.cat([tensor.detach()] * 2)


def _trace(
    flat: Flat,
    returns: Nest,
    example: list[Tensor],
    expected: list[Tensor],
    traced: list[Tensor],
    axes: Axes,
) -> Capture:
    dynamic = tuple(dict.fromkeys(chosen, Dim.AUTO) for chosen in axes)
    program = torch.export.export(flat, tuple(traced), dynamic_shapes=(dynamic,), strict=False)
    runnable = program.module()
    if any(a.shape != b.shape for a, b in zip(example, traced, strict=True)):
        # Code that treats a batch of one differently must be traced with a batch of one.
        with repeatable(runnable):
            results = list(runnable(*(tensor.clone() for tensor in example)))
            torch.testing.assert_close(results, expected, rtol=1e-2, atol=1e-2, equal_nan=True)
    guards = guards_of(runnable)
    assert guards
    return Capture(flat, program, returns, example, traced, guards)


def explain(error: BaseException) -> str:
    """The cause in one line, and the last line of the user's own code that led to it."""
    libraries = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line
        and not frame.filename.startswith((*libraries, "<"))
        and frame.name not in ("inner", "wrapper", "run_path", "_run_code", "_run_module_code")
    ]
    cause = first_line(error)
    if "data-dependent" in cause:
        cause = "its control flow depends on the values in a tensor"
    where = [f"\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:]]
    return cause + "".join(where)


@contextmanager
def quietly() -> Iterator[None]:
    """torch's tracers print graphs and advice about attempts that we recover from."""
    inner = [name for name in list(logging.root.manager.loggerDict) if name.startswith("torch.")]
    loggers = [logging.getLogger(name) for name in ("onnxscript", "onnx_ir", "torch", *inner)]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
