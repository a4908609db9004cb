"""Open onnxruntime sessions on the provider that was asked for, and on no other."""

import os
import sys
import threading
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort

from bnfold.errors import InputError, first_line
from bnfold.verification.runner import failure

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
_SWAP = (
    "The two wheels overwrite each other, so swap them: "
    "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
)
_NVIDIA = ("cuda", "tensorrt")
_STDOUT = threading.Lock()


@dataclass(frozen=True)
class Tuning:
    optimized: bool = False
    # It keeps ten bits of a float32, which would drown any comparison.
    tf32: bool = False
    threads: int = 0
    # Memory is given back after each run, which costs a deployment time.
    frugal: bool = True
    # Of a whole model, the provider must take some nodes.
    is_part: bool = False


def resolve_provider(name: str) -> str:
    """Turn `cuda` into `CUDAExecutionProvider`, if that is installed."""
    installed = {_short(provider): provider for provider in ort.get_available_providers()}
    if _short(name) in installed:
        return installed[_short(name)]
    message = f"the provider {name} is not installed; this onnxruntime has {', '.join(installed)}"
    if _short(name) in _NVIDIA:
        message += f". It comes with onnxruntime-gpu. {_SWAP}"
    raise InputError(message)


def open_session(
    model: bytes, folder: Path | None, provider: str, tuning: Tuning
) -> tuple[Any, int]:
    """A session, and the number of nodes that the provider left to the CPU."""
    options = ort.SessionOptions()
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if tuning.optimized else levels.ORT_DISABLE_ALL
    )
    options.log_severity_level = 4
    if tuning.frugal and provider == CPU:
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.intra_op_num_threads = tuning.threads
    # Sessions run in turns: an idle one must not spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, os.fsencode(folder))
    if provider != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if _short(provider) in _NVIDIA:
        _load_nvidia_libraries()
    settings = {"use_tf32": str(int(tuning.tf32))} if provider == CUDA else {}
    try:
        session = ort.InferenceSession(model, options, [(provider, settings)], enable_fallback=0)
    except Exception as error:
        raise failure(error, first_line(error)) from error
    if session.get_providers()[0] != provider:
        raise InputError(
            f"onnxruntime could not start {provider} and would run on the CPU instead; "
            "check its driver and libraries" + (f". {_SWAP}" if provider == CUDA else "")
        )
    return session, 0 if provider == CPU or tuning.is_part else _nodes_on_cpu(session, provider)


@cache
def _load_nvidia_libraries() -> None:
    """Those that pip installs are on no search path. Complaints must not mix with our JSON."""
    with _STDOUT, redirect_stdout(sys.stderr):
        ort.preload_dlls()


def _nodes_on_cpu(session: Any, provider: str) -> int:
    counts: Counter[str] = Counter()
    for part in session.get_provider_graph_assignment_info():
        counts[part.ep_name] += len(part.get_nodes())
    if not counts[provider]:
        raise InputError(f"{provider} takes none of the model's nodes: all would run on the CPU")
    return counts[CPU]


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")
