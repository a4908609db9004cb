"""A bug in bnfold is not reported as a fault of the user's model, nor the other way round."""

import onnx
import pytest
import torch

import bnfold
from bnfold.errors import reraise_own_bug
from bnfold.exporter.torchscript.probing import _Probe
from bnfold.onnx_model.fold.reader import RULES
from bnfold.torch_model.calling import Nest
from tests import modules
from tests.nets import block


@pytest.mark.parametrize("bug", [TypeError, ValueError, IndexError])
def test_a_bug_in_a_rule_is_no_malformed_node(cli, monkeypatch, bug):
    def rule(op):
        raise bug("ours")

    monkeypatch.setitem(RULES, "Conv", rule)
    onnx.save(block(), "m.onnx")
    assert "this is a bug in bnfold" in cli("fold", "m.onnx", status=70).stderr


def test_a_bug_around_the_models_call_is_not_the_models(cli, monkeypatch):
    monkeypatch.setattr(Nest, "of", None)
    words = "fold tests.modules:network --shape 2x3x8x8"
    assert "this is a bug in bnfold" in cli(*words.split(), status=70).stderr


def test_an_error_in_the_model_is_the_models():
    with pytest.raises(bnfold.BnfoldError, match="no_such_thing"):
        bnfold.fold(modules.Custom(lambda m, x: x.no_such_thing), modules.image())


def test_what_torch_raises_under_a_function_mode_is_not_ours():
    with pytest.raises(RuntimeError) as caught, _Probe():
        torch.ones(2) + torch.ones(3)
    assert reraise_own_bug(caught.value) is None


def test_a_bug_in_a_function_mode_is_ours():
    probe = _Probe()
    probe._operations = None
    with pytest.raises(TypeError) as caught, probe:
        torch.ones(2)
    with pytest.raises(TypeError):
        reraise_own_bug(caught.value)
