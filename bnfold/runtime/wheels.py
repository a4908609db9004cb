"""onnxruntime's wheels for GPUs have the same files as the plain one, which bnfold depends on."""

from importlib.metadata import distributions

from bnfold.errors import MissingExtraError, first_line

_BY_PROVIDER = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
}


def install_command(wheel: str) -> str:
    return f"pip install '{wheel}[cuda,cudnn]'" if wheel.endswith("gpu") else f"pip install {wheel}"


def how_to_install(provider: str) -> str | None:
    if not (wheel := _BY_PROVIDER.get(provider)):
        return None
    if _is_installed(wheel):
        return f"Installing onnxruntime has overwritten {wheel}. To repair that: {_swap(wheel)}"
    return f"It comes with {wheel}. The two wheels overwrite each other, so swap: {_swap(wheel)}"


def import_failure(error: ImportError) -> MissingExtraError:
    advice = "Run pip install onnxruntime"
    if wheel := next(filter(_is_installed, _BY_PROVIDER.values()), None):
        advice = (
            f"Removing onnxruntime also removes files of {wheel}. To repair that: {_swap(wheel)}"
        )
    return MissingExtraError(f"onnxruntime cannot be imported: {first_line(error)}. {advice}")


def _swap(wheel: str) -> str:
    return f"pip uninstall -y onnxruntime {wheel} && {install_command(wheel)}"


def _is_installed(wheel: str) -> bool:
    return any(True for _ in distributions(name=wheel))
