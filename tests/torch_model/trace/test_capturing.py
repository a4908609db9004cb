"""Wrappers, arguments, sizes, and code that cannot be traced."""

import re

import pytest
import torch
from torch import nn

import bnfold
from bnfold.torch_model.trace.capture import explain
from tests.modules import bn, conv, fold, image, trained
from tests.torch_model.examples import Rich, Scores, both_modes, of


@both_modes
@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, torch.compile, lambda m: nn.Sequential(torch.compile(m))]
)
def test_wrappers_are_removed(wrap, keep_class):
    model = trained(nn.Sequential(conv(), bn()))
    result = bnfold.fold(wrap(model), image(), keep_class=keep_class)
    assert [(x.name.removeprefix("0."), x.status) for x in result.report.layers] == [
        ("1", "folded")
    ]
    torch.testing.assert_close(result.model(image()), model(image()))


def test_distributed_data_parallel_is_removed(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(trained(nn.Sequential(conv(), bn())))
        assert type(bnfold.fold(wrapped, image(), keep_class=True).model) is nn.Sequential
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_in_train_mode_is_folded_as_in_eval_mode_and_left_alone():
    model = trained(nn.Sequential(conv(), bn(), nn.Dropout())).train()
    folded = bnfold.fold(model, image()).model
    assert all(layer.training for layer in model.modules())
    torch.testing.assert_close(folded(image()), model.eval()(image()))


def test_a_shape_that_was_not_captured_raises():
    model = trained(of(lambda m, x: m.bn(m.conv(x)) * (2 if x.shape[-1] % 2 else 3)))
    folded = fold(model).model
    for x in image(size=9), image()[0]:
        with pytest.raises(bnfold.BnfoldError, match="not captured"):
            folded(x)


def test_code_that_treats_a_batch_of_one_differently_is_traced_with_one():
    model = trained(of(lambda m, x: m.bn(m.conv(x)) + (5 if x.shape[0] == 1 else 0)))
    result = bnfold.fold(model, image(1))
    torch.testing.assert_close(result.model(image(1)), model(image(1)))
    assert "batch is fixed at 1" in result.report.warnings[0]


def test_keyword_integer_and_plain_arguments_and_nested_outputs():
    model = trained(Rich())
    example = {"x": image(), "ids": torch.tensor([2, 0]), "mask": image() > 1, "scale": 2}
    folded = bnfold.fold(model, example).model
    got, want = folded(*example.values(), unused=None), model(**example)
    assert (type(got), got.extra["tag"], got.extra["best"][1]) == (Scores, "a", None)
    torch.testing.assert_close(got.logits, want.logits)
    for change in {"scale": 3}, {"unused": image()}:
        with pytest.raises(bnfold.BnfoldError, match="was captured with"):
            folded(**example | change)


def branches_on_data(m, x):
    return m.conv(x) if x.sum() > 0 else x


def test_a_model_that_cannot_be_captured_points_at_the_users_line(capfd):
    (warning,) = bnfold.fold(trained(of(branches_on_data)), image()).report.warnings
    assert re.search(r"(?s)values in a tensor.*test_capturing.py:\d+: .*x.sum", warning)
    assert len(warning.splitlines()) == 2
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (None, "needs an example"),
        (torch.ones(2, 5, 8, 8), "fails on the example"),
        (object(), "is a object"),
    ],
)
def test_a_bad_example_is_named(example, message):
    with pytest.raises(bnfold.BnfoldError, match=message):
        bnfold.fold(nn.Sequential(conv(), bn()), example)


@pytest.mark.parametrize("blank", [torch.zeros, torch.ones])
def test_a_blank_integer_example_is_enough(blank):
    model = trained(nn.Sequential(nn.Embedding(5, 3), nn.Conv1d(6, 4, 1), nn.BatchNorm1d(4)))
    assert bnfold.fold(model, blank(1, 6, dtype=torch.long)).report.check


def test_a_random_model_keeps_a_dynamic_batch():
    model = trained(of(lambda m, x: m.bn(m.conv(x)) + torch.rand(1)))
    assert not bnfold.fold(model, image(1)).report.warnings


def test_a_module_without_values_says_so():
    for model in nn.LazyConv2d(4, 1), conv(device="meta"):
        with pytest.raises(bnfold.BnfoldError, match="weight has no values"):
            bnfold.fold(model, image())


@both_modes
def test_a_returned_size_follows_the_input(keep_class):
    model = trained(of(lambda m, x: (x.shape[2], m.bn(m.conv(x)))))
    assert bnfold.fold(model, image(1), keep_class=keep_class).model(image(3, 11))[0] == 11


def test_a_cause_names_files_without_their_folders():
    error = RuntimeError(r'at "/home/me/net.py":3, from C:\me\my-net.py, with a/b')
    assert explain(error) == 'at "net.py":3, from my-net.py, with a/b'
