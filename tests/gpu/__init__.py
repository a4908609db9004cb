"""Marks for the tests that need a GPU, or at least a provider that is made for one."""

import os
from contextlib import suppress

import onnxruntime as ort
import pytest
import torch

from bnfold import BnfoldError
from bnfold.runtime.providers import CUDA, resolve_provider


def find_provider():
    """One that is asked for by name has to start, so that a broken set-up cannot pass as skips."""
    if name := os.environ.get("BNFOLD_PROVIDER"):
        return resolve_provider(name)
    for name in ("cuda", "webgpu"):
        with suppress(BnfoldError):
            return resolve_provider(name)
    return None


PROVIDER = find_provider()
HAS_CUDA_PROVIDER = CUDA in ort.get_available_providers()
needs_cuda_provider = pytest.mark.skipif(PROVIDER != CUDA, reason="needs onnxruntime on CUDA")
on_a_provider = [pytest.mark.gpu, pytest.mark.skipif(not PROVIDER, reason="needs a GPU provider")]


def on_gpus(count):
    is_short = torch.cuda.device_count() < count
    return [pytest.mark.gpu, pytest.mark.skipif(is_short, reason=f"needs {count} CUDA device(s)")]
