"""The user's own inputs: arrays, ONNX test data, or images."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from bnfold.arrays import Array, Arrays, InputSpec, format_shape, is_float
from bnfold.errors import InputError, first_line, naming, reraise_own_bug
from bnfold.inputs.images import ImageFormat, image_suffixes, read_image
from bnfold.options import InputOptions
from bnfold.report.messages import Refuse


@dataclass(frozen=True)
class Sample:
    """It is read anew for each use, since a folder may hold more than fits in memory."""

    label: str
    read: Callable[[], Arrays]
    image_file: Path | None = None

    @staticmethod
    def of(label: str, feed: Arrays) -> Sample:
        return Sample(label, lambda: feed)


def as_arrays(inputs: Any) -> Any:
    """Arrays as arrays, in the same containers."""
    if isinstance(inputs, Mapping):
        return {name: as_arrays(item) for name, item in inputs.items()}
    if isinstance(inputs, list | tuple):
        items = [as_arrays(item) for item in inputs]
        return items if isinstance(inputs, list) else tuple(items)
    if "torch" in sys.modules and isinstance(inputs, sys.modules["torch"].Tensor):
        from bnfold.torch_model.arrays import to_numpy

        return to_numpy(inputs)
    return inputs


def read_samples(given: Any, specs: list[InputSpec], images: ImageFormat) -> list[Sample]:
    """`given` is a path, an array, a tuple or a mapping of arrays, or a list of any of them."""
    if isinstance(given, list):
        samples = [sample for item in given for sample in read_samples(item, specs, images)]
        if not samples:
            raise InputError("the list of inputs is empty")
        return samples
    if not isinstance(given, str | os.PathLike):
        return [Sample.of("given input", _matched(given, specs))]
    path = Path(given)
    if not path.is_dir():
        image_file = path if _is_image(path) else None
        return [Sample(path.name, partial(_read_file, path, specs, images), image_file)]
    with naming(path):
        entries = _entries(path)
        if tensors := [entry for entry in entries if re.fullmatch(r"input_\d+\.pb", entry.name)]:
            return [Sample(path.name, partial(_read_test_data, tensors, specs))]
        found = _samples_among(entries)
    return read_samples(found, specs, images)


def require_use_of_normalization(options: InputOptions) -> None:
    if options.normalizes and not _has_images(options.samples):
        raise InputError(Refuse.IDLE_NORMALIZATION())


def _has_images(given: Any) -> bool:
    if isinstance(given, list):
        return any(map(_has_images, given))
    if not isinstance(given, str | os.PathLike):
        return False
    path = Path(given)
    if not path.is_dir():
        return _is_image(path)
    with naming(path):
        return any(map(_is_image, _samples_among(_entries(path))))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in image_suffixes()


def first_arrays(given: Any, images: ImageFormat) -> Arrays | tuple[Array, ...]:
    """The first sample as it is stored, for a model that does not declare its inputs."""
    feed = read_samples(given, [], images)[0].read()
    return tuple(feed.values()) if _is_positional(feed) else feed


def _entries(folder: Path) -> list[Path]:
    return sorted((p for p in folder.iterdir() if not p.name.startswith(".")), key=_by_number)


def _samples_among(entries: list[Path]) -> list[Path]:
    folders = [entry for entry in entries if entry.is_dir()]
    if test_data := [folder for folder in folders if folder.name.startswith("test_data_set_")]:
        return test_data
    files = _sample_files(entries)
    # A data set keeps one folder for each class.
    deeper = _sample_files([entry for folder in folders for entry in _entries(folder)])
    if files and deeper:
        raise InputError(
            Refuse.FILES_BESIDE_FOLDERS(file=files[0].name, folder=deeper[0].parent.name)
        )
    if files or deeper:
        return files or deeper
    raise InputError("this folder has no images, arrays or test_data_set_N folders")


def _sample_files(entries: list[Path]) -> list[Path]:
    suffixes = {".npy", ".npz"} | image_suffixes()
    return [entry for entry in entries if entry.suffix.lower() in suffixes and entry.is_file()]


def _is_positional(arrays: Mapping[str, Any]) -> bool:
    # np.savez names positional arrays so.
    return list(arrays) == [f"arr_{index}" for index in range(len(arrays))]


def _read_test_data(files: list[Path], specs: list[InputSpec]) -> Arrays:
    with naming(files[0].parent):
        return _matched(_test_data(files, specs), specs)


def _read_file(path: Path, specs: list[InputSpec], images: ImageFormat) -> Arrays:
    with naming(path):
        try:
            if _is_image(path):
                arrays: Any = read_image(path, specs, images)
            elif path.suffix.lower() == ".pb":
                arrays = _test_data([path], specs)
            else:
                with path.open("rb") as stream:
                    loaded = np.load(stream, allow_pickle=False)
                    arrays = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except (InputError, OSError):
            raise
        except Exception as error:
            reraise_own_bug(error)
            # Decoders fail in many ways. numpy takes any file that it does not know for a pickle.
            cause = first_line(error).partition(". ")[0]
            detail = "" if "contains pickled" in cause else f": {cause}"
            raise InputError(f"this is no array file or image that can be read{detail}") from error
        return _matched(arrays, specs)


def _by_number(path: Path) -> tuple[str, int]:
    number = re.search(r"\d+$", path.stem)
    return (path.stem[: number.start()], int(number[0])) if number else (path.name, 0)


def _test_data(files: list[Path], specs: list[InputSpec]) -> Arrays | tuple[Array, ...]:
    try:
        tensors = [onnx.load_tensor(file, format="protobuf") for file in files]
        if any(tensor.external_data for tensor in tensors):
            raise ValueError("its data is in another file")
        arrays = tuple(onnx.numpy_helper.to_array(tensor) for tensor in tensors)
    except (DecodeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"a .pb file holds no tensor: {first_line(error)}") from error
    named = {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
    return named if named.keys() == {spec.name for spec in specs} else arrays


def _matched(arrays: Any, specs: list[InputSpec]) -> Arrays:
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


def _converted(given: Any, spec: InputSpec) -> Array:
    array = np.asarray(given)
    if array.dtype.kind == "c" and is_float(spec.dtype):
        array = np.stack([array.real, array.imag], -1)
    if not spec.admits(array.shape):
        raise InputError(
            f"input {spec.name} takes {spec.describe()}, not {format_shape(array.shape)}"
        )
    if spec.dtype == object:
        return array.astype(object)
    if not (is_float(array.dtype) or array.dtype.kind in "iubc"):
        raise InputError(f"input {spec.name} takes {spec.dtype}, not {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype, order="C")
    if spec.dtype.kind in "iub" and (converted != array).any():
        raise InputError(f"input {spec.name} takes {spec.dtype}, which cannot hold these values")
    return converted
