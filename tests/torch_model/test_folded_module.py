"""How the module that a fold returns behaves."""

import copy
import io
import os
import pickle
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm.layers
import torch
from torch import nn

import bnfold
from bnfold.api.result import weight_ranges
from tests.modules import bn, conv, fold, image, needs_newer_torch, trained
from tests.onnx_model.files import python
from tests.torch_model.examples import Rich, WithTanh, both_modes, of


@both_modes
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_dtype_and_memory_format_are_the_originals(dtype, keep_class):
    model = trained(nn.Sequential(conv(), bn())).to(dtype, memory_format=torch.channels_last)
    result = fold(model, image().to(dtype), tolerance=0.1, keep_class=keep_class)
    weight, bias = sorted(result.model.parameters(), key=torch.numel, reverse=True)
    assert (weight.dtype, bias.dtype) == (dtype, dtype)
    assert weight.is_contiguous(memory_format=torch.channels_last)


def test_keep_class_gives_the_users_class_which_pickles():
    model = trained(
        nn.Sequential(conv(), bn(), conv(), timm.layers.BatchNormAct2d(4), conv(), WithTanh(4))
    )
    folded = fold(model, keep_class=True).model
    assert (type(folded), type(folded[1]), type(folded[3].act)) == (
        nn.Sequential,
        nn.Identity,
        nn.ReLU,
    )
    torch.save(folded, stream := io.BytesIO())
    reloaded = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    torch.testing.assert_close(reloaded(image()), model(image()))


@pytest.fixture(scope="module")
def pair():
    def forward(m, x):
        return m.bn(m.conv(x.to(m.bn.weight.dtype))) + torch.ones(
            x.shape[-1], dtype=x.dtype, device=x.device
        )

    model = trained(of(forward))
    return model, bnfold.fold(model, image(batch=1))


def test_batch_and_size_are_dynamic_from_a_batch_of_one(pair):
    model, result = pair
    for x in image(1), image(3, 11):
        torch.testing.assert_close(result.model(x), model(x))
    torch.testing.assert_close(result.model(x=image()), model(image()))


def test_the_result_behaves_like_a_module(pair):
    model, result = pair
    outer = copy.deepcopy(nn.Sequential(result.model)).train().eval().to(torch.double)
    outer.load_state_dict(outer.state_dict())
    torch.testing.assert_close(
        outer(image().double()), model(image()).double(), rtol=1e-4, atol=1e-4
    )
    assert outer.to("meta")(image().double().to("meta")).is_meta
    compiled = torch.compile(nn.Sequential(result.model), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(image()), model(image()))
    assert bnfold.fold(result.model, image()).report.layers == ()


def test_the_result_saves_as_pt2_and_as_onnx(pair, tmp_path):
    model, result = pair
    result.save(tmp_path / "m.pt2")
    loaded = torch.export.load(tmp_path / "m.pt2").module()
    for x in image(1), image(3, 11):
        torch.testing.assert_close(loaded(x), model(x))
    result.save(tmp_path / "m.onnx")
    assert bnfold.verify(model, tmp_path / "m.onnx")


def streaming(m, x):
    y = m.bn(m.conv(x)) + 0.5 * m.state
    m.state.copy_(y)
    return y


@both_modes
def test_state_that_forward_changes_is_handed_on_as_it_was(keep_class):
    model = trained(of(streaming))
    model.register_buffer("state", torch.zeros(2, 4, 8, 8))
    folded = bnfold.fold(model, image(), keep_class=keep_class).model
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(folded(image()), model(image()))


def test_a_folded_graph_pickles_and_traces(pair):
    model, result = pair
    reloaded = pickle.loads(pickle.dumps(result.model))
    assert reloaded.state_dict().keys() == result.model.state_dict().keys()
    torch.testing.assert_close(reloaded(image(3, 11)), model(image(3, 11)))
    torch.testing.assert_close(torch.jit.trace(result.model, image())(image(3)), model(image(3)))
    with pytest.raises(bnfold.BnfoldError, match="not captured"):
        reloaded(image()[0])


def test_a_pickle_with_a_dataclass_opens_in_a_new_process(tmp_path):
    example = {"x": image(), "ids": torch.tensor([2, 0]), "mask": image() > 1}
    torch.save((bnfold.fold(trained(Rich()), example).model, example), tmp_path / "m.pt")
    code = (
        "import sys, torch; m, x = torch.load(sys.argv[1], weights_only=False); print(type(m(**x)))"
    )
    assert "Scores" in python(code, tmp_path / "m.pt").stdout


@both_modes
def test_frozen_weights_stay_frozen_and_the_rest_can_be_trained(keep_class):
    model = trained(
        nn.Sequential(conv(), bn(), nn.Tanh(), conv(), bn(), bn(), nn.Tanh(), bn(), bn())
    )
    model[:2].requires_grad_(False)
    folded = fold(model, keep_class=keep_class).model
    folded(image()).sum().backward()
    graded = {name.split(".")[-2] for name, p in folded.named_parameters() if p.grad is not None}
    assert "3" in graded
    assert "0" not in graded


@both_modes
def test_attributes_that_cannot_be_copied_are_no_obstacle(keep_class, tmp_path):
    model = trained(nn.Sequential(conv(), bn()))
    with (tmp_path / "log").open("w") as log:
        model.helper = SimpleNamespace(lock=threading.Lock(), log=log, seen=[model(image())])
        fold(model, keep_class=keep_class)


def test_a_graph_does_not_say_that_it_trains():
    folded = fold(trained(nn.Sequential(conv(), bn(), nn.Dropout()))).model
    assert not any(module.training for module in nn.Sequential(folded).train()[0].modules())


@pytest.mark.parametrize("other", [torch.uint8, torch.float64])
def test_a_branch_on_the_type_raises_also_in_a_pt2(other, tmp_path):
    model = of(lambda m, x: m.bn(m.conv((x / 255 if x.dtype == other else x).float())))
    result = fold(trained(model))
    with pytest.raises(bnfold.BnfoldError, match=f"not {other}"):
        result.model(image().to(other))
    result.save(tmp_path / "m.pt2")
    loaded = torch.export.load(tmp_path / "m.pt2").module()
    torch.testing.assert_close(loaded(image()), result.model(image()))
    with pytest.raises(RuntimeError, match="dtype"):
        loaded(image().to(other))


def test_a_pt2_holds_neither_the_example_nor_a_local_path(tmp_path):
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.bn(m.conv(x)) * (2 if x.shape[-1] % 2 else 1)

    bnfold.fold(trained(of(forward)), x := image()).save(path := tmp_path / "m.pt2")
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    folders = [
        os.fsencode(Path(file).parent) for file in (bnfold.__file__, torch.__file__, __file__)
    ]
    assert [found for found in (x.numpy().tobytes()[:32], *folders) if found in content] == []
    with pytest.raises(Exception, match="% 2"):
        torch.export.load(path).module()(image(size=9))


def test_a_report_holds_no_local_path(tmp_path):
    model = trained(of(lambda m, x: m.bn(m.conv(x)) if x.max() < 100 else x))
    result = bnfold.fold(model, image())
    for report in result.report, result.save(tmp_path / "m.onnx"):
        assert "test_folded_module.py" in report.to_json()
        assert str(Path(__file__).parent) not in report.to_json()


def test_a_graph_keeps_plain_attributes_but_none_that_a_call_sets():
    def forward(m, x):
        m.last = m.bn(m.conv(x))
        return m.last

    model = trained(of(forward))
    model.config, model.stride, model.lock = {"mean": (0.5,)}, torch.ones(3), threading.Lock()
    model.last = torch.zeros(1)
    folded = pickle.loads(pickle.dumps(fold(model).model))
    assert (folded.config, folded.stride.tolist()) == (model.config, [1, 1, 1])
    assert not {"last", "lock", "function"} & vars(folded).keys()


def test_a_graph_follows_half_where_the_code_reads_a_type_and_a_value():
    model = of(lambda m, x: m.bn(m.conv(x)) + x.new_full((8,), m.stride[0], dtype=x.dtype))
    model.stride = torch.tensor([2.0])
    folded = fold(trained(model)).model.half()
    torch.testing.assert_close(folded(image().half()).float(), model(image()), rtol=0.02, atol=0.02)


@needs_newer_torch
def test_a_graph_takes_the_sizes_that_its_trace_is_right_for():
    def forward(m, x):
        y = m.bn(m.conv(x))[..., :20]
        return torch.nn.functional.max_pool2d(y if x.shape[0] < 5 else -y, 4).flatten(1)

    folded = bnfold.fold(model := trained(of(forward)), image(size=12)).model
    for x in image(1, 4), image(2, 21), image(4, 40):
        torch.testing.assert_close(folded(x), model(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(bnfold.BnfoldError, match="shape"):
        folded(image(5))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_pickled_graph_still_makes_its_tensors_at_run_time(layer):
    model = of(lambda m, x: m.rnn(m.bn(m.conv(x)).mean(1))[0] + torch.ones(3, dtype=x.dtype))
    model.rnn = layer(8, 3, batch_first=True)
    folded = fold(trained(model)).model
    for _ in range(2):
        folded = pickle.loads(pickle.dumps(copy.deepcopy(folded)))
    x = image(3).double()
    torch.testing.assert_close(folded.double()(x), model.double()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim.AUTO},)])
def test_an_exported_program_is_taken_with_its_own_example(dynamic, tmp_path):
    model = trained(nn.Sequential(conv(), bn()))
    program = torch.export.export(model, (image(),), dynamic_shapes=dynamic)
    assert [layer.status for layer in bnfold.fold(program).report.layers] == ["folded"]
    assert bnfold.export(program, None, tmp_path / "m.onnx").check
    assert bnfold.verify(program, tmp_path / "m.onnx")
    assert bnfold.verify(model, program)
    assert not bnfold.verify(trained(model, seed=1).append(nn.ReLU()), program)


@pytest.mark.parametrize("norm", ["spectral_norm", "weight_norm"])
def test_the_ranges_of_a_normalized_weight_outlive_its_nodes(norm):
    layer = getattr(nn.utils.parametrizations, norm)(conv())
    (found,) = weight_ranges(fold(trained(nn.Sequential(layer, bn()))))
    assert found.before[1] == pytest.approx(layer.weight.abs().max().item())
