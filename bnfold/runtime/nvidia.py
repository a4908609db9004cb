"""Load NVIDIA's libraries, and say what is missing where they do not start."""

import ctypes
import sys
import threading
from contextlib import redirect_stdout
from typing import Any

from bnfold.runtime.wheels import install_command

_STDOUT = threading.Lock()


def load_libraries(onnxruntime: Any) -> None:
    """Those that pip installs are on no search path. Complaints must not mix with our JSON."""
    with _STDOUT, redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()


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
    command = install_command("onnxruntime-gpu")
    libraries = f"It needs the libraries of {f'CUDA {needed}'.strip()} and cuDNN: {command}"
    return f"{libraries}; and TensorRT's, on the library path" if tensorrt else libraries


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
