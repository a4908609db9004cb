"""Models with trained weights from the Hugging Face hub."""

import numpy as np
import onnx
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download

from tests.nets import ops, run


@pytest.mark.hub
def test_trained_resnet18_exports_with_no_batch_norm(cli):
    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    cli("export", "timm:resnet18.a1_in1k", "-o", "r18.onnx")
    exported, model = (
        onnx.load("r18.onnx"),
        timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
    )
    assert "BatchNormalization" not in ops(exported)
    for batch in 1, 3:
        x = torch.randn(batch, 3, 224, 224, generator=torch.Generator().manual_seed(batch))
        want, (got,) = model(x).detach().numpy(), run(exported, {"x": x.numpy()})
        assert np.abs(got - want).max() <= 1e-4 * np.abs(want).max()
