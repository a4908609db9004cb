"""The user's own inputs: arrays, ONNX test data, or pictures."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from PIL import Image, ImageOps

from bnfold.errors import InputError, first_line, naming
from bnfold.inputs.signals import require_generable
from bnfold.runtime.runner import InputSpec, Tensor, Tensors, format_shape, is_float
from bnfold.verification.settings import Settings

_PICTURE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Sample:
    label: str
    feed: Tensors
    # The same picture in another shape, unless the user has chosen one.
    resized: Callable[[tuple[int, ...]], Tensors] | None = None


@dataclass(frozen=True)
class Pictures:
    """Pictures become `(value / 255 - mean) / std`, in the given shape or else the model's."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    shape: tuple[int, ...] | None = None


def pictures_for(settings: Settings, usual_shape: tuple[int, ...] | None = None) -> Pictures:
    shape = settings.shapes[0][1] if settings.shapes else usual_shape
    mean, std = (
        [own] if x is None else np.ravel(x).tolist()
        for x, own in ((settings.mean, 0), (settings.std, 1))
    )
    return Pictures(mean, std, shape)


def as_arrays(inputs: Any) -> Any:
    """Tensors as arrays, in the same containers."""
    if isinstance(inputs, Mapping):
        return {name: as_arrays(item) for name, item in inputs.items()}
    if isinstance(inputs, list | tuple):
        items = [as_arrays(item) for item in inputs]
        return items if isinstance(inputs, list) else tuple(items)
    if "torch" in sys.modules and isinstance(inputs, sys.modules["torch"].Tensor):
        from bnfold.torch_model.arrays import to_numpy

        return to_numpy(inputs)
    return inputs


def read_samples(given: Any, specs: list[InputSpec], pictures: Pictures) -> list[Sample]:
    """`given` is a path, an array, a tuple or a mapping of arrays, or a list of any of them."""
    if isinstance(given, list):
        samples = [sample for item in given for sample in read_samples(item, specs, pictures)]
        if not samples:
            raise InputError("the list of inputs is empty")
        return samples
    if not isinstance(given, str | os.PathLike):
        return [Sample("given input", _matched(given, specs))]
    path = Path(given)
    if not path.is_dir():
        return [_read_file(path, specs, pictures)]
    with naming(path):
        entries = sorted((p for p in path.iterdir() if not p.name.startswith(".")), key=_by_number)
        if tensors := [p for p in entries if re.fullmatch(r"input_\d+\.pb", p.name)]:
            return [Sample(path.name, _matched(_test_data(tensors, specs), specs))]
        usable = [p for p in entries if p.name.startswith("test_data_set_") and p.is_dir()]
        suffixes = {".npy", ".npz"} | _picture_suffixes()
        usable = usable or [p for p in entries if p.suffix.lower() in suffixes and p.is_file()]
        # A data set keeps one folder for each class.
        inner = (sorted(p.iterdir(), key=_by_number) for p in entries if p.is_dir())
        files = (p for each in inner for p in each if not p.name.startswith(".") and p.is_file())
        usable = usable or [p for p in files if p.suffix.lower() in suffixes]
        if not usable:
            raise InputError("this folder has no pictures, arrays or test_data_set_N folders")
    return read_samples(usable, specs, pictures)


def first_arrays(given: Any, pictures: Pictures) -> Tensors | tuple[Tensor, ...]:
    """The first sample as it is stored, for a model that does not declare its inputs."""
    feed = read_samples(given, [], pictures)[0].feed
    return tuple(feed.values()) if _is_positional(feed) else feed


def _is_positional(arrays: Mapping[str, Any]) -> bool:
    # np.savez names positional arrays so.
    return list(arrays) == [f"arr_{index}" for index in range(len(arrays))]


def _read_file(path: Path, specs: list[InputSpec], pictures: Pictures) -> Sample:
    is_picture = path.suffix.lower() in _picture_suffixes()
    with naming(path):
        try:
            if is_picture:
                arrays: Any = _picture(path, specs, pictures)
            elif path.suffix.lower() == ".pb":
                arrays = _test_data([path], specs)
            else:
                with path.open("rb") as stream:
                    loaded = np.load(stream, allow_pickle=False)
                    arrays = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except (InputError, OSError):
            raise
        except Exception as error:
            # Decoders fail in many ways. numpy takes any file that it does not know for a pickle.
            cause = first_line(error).partition(". ")[0]
            detail = "" if "contains pickled" in cause else f": {cause}"
            raise InputError(
                f"this is no array file or picture that can be read{detail}"
            ) from error
        sample = Sample(path.name, _matched(arrays, specs))

    def resized(shape: tuple[int, ...]) -> Tensors:
        return _read_file(path, specs, replace(pictures, shape=shape)).feed

    return replace(sample, resized=resized) if is_picture and not pictures.shape else sample


def _picture_suffixes() -> set[str]:
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}


def _by_number(path: Path) -> tuple[str, int]:
    number = re.search(r"\d+$", path.stem)
    return (path.stem[: number.start()], int(number[0])) if number else (path.name, 0)


def _test_data(files: list[Path], specs: list[InputSpec]) -> Tensors | tuple[Tensor, ...]:
    try:
        tensors = [onnx.load_tensor(file, format="protobuf") for file in files]
        if any(tensor.external_data for tensor in tensors):
            raise ValueError("its data is in another file")
        arrays = tuple(onnx.numpy_helper.to_array(tensor) for tensor in tensors)
    except (DecodeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"a .pb file holds no tensor: {first_line(error)}") from error
    named = {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
    return named if named.keys() == {spec.name for spec in specs} else arrays


def _picture(path: Path, specs: list[InputSpec], pictures: Pictures) -> Tensor:
    if len(specs) > 1:
        raise InputError(f"pictures suit a model with one input, and this one has {len(specs)}")
    (spec,) = specs or [InputSpec("picture", np.dtype(np.float32), None)]
    shape = pictures.shape or spec.shape or ("n", 3, "h", "w")
    if len(shape) != 4:
        raise InputError(f"input {spec.name} takes {spec.describe()}, which is no picture")
    is_last = shape[1] not in _PICTURE_MODES and shape[3] in _PICTURE_MODES
    channels, height, width = (shape[3], *shape[1:3]) if is_last else shape[1:]
    count = channels if isinstance(channels, int) else 3
    if count not in _PICTURE_MODES:
        raise InputError(f"input {spec.name} takes {spec.describe()}, which is no picture")
    if {len(pictures.mean), len(pictures.std)} - {1, count} or 0 in pictures.std:
        raise InputError(f"--mean and --std take one number or {count}, and --std no zero")
    with Image.open(path) as opened:
        picture = ImageOps.exif_transpose(opened)
    size = [
        n if isinstance(n, int) else own
        for n, own in zip((width, height), picture.size, strict=True)
    ]
    batch = shape[0] if isinstance(shape[0], int) else 1
    require_generable(spec.name, (batch, count, size[1], size[0]))
    values = _pixels(picture, count, (size[0], size[1]))
    if is_float(spec.dtype):
        values = (values - np.array(pictures.mean)) / np.array(pictures.std)
    else:
        values = np.round(values * (65535 if spec.dtype == np.uint16 else 255))
    values = values if is_last else values.transpose(2, 0, 1)
    return np.repeat(values[None], batch, axis=0)


def _pixels(picture: Image.Image, channels: int, size: tuple[int, int]) -> Tensor:
    """From 0 to 1, as HWC. Pillow's own conversion would clip deep pictures at 255."""
    if picture.mode[0] not in "IF":
        return (
            np.atleast_3d(np.asarray(picture.convert(_PICTURE_MODES[channels]).resize(size))) / 255
        )
    white = 1 if picture.mode == "F" else 65535
    values = np.asarray(picture, np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(
            f"its values run from {values.min():g} to {values.max():g} rather than from 0 to "
            f"{white}, so it is not clear what is white; pass it as a .npy array"
        )
    grey = np.clip(np.asarray(Image.fromarray(values / white).resize(size)), 0, 1)
    return np.stack([grey, grey, grey, np.ones_like(grey)][:channels], -1)


def _matched(arrays: Any, specs: list[InputSpec]) -> Tensors:
    names = [spec.name for spec in specs]
    if not specs:
        items = arrays if isinstance(arrays, tuple) else (arrays,)
        by_position = {f"arr_{index}": x for index, x in enumerate(items)}
        return dict(arrays) if isinstance(arrays, Mapping) else by_position
    if isinstance(arrays, Mapping) and not all(name in arrays for name in names):
        if not _is_positional(arrays):
            raise InputError(f"the model takes {', '.join(names)}, not {', '.join(arrays)}")
        arrays = tuple(arrays.values())
    if not isinstance(arrays, Mapping):
        arrays = arrays if isinstance(arrays, tuple) else (arrays,)
        if len(arrays) != len(names):
            raise InputError(
                f"the model takes one array for each of ({', '.join(names)}), not {len(arrays)}"
            )
        arrays = dict(zip(names, arrays, strict=True))
    return {spec.name: _converted(arrays[spec.name], spec) for spec in specs}


def _converted(given: Any, spec: InputSpec) -> Tensor:
    array = np.asarray(given)
    if not spec.admits(array.shape):
        raise InputError(
            f"input {spec.name} takes {spec.describe()}, not {format_shape(array.shape)}"
        )
    if spec.dtype == object:
        return array.astype(object)
    if not (is_float(array.dtype) or array.dtype.kind in "iub"):
        raise InputError(f"input {spec.name} takes {spec.dtype}, not {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype, order="C")
    if not is_float(spec.dtype) and (converted != array).any():
        raise InputError(f"input {spec.name} takes {spec.dtype}, which cannot hold these values")
    return converted
