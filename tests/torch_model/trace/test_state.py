"""Modules that remember, modules whose parts are used on their own, and the process around them."""

import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnfold
from bnfold.torch_model.compat import process, tf32
from bnfold.torch_model.compat.process import quietly
from tests.modules import Custom, bn, conv, fold, image, trained
from tests.torch_model.examples import both_modes, of


def carrying(m, x):
    y = m.bn(m.conv(x)) + m.carry
    m.carry = y.mean((0, 2, 3), keepdim=True)
    return m.other(y.tanh())


def with_attribute(forward, **attributes):
    model = trained(of(forward))
    vars(model).update(attributes)
    return model


def assert_same_on_later_calls(model, folded):
    with torch.no_grad():
        for batch in 2, 3, 2:
            torch.testing.assert_close(folded(image(batch)), model(image(batch)))


def test_state_in_an_attribute_needs_the_class():
    model = with_attribute(carrying, carry=torch.zeros(1, 4, 1, 1))
    with pytest.raises(bnfold.BnfoldError, match="state in carry"):
        bnfold.fold(model, image(), verify=False)
    result = bnfold.fold(model, image(), keep_class=True)
    assert not result.report.warnings
    assert_same_on_later_calls(model, result.model)


@both_modes
def test_state_in_a_buffer_that_is_assigned(keep_class):
    model = trained(of(carrying))
    model.register_buffer("carry", torch.zeros(1, 4, 1, 1))
    assert_same_on_later_calls(model, bnfold.fold(model, image(), keep_class=keep_class).model)


def remembers_before_the_norm(m, x):
    y = m.conv(x)
    earlier = sum(m.seen[-1:])
    m.seen.append(y)
    return m.bn(y).tanh() + (earlier.mean() if len(m.seen) > 1 else 0)


def test_a_result_that_is_kept_as_state_is_not_changed():
    model = with_attribute(remembers_before_the_norm, seen=[])
    assert_same_on_later_calls(model, bnfold.fold(model, image(), keep_class=True).model)
    with pytest.raises(bnfold.NotEquivalentError, match=r"later call.*state in seen"):
        bnfold.fold(model, image(), keep_class=True, fold_all=True)


def test_an_export_refuses_state_by_name_and_verify_sees_it(tmp_path):
    model = with_attribute(carrying, carry=torch.zeros(1, 4, 1, 1))
    with pytest.raises(bnfold.BnfoldError, match="state in carry"):
        bnfold.export(model, image(), tmp_path / "m.onnx", verify=False)
    report = bnfold.export(model, image(), tmp_path / "m.onnx", guards=False)
    assert report.warnings == ("forward changes carry, which ONNX holds constant",)
    assert "state in carry" in bnfold.verify(model, tmp_path / "m.onnx", image()).reason


@pytest.mark.parametrize("start", [0, torch.zeros((), dtype=torch.long)], ids=["int", "tensor"])
@pytest.mark.parametrize(("period", "phase"), [(10, 0), (10, 7), (100, 0), (1000, 0), (1024, 1)])
def test_state_that_shows_now_and_then_is_found(start, period, phase):
    def forward(m, x):
        m.count += 1
        return m.bn(m.conv(x)) * (1 + ((m.count > 1) & (m.count % period == phase)))

    model = with_attribute(forward, count=start)
    with pytest.raises(bnfold.BnfoldError, match="state in count"):
        bnfold.export(model, image(), "unwritten.onnx")


def counting(m, x):
    m.count += 1
    return m.bn(m.conv(x)) + float(m.count[0] if isinstance(m.count, np.ndarray) else m.count > 9)


@pytest.mark.parametrize("start", [0, np.zeros(1)], ids=["late effect", "array"])
def test_a_counter_that_is_read_is_state(start):
    with pytest.raises(bnfold.BnfoldError, match="state in count"):
        bnfold.fold(with_attribute(counting, count=start), image())


def counts_and_stores(m, x):
    m.calls += 1
    m.last = m.bn(m.conv(x))
    return m.last.tanh()


@both_modes
def test_what_is_stored_and_never_read_is_no_state(keep_class):
    result = bnfold.fold(with_attribute(counts_and_stores, calls=0), image(), keep_class=keep_class)
    assert not result.report.warnings


def test_fold_all_names_the_modules_that_return_something_else():
    def warnings(**parts):
        model = Custom(lambda m, x: m.head(m.norm(m.body(x))), head=conv(kernel=1), **parts)
        return fold(trained(model), keep_class=True, fold_all=True).report.warnings

    assert "same: norm now" in warnings(body=nn.Sequential(conv(), nn.Tanh()), norm=bn())[0]
    assert "same: body now" in warnings(body=nn.Sequential(conv()), norm=bn())[0]
    assert not warnings(body=conv(), norm=bn())
    assert not warnings(body=nn.Sequential(conv(), bn()), norm=nn.ReLU())


@pytest.mark.parametrize("traced_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("wanted", [torch.contiguous_format, torch.channels_last])
def test_contiguous_copies_exactly_where_it_did(traced_format, wanted):
    def forward(m, x):
        y = m.bn(m.conv(x))
        return y.contiguous(memory_format=wanted).relu_() + y

    model = trained(of(forward))
    folded = bnfold.fold(model, image().contiguous(memory_format=traced_format)).model
    with torch.no_grad():
        for x in image(), image().contiguous(memory_format=torch.channels_last):
            torch.testing.assert_close(folded(x), model(x))


def unpooling(m, x):
    values, places = F.max_pool2d(m.bn(m.conv(x * 1e-4)), 2, return_indices=True)
    return m.other(F.max_unpool2d(values, places, 2))


@both_modes
def test_ties_in_max_unpool_are_no_difference(keep_class):
    assert bnfold.fold(trained(of(unpooling)), image(size=96), keep_class=keep_class).report.check


def best_boxes(m, x):
    y = m.bn(m.conv(x)).flatten(2)
    scores, places = (y[:, 0] * 1e-2 + 1).topk(300)
    return scores, m.other(x).flatten(2)[:, 1].gather(1, places), places


@pytest.mark.parametrize("forward", [unpooling, best_boxes])
def test_ties_do_not_stop_an_export(forward, tmp_path):
    assert bnfold.export(trained(of(forward)), image(size=96), tmp_path / "m.onnx").check


def test_tiny_scores_beside_large_boxes(tmp_path):
    def forward(m, x):
        y = m.bn(m.conv(x))
        return torch.cat([y * 32, (m.other(y) - m.prior).sigmoid()], 1).flatten(2)

    model = with_attribute(forward, prior=torch.full((4, 1, 1), 11.0))
    bnfold.export(model, image(), tmp_path / "m.onnx")
    model.prior[2] -= 2
    assert "channel 6" in bnfold.verify(model, tmp_path / "m.onnx", image()).reason


def test_a_device_out_of_memory_is_no_difference():
    def full(m, x):
        raise torch.OutOfMemoryError("CUDA out of memory")

    assert "memory" in bnfold.verify(nn.Tanh(), Custom(full), image()).reason
    assert bnfold.verify(nn.Tanh(), Custom(full), image()).verdict == "undecided"


def test_a_script_whose_path_makes_torch_drop_its_guards(tmp_path):
    (script := tmp_path / "executorch.py").write_text(
        "import bnfold, torch\n"
        "bnfold.fold(torch.nn.Conv2d(3, 4, 1), torch.ones(1, 3, 8, 8)).model(torch.ones(3, 8, 8))"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "not captured for the shape (3, 8, 8)" in done.stderr


def test_no_switch_is_set_out_of_turn(monkeypatch):
    in_turn, set_precision = [], tf32.set_precision

    def recorded(*arguments):
        in_turn.append(process._TURN._is_owned())
        set_precision(*arguments)

    monkeypatch.setattr(tf32, "set_precision", recorded)
    bnfold.fold(trained(nn.Sequential(conv(), bn())), image())
    assert set(in_turn) == {True}


def test_threads_take_turns_and_leave_every_setting_as_it_was():
    def settings():
        return sys.stderr, logging.getLogger("torch").level, torch.backends.cudnn.allow_tf32

    models, before = [trained(nn.Sequential(conv(), bn()), seed) for seed in range(4)], settings()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda model: bnfold.fold(model, image()), models))
    assert settings() == before
    for model, result in zip(models, results, strict=True):
        torch.testing.assert_close(result.model(image()), model(image()))


def test_a_float32_switch_that_followed_another_still_does(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    bnfold.fold(trained(nn.Sequential(conv(), bn())), image())
    assert torch.backends.mkldnn.conv.fp32_precision == "tf32"
    monkeypatch.undo()
    assert torch.backends.mkldnn.conv.fp32_precision == "none"


def test_other_threads_are_still_heard_during_a_trace(capsys):
    with quietly():
        print("ours", file=sys.stderr)
        thread = threading.Thread(target=lambda: print("theirs", file=sys.stderr))
        thread.start()
        thread.join()
    assert capsys.readouterr().err == "theirs\n"


def test_a_wrong_choice_of_boxes_is_no_tie(tmp_path):
    model = trained(of(best_boxes))
    bnfold.export(model, image(size=96), tmp_path / "m.onnx")
    model.other.weight.data[1] *= 1.01
    assert bnfold.verify(model, tmp_path / "m.onnx", image(size=96)).verdict == "different"
