"""A fold never runs the caller's own layers."""

import copy
import weakref
from functools import partial, wraps

import pytest
import torch
from torch import nn

import bnfold
from tests.modules import bn, conv, image, kept, trained


def in_a_closure(module):
    inner = module.forward
    return wraps(inner)(lambda x: inner(x))


WRAPPERS = {
    "closure": in_a_closure,
    "default": lambda module: lambda x, inner=module.forward: inner(x),
    "decorator": lambda module: torch.no_grad()(module.forward),
    "weak": lambda module: partial(
        lambda reference, x: nn.Sequential.forward(reference(), x), weakref.ref(module)
    ),
}


def training_model():
    return trained(nn.Sequential(nn.Sequential(conv(), bn()), nn.ReLU())).train()


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_forward_runs_the_copy(wrap):
    model = training_model()
    model[0].forward = wrap(model[0])
    before = copy.deepcopy(model.state_dict())
    result = bnfold.fold(model, image())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not kept(result)
    torch.testing.assert_close(result.model(image()), model.eval()(image()), rtol=1e-4, atol=1e-4)


def test_a_way_to_the_original_that_cannot_be_rebound_is_refused():
    model = training_model()
    registry = {"layers": list(model[0])}
    model[0].forward = lambda x: registry["layers"][1](registry["layers"][0](x))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(bnfold.BnfoldError, match=r"the original's 0\.0\.weight"):
        bnfold.fold(model, image())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
