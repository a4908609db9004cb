"""Load NVIDIA's libraries, and say what is wrong with an install that cannot use them."""

import ctypes
import sys
import threading
from contextlib import redirect_stdout
from importlib.metadata import distributions
from typing import Any

from bnfold.errors import MissingExtraError, first_line

_INSTALL = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
_SWAP = f"pip uninstall -y onnxruntime onnxruntime-gpu && {_INSTALL}"
_STDOUT = threading.Lock()


def load_libraries(onnxruntime: Any) -> None:
    """Those that pip installs are on no search path. Complaints must not mix with our JSON."""
    with _STDOUT, redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()


def how_to_install() -> str:
    if _has_gpu_wheel():
        return f"Installing onnxruntime has overwritten onnxruntime-gpu. To repair that: {_SWAP}"
    return f"It comes with onnxruntime-gpu. The two wheels overwrite each other, so swap: {_SWAP}"


def import_failure(error: ImportError) -> MissingExtraError:
    advice = "Run pip install onnxruntime"
    if _has_gpu_wheel():
        advice = (
            f"Removing onnxruntime also removes files of onnxruntime-gpu. To repair that: {_SWAP}"
        )
    return MissingExtraError(f"onnxruntime cannot be imported: {first_line(error)}. {advice}")


def how_to_start(built_for: str, *, tensorrt: bool) -> str:
    """`built_for` is the CUDA version of this onnxruntime, if it says."""
    needed, driver = built_for.partition(".")[0], _driver()
    if driver is None:
        return "No NVIDIA driver was found: install one, or start the container with --gpus all"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = divmod(version.value // 10, 100)
    if major < int(needed or 0):
        return (
            f"The driver supports CUDA {major}.{minor}, and this onnxruntime needs CUDA {needed}: "
            f"update the driver, or install an onnxruntime-gpu that was built for CUDA {major}"
        )
    if status := driver.cuInit(0):
        return (
            f"The driver finds no usable GPU (CUDA error {status}): "
            "look at nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    libraries = f"It needs the libraries of {f'CUDA {needed}'.strip()} and cuDNN: {_INSTALL}"
    return f"{libraries}; and TensorRT's, on the library path" if tensorrt else libraries


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _has_gpu_wheel() -> bool:
    return any(True for _ in distributions(name="onnxruntime-gpu"))
