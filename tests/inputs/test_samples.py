from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import bnfold
from bnfold.arrays import InputSpec
from bnfold.inputs.images import ImageFormat
from bnfold.inputs.samples import read_samples
from bnfold.options import parse_shape
from tests.nets import block, build

FLOAT = np.dtype(np.float32)
A, B = np.arange(6.0).reshape(2, 3), np.array([4, 5])
TWO = [InputSpec("a", FLOAT, ("n", 3)), InputSpec("b", np.dtype(np.int32), ("n",))]


@pytest.mark.parametrize(
    "text", ["1x3x8x9", "1,3,8,9", "[1, 3, 8, 9]", "(1, 3, 8, 9)", " 1X3X8X9 ", "1 3 8 9"]
)
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == (None, (1, 3, 8, 9), None)
    assert parse_shape(f"input:0={text}:int64") == ("input:0", (1, 3, 8, 9), "int64")


@pytest.mark.parametrize("text", ["", "1x-3", "1xNx8", "1x0", "1.5x2", "1xx2"])
def test_what_is_no_shape(text):
    with pytest.raises(bnfold.BnfoldError, match="is no shape"):
        parse_shape(text)


def test_shapes_in_the_api():
    for shape in (
        "5x4x8x8",
        (5, 4, 8, 8),
        np.array([5, 4, 8, 8]),
        {"x": [5, 4, 8, 8]},
        ["x=5x4x8x8"],
    ):
        assert bnfold.verify(block(), block(), shape=shape).inputs[0] == "signed noise 5x4x8x8"
    for shape, message in (
        ("z=1x4x8x8", "no input 'z'"),
        ("1x3x8x8", r"takes \?x4x8x8, not 1x3x8x8"),
    ):
        with pytest.raises(bnfold.BnfoldError, match=message):
            bnfold.verify(block(), block(), shape=shape)


def test_arrays_by_name_by_position_and_as_test_data(tmp_path):
    np.savez(tmp_path / "named.npz", b=B, a=A, labels=B)
    np.savez_compressed(tmp_path / "positional.npz", A.astype(">f8"), B)
    for number in 2, 10:
        (folder := tmp_path / "sets" / f"test_data_set_{number}").mkdir(parents=True)
        for index, array in enumerate((A, B)):
            onnx.save_tensor(numpy_helper.from_array(array), folder / f"input_{index}.pb")
    samples = read_samples([tmp_path, tmp_path / "sets", (A, B)], TWO, ImageFormat())
    assert [s.label for s in samples[:4]] == [
        "named.npz",
        "positional.npz",
        "test_data_set_2",
        "test_data_set_10",
    ]
    for sample in samples:
        np.testing.assert_equal(sample.read(), {"a": A, "b": B})
        assert [x.dtype for x in sample.read().values()] == [np.float32, np.int32]


def test_images_as_people_save_them(tmp_path):
    gray = np.full((4, 6), 51, np.uint8)
    Image.fromarray(gray).save(tmp_path / "gray.PNG")
    Image.fromarray(gray).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(gray.T.copy()).save(tmp_path / "turned.jpg", exif=exif, quality=100)
    for junk in "._gray.png", "Thumbs.db", "labels.txt":
        (tmp_path / junk).write_text("junk")
    spec = InputSpec("x", FLOAT, ("n", 3, "h", "w"))
    samples = read_samples(tmp_path, [spec], ImageFormat((0.1, 0.2, 0.3), (0.5,)))
    expected = np.broadcast_to(np.reshape([0.2, 0, -0.2], (3, 1, 1)), (4, 1, 3, 4, 6))
    np.testing.assert_allclose([sample.read()["x"] for sample in samples], expected, atol=1e-6)
    (last,) = read_samples(
        tmp_path / "gray.PNG", [InputSpec("x", np.dtype(np.uint8), (2, 8, 9, 3))], ImageFormat()
    )
    np.testing.assert_array_equal(last.read()["x"], np.full((2, 8, 9, 3), 51))


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("x.npy", lambda p: np.save(p, np.ones((1, 8, 8, 4))), "takes ?x4x8x8, not 1x8x8x4"),
        ("x.npz", lambda p: np.savez(p, image=A), "takes x, not image"),
        ("x.npy", lambda p: np.save(p, np.array([{}])), "no array file"),
        ("x.npy", Path.touch, "no array file"),
        ("x.png", Path.touch, "cannot identify"),
        ("x", Path.mkdir, "has no images"),
        ("x.npy", lambda p: None, "No such file"),
    ],
)
def test_bad_inputs_are_named(cli, name, write, cause):
    onnx.save(block(), "m.onnx")
    write(Path(name))
    message = cli("fold", "m.onnx", "--inputs", name, status=2).stderr
    assert message.startswith(f"error: {name}: ")
    assert cause in message
    assert not Path("m.folded.onnx").exists()


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pb"])
def test_any_damaged_byte_is_read_or_refused(tmp_path, suffix):
    path, x, refused = tmp_path / f"x{suffix}", np.ones(4, np.float32), []
    np.save(tmp_path / "x.npy", x)
    np.savez_compressed(tmp_path / "x.npz", x)
    onnx.save_tensor(numpy_helper.from_array(x), tmp_path / "x.pb")
    content = path.read_bytes()
    for index, byte in enumerate(content):
        path.write_bytes(content[:index] + bytes([byte ^ 65]) + content[index + 1 :])
        try:
            read_samples(path, [InputSpec("x", x.dtype, (4,))], ImageFormat())[0].read()
        except bnfold.BnfoldError as error:
            refused.append(str(error))
    assert {message.partition(": ")[0] for message in refused} == {str(path)}


def test_an_image_is_not_resized_past_the_limit(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    with pytest.raises(bnfold.BnfoldError, match="generates at most"):
        read_samples(tmp_path, [], ImageFormat(shape=(1, 3, 2**14, 2**14)))[0].read()


def test_an_image_is_resized_if_its_own_size_does_not_run(tmp_path):
    Image.effect_noise((101, 75), 50).save(tmp_path / "a.png")
    model = build(lambda n: n.SpaceToDepth(n.input("n", 3, "h", "w"), blocksize=2))
    assert bnfold.verify(model, model, tmp_path).inputs[0] == "a.png 1x3x224x224"


def test_a_folder_with_one_subfolder_for_each_class(tmp_path):
    for name in "cat/1.png", "dog/2.png", "dog/.hidden.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    assert [sample.label for sample in read_samples(tmp_path, [], ImageFormat())] == [
        "1.png",
        "2.png",
    ]


def test_deep_images_are_read_at_their_real_range(tmp_path):
    def read(name, value, dtype):
        Image.fromarray(np.full((4, 4), value, dtype)).save(tmp_path / name)
        return read_samples(tmp_path / name, [], ImageFormat())[0].read()["arr_0"]

    np.testing.assert_allclose(read("a.png", 100, np.uint16), 100 / 65535, rtol=1e-6)
    np.testing.assert_allclose(read("a.tif", 40000, np.int32), 40000 / 65535, rtol=1e-6)
    np.testing.assert_allclose(read("b.tif", 0.3, np.float32), 0.3, rtol=1e-6)
    with pytest.raises(bnfold.BnfoldError, match="not clear what is white"):
        read("c.tif", 812.5, np.float32)


def test_a_folder_is_read_to_any_depth(tmp_path):
    (tmp_path / "cat").mkdir()
    for name in "cat/1.png", "preview.png":
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "cat/kittens/up").parent.mkdir()
    (tmp_path / "cat/kittens/up").symlink_to(tmp_path)
    Image.new("RGB", (4, 4)).save(tmp_path / "cat/kittens/2.png")
    labels = [sample.label for sample in read_samples(tmp_path, [], ImageFormat())]
    assert labels == ["1.png", "2.png", "preview.png"]


@pytest.mark.parametrize("shape", [(3, 4), (3, 1, 4)])
def test_a_stack_is_one_sample_for_each_row_if_the_batch_is_one(shape, tmp_path):
    stack, specs = np.arange(12.0).reshape(shape), [InputSpec("x", np.dtype("f"), (1, 4))]
    np.save(tmp_path / "a.npy", stack)
    np.savez(tmp_path / "b.npz", x=stack)
    for given in stack, tmp_path / "a.npy", tmp_path / "b.npz":
        rows = [sample.read()["x"] for sample in read_samples(given, specs, ImageFormat())]
        np.testing.assert_array_equal(rows, stack.reshape(3, 1, 4))


def test_a_torch_file_is_named_as_one(tmp_path):
    (tmp_path / "x.pt").write_bytes(b"PK")
    for given in tmp_path, tmp_path / "x.pt":
        with pytest.raises(bnfold.BnfoldError, match="is a PyTorch file"):
            read_samples(given, [], ImageFormat())[0].read()


def test_a_mean_is_refused_for_an_input_of_bytes(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    with pytest.raises(bnfold.BnfoldError, match="would do nothing"):
        read_samples(tmp_path, [InputSpec("x", np.dtype(np.uint8), None)], ImageFormat((0.5,)))[
            0
        ].read()
