"""Marks for the tests that need a GPU."""

import onnxruntime as ort
import pytest
import torch

from bnfold.verification.providers import CUDA

HAS_CUDA_PROVIDER = CUDA in ort.get_available_providers()
needs_cuda_provider = pytest.mark.skipif(not HAS_CUDA_PROVIDER, reason="needs onnxruntime-gpu")


def on_gpus(count):
    is_short = torch.cuda.device_count() < count
    return [pytest.mark.gpu, pytest.mark.skipif(is_short, reason=f"needs {count} CUDA device(s)")]
