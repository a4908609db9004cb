"""Open onnxruntime sessions on the provider that was asked for, and on no other."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import parser

from bnfold.arrays import Arrays
from bnfold.errors import (
    CannotRun,
    InputError,
    failing_with,
    first_line,
    require_extra,
)
from bnfold.onnx_model.telemetry import import_onnxruntime
from bnfold.options import CheckOptions
from bnfold.report.messages import Message, Note
from bnfold.runtime import nvidia, wheels
from bnfold.runtime.runner import Run, failure

try:
    ort = import_onnxruntime()
    from onnxruntime import InferenceSession
except ImportError as error:
    raise wheels.import_failure(error) from error

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
_CAN_COUNT_NODES = hasattr(InferenceSession, "get_provider_graph_assignment_info")
# A Conv, since CUDA starts without cuDNN and misses it only there.
_TRIAL_MODEL = """
    <ir_version: 8, opset_import: ["": 17]> trial (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) {
        w = Constant<value = float[1, 1, 1, 1] {2}>()
        y = Conv(x, w)
    }
"""
_NEEDS_A_DRIVER = "It needs a GPU with a driver for Vulkan (libvulkan.so.1), Metal or Direct3D 12"


@dataclass(frozen=True)
class Tuning:
    optimized: bool = False
    # As in a deployment, it holds on to memory, and has the shortcuts that would drown any
    # comparison: TF32, which keeps ten bits of a float32, and INT8 sums that may saturate.
    is_timed: bool = False
    has_exact_int8: bool = True
    threads: int = 0
    # Of a whole model, the provider must take some nodes.
    is_subgraph: bool = False
    # The optimizer may copy the weights into a layout that suits the CPU.
    reorders_weights: bool = True


@dataclass(frozen=True)
class SessionSettings:
    """What the user wants of every session."""

    # By the name of the provider that they are for.
    provider_options: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    custom_ops: Path | None = None

    @staticmethod
    def of(options: CheckOptions) -> "SessionSettings":
        """Raises InputError for one that onnxruntime does not take."""
        given = {
            key: str(int(value) if isinstance(value, bool) else value)
            for key, value in options.provider_options.items()
        }
        library = Path(options.custom_ops).absolute() if options.custom_ops else None
        if not (given or library):
            return SessionSettings()
        provider = resolve_provider(options.provider)
        settings = SessionSettings({provider: given}, library)
        try:
            _open_trial(provider, settings)
        except CannotRun as error:
            cause = _cause(error.__cause__ or error)
            raise InputError(f"{provider} does not take these options: {cause}") from error
        return settings


class LeftNode(NamedTuple):
    """One that another provider has taken."""

    provider: str
    op: str


def resolve_provider(name: str) -> str:
    """Turn `cuda` into `CUDAExecutionProvider`, if that is installed and starts."""
    short = _short(name)
    if short not in _installed():
        _register_plugin(short)
    if provider := _installed().get(short):
        if provider != CPU:
            _require_start(provider)
        return provider
    missing = (
        f"the provider {name} is not installed; this onnxruntime has {', '.join(_installed())}"
    )
    advice = wheels.how_to_install(short)
    raise InputError(f"{missing}. {advice}" if advice else missing)


def _installed() -> dict[str, str]:
    names = [*ort.get_available_providers(), *(device.ep_name for device in ort.get_ep_devices())]
    return {_short(name): name for name in names}


def _register_plugin(short: str) -> None:
    """A plugin provider is a package of this name, which knows where its library is."""
    package = f"onnxruntime_ep_{short}"
    if short == _short(WEBGPU):
        require_extra("webgpu", package, needs="Python 3.11")
    if package.isidentifier() and find_spec(package):
        _register(package)
        if short not in _installed():
            raise InputError(_with_advice(f"the provider {short} finds no device", short))


@cache
def _register(package: str) -> None:
    try:
        ort.register_execution_provider_library(package, import_module(package).get_library_path())
    except Exception as error:
        raise InputError(f"onnxruntime cannot load {package}: {_cause(error)}") from error


def _plugin_device(provider: str) -> Any:
    devices = (device for device in ort.get_ep_devices() if device.ep_name == provider)
    return next((device for device in devices if "library_path" in device.ep_metadata), None)


@cache
def _require_start(provider: str) -> None:
    """A model that cannot be at fault tells a missing device from a model that does not load."""
    if provider in (CUDA, TENSORRT):
        nvidia.load_libraries(ort)
    try:
        _open_trial(provider, SessionSettings())
    except CannotRun as error:
        message = f"onnxruntime could not start {provider}: {_cause(error.__cause__ or error)}"
        raise InputError(_with_advice(message, provider)) from error


def _open_trial(provider: str, settings: SessionSettings) -> None:
    trial = parser.parse_model(_TRIAL_MODEL).SerializeToString()
    session, _ = open_session(trial, None, provider, Tuning(is_subgraph=True), settings)
    with failing_with(failure):
        session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})


def _with_advice(message: str, provider: str) -> str:
    if provider in (CUDA, TENSORRT):
        built_for = getattr(ort, "cuda_version", "")
        return f"{message}. {nvidia.how_to_start(built_for, tensorrt=provider == TENSORRT)}"
    return f"{message}. {_NEEDS_A_DRIVER}" if _short(provider) == _short(WEBGPU) else message


def _cause(error: BaseException) -> str:
    """onnxruntime puts places in its source and C++ signatures ahead of the cause."""
    words = re.sub(r".*(\) | was false\. | : |\] )", "", str(error).strip().partition("\n")[0])
    return words.rstrip(". ") or first_line(error)


def caveats(provider: str, tuning: Tuning) -> list[Message]:
    """What a report has to say of any run on this provider."""
    notes = []
    device = _plugin_device(provider) if provider == WEBGPU else None
    if device and device.device.type == ort.OrtHardwareDeviceType.CPU:
        notes.append(Note.SOFTWARE_DRIVER(provider=provider))
    # TensorRT has no option against TF32, and CUDA's Conv falls back on it despite its option.
    may_use_tf32 = provider in (CUDA, TENSORRT) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    if may_use_tf32 and not tuning.is_timed:
        notes.append(Note.TF32(provider=provider))
    if provider != CPU and not _CAN_COUNT_NODES:
        notes.append(Note.UNCOUNTED_NODES(version=ort.__version__, provider=provider))
    if not tuning.reorders_weights:
        notes.append(Note.NO_LAYOUT_OPTIMIZER())
    return notes


def open_session(
    model: bytes, folder: Path | None, provider: str, tuning: Tuning, settings: SessionSettings
) -> tuple[Any, Counter[LeftNode]]:
    """A session, and the nodes that the provider left to others."""
    options = _session_options(folder, provider, tuning)
    if settings.custom_ops:
        try:
            options.register_custom_ops_library(str(settings.custom_ops))
        except Exception as error:
            raise InputError(f"{settings.custom_ops}: {_cause(error)}") from error
    with failing_with(failure):
        providers = _choose(provider, options, tuning, settings)
        # This fusion can kill the process. Runners refuse the graphs on which it is known to.
        skipped = [] if tuning.is_timed else ["MatmulTransposeFusion"]
        session = InferenceSession(
            model, options, providers, enable_fallback=0, disabled_optimizers=skipped
        )
    if session.get_providers()[0] != provider:
        raise CannotRun("it would run on the CPU instead")
    if provider == CPU or not _CAN_COUNT_NODES:
        return session, Counter()
    parts = session.get_provider_graph_assignment_info()
    if not tuning.is_subgraph and all(part.ep_name != provider for part in parts):
        raise InputError(f"{provider} takes none of the model's nodes: all would run elsewhere")
    others = (part for part in parts if part.ep_name != provider)
    return session, Counter(LeftNode(p.ep_name, n.op_type) for p in others for n in p.get_nodes())


def bound_run(session: Any, provider: str, settings: SessionSettings) -> Run:
    """For timing: an input is copied to the device once, and the outputs stay on NVIDIA's."""
    binding, bound = session.io_binding(), list[Arrays]()
    gpu = int(settings.provider_options.get(provider, {}).get("device_id", 0))
    for output in session.get_outputs():
        binding.bind_output(
            output.name, *(("cuda", gpu) if provider in (CUDA, TENSORRT) else ("cpu",))
        )

    def run(feed: Arrays) -> Arrays:
        try:
            if not bound or bound[0] is not feed:
                for name, x in feed.items():
                    binding.bind_cpu_input(name, x)
                bound[:] = [feed]
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        except Exception as error:
            raise failure(error) from error
        return {}

    return run


def _session_options(folder: Path | None, provider: str, tuning: Tuning) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = _optimization_level(tuning)
    options.log_severity_level = 4
    if provider == CPU and not tuning.is_timed:
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    if tuning.has_exact_int8 and not tuning.is_timed:
        # Without VNNI, the fast INT8 kernels of x86 saturate, as no model means them to.
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = tuning.threads
    # Sessions take turns: an idle one must not spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, os.fsencode(folder))
    if provider != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def _optimization_level(tuning: Tuning) -> Any:
    levels = ort.GraphOptimizationLevel
    if not tuning.optimized:
        return levels.ORT_DISABLE_ALL
    return levels.ORT_ENABLE_ALL if tuning.reorders_weights else levels.ORT_ENABLE_EXTENDED


def _choose(
    provider: str, options: Any, tuning: Tuning, users: SessionSettings
) -> list[Any] | None:
    """A built-in provider is listed for the session, and a plugin goes into its options."""
    cuda = {"use_tf32": str(int(tuning.is_timed))}
    settings = (cuda if provider == CUDA else {}) | dict(users.provider_options.get(provider, {}))
    if device := provider != CPU and _plugin_device(provider):
        options.add_provider_for_devices([device], settings)
        return None
    # As in a deployment, CUDA takes the nodes that TensorRT does not.
    if provider == TENSORRT:
        return [
            (provider, settings),
            (CUDA, cuda | {k: v for k, v in settings.items() if k == "device_id"}),
        ]
    return [(provider, settings)]


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")
