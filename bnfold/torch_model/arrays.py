"""Tensors to NumPy and back. NumPy has no bfloat16 of its own, so that goes as raw bits."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bnfold.arrays import agree


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A copy: the model may write to it."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))


def like(array: NDArray[Any], original: Tensor) -> Tensor:
    """New values with the device of a tensor, and its memory format if the ranks agree."""
    tensor = from_numpy(array).to(original.device)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if tensor.shape == original.shape and 0 not in original.stride():
        return torch.empty_like(original, dtype=tensor.dtype).copy_(tensor)
    if tensor.dim() == original.dim() in formats and original.stride(1) == 1 < original.stride(-1):
        return tensor.to(memory_format=formats[tensor.dim()])
    return tensor


def type_name(dtype: object) -> str:
    """`float32` for `torch.float32`, as NumPy has it."""
    return str(dtype).removeprefix("torch.")


def real_array(value: Any) -> NDArray[Any]:
    """A copy: a result may be a buffer that is about to be restored, or be changed in place."""
    tensor = torch.as_tensor(value)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return to_numpy(tensor.clone())


def all_agree(wanted: Sequence[Tensor], found: Sequence[Tensor]) -> bool:
    ours, theirs = (list(map(real_array, tensors)) for tensors in (wanted, found))
    return len(ours) == len(theirs) and all(map(agree, ours, theirs))
