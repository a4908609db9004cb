"""From an ONNX file as it came to the one that is deployed."""

from unittest.mock import Mock

import numpy as np
import onnx
import onnxslim
import pytest
from onnx import helper, numpy_helper

import bnfold
from models.graphs import run
from tests.nets import assert_same, block, build, needs_opencv_5, ops

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 3, 6, 8), "f")
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)


def classifier(batch="n", height="h", **settings):
    """As a converter leaves one."""

    def make(n):
        padded = n.Pad(n.input(batch, 3, height, 8), [0, 0, 1, 1] * 2)
        features = n.Relu(n.Identity(n.bn(n.conv(padded, 3, pad=False))), name="relu")
        pooled = n.GlobalAveragePool(n.Transpose(n.Transpose(features)))
        flat = n.Reshape(pooled, n.Concat(n.Gather(n.Shape(pooled), [0]), [-1], axis=0))
        return n.MatMul(flat, n.Transpose(n.weight(5, 4)))

    return build(make, **settings)


def features_of(model):
    return next(node.output[0] for node in model.graph.node if node.name == "relu")


def sizes(value):
    return [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]


def by_rows(model, x, batch=1, axis=0):
    rows = [run(model, {"x": x[[row] * batch]})[0] for row in range(len(x))]
    return np.concatenate([y.take([0], axis) for y in rows], axis)


@pytest.mark.parametrize("ir_version", [3, 8])
def test_simplify_removes_what_is_needless_and_keeps_the_interface(ir_version):
    model = classifier(ir_version=ir_version, opset=13)
    model.graph.input.append(helper.make_tensor_value_info("unused", 1, [2]))
    helper.set_model_props(model, {"classes": "5"})
    result = bnfold.fold(model, simplify=True).model
    assert not {"Pad", "Identity", "Transpose", "BatchNormalization"} & ops(result).keys()
    assert [v.name for v in result.graph.input] == ["x", "unused"]
    assert (result.graph.output, result.metadata_props) == (
        model.graph.output,
        model.metadata_props,
    )
    assert_same(model, result)
    assert {"Shape", "Transpose"} <= ops(bnfold.fold(model).model).keys()


def test_simplify_heeds_keep_and_leaves_an_input_that_has_a_default():
    model = block()
    bias = next(t for t in model.graph.initializer if t.name == model.graph.node[3].input[2])
    model.graph.input.append(helper.make_tensor_value_info(bias.name, 1, bias.dims))
    result = bnfold.fold(model, simplify=True, keep="bn1").model
    assert "bn1" in [node.name for node in result.graph.node]
    feed = {"x": RNG.standard_normal((1, 4, 8, 8), "f"), bias.name: np.float32([1, 2, 3, 4])}
    np.testing.assert_allclose(run(result, feed), run(model, feed), atol=1e-4)


@pytest.mark.parametrize(
    "count",
    [
        lambda n, x: n.Gather(n.Shape(x), [2]),
        lambda n, x: n.Gather(n.Shape(n.NonZero(n.Greater(x, np.float32(999)))), [1]),
        lambda n, x: n.Gather(n.Shape(n.Slice(x, [-99], [2**40], [2])), [2]),
    ],
    ids=["a size", "a count of values", "the size of a tail"],
)
def test_simplify_keeps_a_test_that_holds_for_one_rare_size(count):
    def make(n):
        x = n.input(1, 1, "h", 1)
        return n.Where(n.Equal(count(n, x), [77]), n.Neg(x), x)

    result = bnfold.fold(build(make), simplify=True)
    assert not result.report.warnings
    assert (run(result.model, {"x": np.full((1, 1, 77, 1), 1000, "f")})[0] == -1000).all()


def test_simplify_neither_stores_a_random_draw_nor_takes_two_for_one():
    def make(n):
        x = n.Identity(n.image())
        noisy = n.Add(n.Mul(x, n.RandomNormalLike(x)), n.RandomNormalLike(x))
        return n.Add(noisy, n.RandomUniform(shape=[4, 1, 1]))

    left = ops(bnfold.fold(build(make), simplify=True).model)
    assert (left["Identity"], left["RandomNormalLike"], left["RandomUniform"]) == (0, 2, 1)


def spoiled(model, **options):
    weight = max(model.graph.initializer, key=lambda tensor: tensor.ByteSize())
    weight.CopyFrom(numpy_helper.from_array(1.1 * numpy_helper.to_array(weight), weight.name))
    return model


@pytest.mark.parametrize(
    ("slim", "cause"), [(spoiled, "different"), (Mock(side_effect=KeyError), "onnxslim fails")]
)
def test_a_wrong_clean_up_gives_the_plain_fold_and_a_warning(slim, cause, monkeypatch):
    monkeypatch.setattr(onnxslim, "slim", slim)
    with pytest.warns(bnfold.BnfoldWarning, match=f"not simplified.*{cause}"):
        result = bnfold.fold(classifier(), simplify=True)
    assert result.model == bnfold.fold(classifier()).model


@pytest.mark.parametrize("given", [{"shape": "3x3x6x8"}, {"inputs": X}])
def test_sizes_are_fixed(given, tmp_path):
    result = bnfold.fold(model := classifier(), dynamic="none", **given)
    result.save(tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert (sizes(graph.input[0]), sizes(graph.output[0])) == ([3, 3, 6, 8], [3, 5])
    assert "Shape" not in ops(result.model)
    assert "inputs     x 3x3x6x8 float32" in str(result.report)
    np.testing.assert_allclose(run(result.model, {"x": X}), run(model, {"x": X}), atol=1e-4)


def upsampled_tokens(n):
    y = n.Resize(n.conv(n.input(1, 3, 6, 8), 3), "", "", [1, 4, 12, 16])
    rows = n.Relu(n.Reshape(n.Transpose(y, perm=[0, 2, 3, 1]), [192, 4]))
    return n.Transpose(n.Reshape(rows, [1, 192, 4]), perm=[1, 0, 2])


@pytest.mark.parametrize(
    ("model", "batch", "axis"),
    [
        (classifier(1, 6), 1, 0),
        (classifier(2), 2, 0),
        (build(upsampled_tokens), 1, 1),
    ],
    ids=["one", "two", "second axis"],
)
def test_a_batch_is_freed(model, batch, axis):
    result = bnfold.fold(model, dynamic="batch").model
    assert sizes(result.graph.input[0])[0] == sizes(result.graph.output[0])[axis] == "batch"
    np.testing.assert_allclose(run(result, {"x": X})[0], by_rows(model, X, batch, axis), atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"inputs": X[:1]}, {"inputs": X}])
@pytest.mark.parametrize(
    "mixed",
    [
        lambda n, x: n.Sub(x, n.ReduceMean(x)),
        lambda n, x: n.Gather(x, np.array(-1)),
        lambda n, x: n.Concat(x, n.weight(1, 1, 6, 8), axis=1),
    ],
    ids=["mean", "last row", "constant row"],
)
def test_a_batch_whose_rows_would_mix_is_not_freed(mixed, options):
    with pytest.raises(bnfold.BnfoldError, match="batch cannot be freed"):
        bnfold.fold(build(lambda n: mixed(n, n.input(1, 3, 6, 8))), dynamic="batch", **options)


def test_a_cut_drops_what_cannot_even_be_loaded():
    model = classifier()
    name, last = features_of(model), model.graph.node[-1]
    whole = onnx.ModelProto.FromString(model.SerializeToString())
    whole.graph.output.append(helper.make_empty_tensor_value_info(name))
    model.graph.input.append(helper.make_tensor_value_info("threshold", 1, [1]))
    model.opset_import.add(domain="custom", version=1)
    last.domain, last.input[1] = "custom", "threshold"
    result = bnfold.fold(model, outputs=name).model
    onnx.checker.check_model(result, full_check=True)
    assert ([v.name for v in result.graph.input], "MatMul" in ops(result)) == (["x"], False)
    np.testing.assert_allclose(run(result, {"x": X})[0], run(whole, {"x": X})[1], atol=1e-4)


@needs_opencv_5
def test_all_at_once(tmp_path):
    model = classifier(1, 6, opset=20, ir_version=10)
    options = {"raw_input": "uint8,nhwc,bgr", "mean": MEAN, "std": STD, "opset": 13}
    result = bnfold.fold(
        model, dynamic="batch", runtimes="opencv", save_test_data=tmp_path, **options
    )
    frames = RNG.integers(0, 256, (3, 6, 8, 3), "uint8")
    want = by_rows(
        model, ((frames[..., ::-1] / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype("f")
    )
    np.testing.assert_allclose(run(result.model, {"x": frames})[0], want, atol=1e-4)
    assert (result.model.opset_import[0].version, result.model.ir_version) == (13, 7)
    assert not {"Gather", "Mul"} & ops(result.model).keys()
    assert onnx.load_tensor(tmp_path / "test_data_set_0/input_0.pb").dims == [1, 6, 8, 3]
    half = bnfold.fold(model, dynamic="batch", dtype="float16", **options).model
    np.testing.assert_allclose(run(half, {"x": frames})[0], want, atol=0.03)


@pytest.mark.parametrize("frames", ["uint8", "float32"])
def test_real_inputs_reach_a_float16_file_as_its_frames(frames):
    x = (RNG.integers(0, 256, (2, 3, 6, 8)) / 255).astype("f")
    result = bnfold.fold(model := classifier(), x, raw_input=f"{frames},nhwc", dtype="float16")
    given = x.transpose(0, 2, 3, 1)
    given = np.round(given * 255).astype(frames) if frames == "uint8" else given
    assert result.report.check.inputs[0] == "given input 2x6x8x3"
    want = run(model, {"x": x})[0]
    np.testing.assert_allclose(run(result.model, {"x": given})[0], want, atol=0.03)


def test_a_batch_is_not_freed_in_a_model_that_does_not_run():
    model = build(lambda n: n.Reshape(n.Relu(n.input(1, "w")), [1, 7, 13]))
    with pytest.raises(bnfold.BnfoldError, match=r"does not run.*no usual size runs"):
        bnfold.fold(model, dynamic="batch", verify=False)


def test_wrong_preprocessing_is_caught(monkeypatch):
    monkeypatch.setattr("bnfold.onnx_model.deploy.preprocessing._reverse_channels", lambda *_: True)
    with pytest.raises(bnfold.NotEquivalentError):
        bnfold.fold(classifier(), raw_input="uint8,bgr")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": "none"}, r"needs a shape= for input x, which takes \?x3"),
        ({"dynamic": "none", "shape": ["1x3x6x8", "2x3x6x8"]}, "no second one"),
        ({"dynamic": "all"}, "none or batch"),
        ({"outputs": "relu"}, "did you mean relu_"),
        ({"opset": 5}, "cannot be written"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(bnfold.BnfoldError, match=message):
        bnfold.fold(classifier(), **options)


@pytest.mark.parametrize("laid_out", [False, True])
def test_a_shared_weight_is_not_copied_for_a_mul(laid_out):
    def make(n):
        x, bank = n.image(), n.constant(n.weight(4, 4, 3, 3))
        weights = [n.Reshape(bank, [4, 4, 3, 3]) if laid_out else bank for _ in range(2)]
        joined = n.Concat(n.Conv(x, weights[0]), n.Conv(n.Relu(x), weights[1]), axis=1)
        return n.Abs(n.Mul(joined, n.signed(8, 1, 1)))

    (layer,) = bnfold.fold(build(make)).report.arithmetic
    assert "would have to be copied" in layer.reason


def test_the_command_says_little_unless_asked(cli):
    onnx.save(block(), "m.onnx")
    short, long = (cli("fold", "m.onnx", *more).stdout for more in ([], ["-v"]))
    for words in "worst channel", "regions", "noise":
        assert (words in short, words in long) == (False, True)
    assert "largest error" in short
    assert cli("fold", "m.folded.onnx", "-o", "o.onnx").stdout == "nothing to fold; wrote o.onnx\n"
