"""The user's own inputs: arrays, ONNX test data, or images."""

from __future__ import annotations

import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from bnfold.arrays import Array, Arrays, InputSpec, format_shape, is_float
from bnfold.errors import InputError, first_line, naming, reraise_own_bug
from bnfold.inputs.images import ImageFormat, image_suffixes, read_image
from bnfold.options import InputOptions
from bnfold.report.messages import Refuse

_TORCH_SUFFIXES = (".pt", ".pth")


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
        return _rows("given input", given, specs) or [
            Sample.of("given input", _matched(given, specs))
        ]
    path = Path(given)
    if not path.is_dir():
        image_file = path if _is_image(path) else None
        whole = Sample(path.name, partial(_read_file, path, specs, images), image_file)
        return _rows_of_file(path, specs) or [whole]
    with naming(path):
        if tensors := _input_tensors(path):
            return [Sample(path.name, partial(_read_test_data, tensors, specs))]
        found = _samples_in(path)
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
        return any(map(_is_image, _samples_in(path)))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in image_suffixes()


def first_arrays(given: Any, images: ImageFormat) -> Arrays | tuple[Array, ...]:
    """The first sample as it is stored, for a model that does not declare its inputs."""
    feed = read_samples(given, [], images)[0].read()
    return tuple(feed.values()) if _is_positional(feed) else feed


def _entries(folder: Path) -> list[Path]:
    return sorted((p for p in folder.iterdir() if not p.name.startswith(".")), key=_by_number)


def _input_tensors(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if re.fullmatch(r"input_\d+\.pb", entry.name)]


def _samples_in(folder: Path) -> list[Path]:
    entries, suffixes = list(_walk(folder, set())), {".npy", ".npz"} | image_suffixes()
    if found := [entry for entry in entries if entry.is_dir() or entry.suffix.lower() in suffixes]:
        return found
    for entry in entries:
        if entry.suffix.lower() in _TORCH_SUFFIXES:
            raise InputError(Refuse.TORCH_SAMPLE(name=entry.name))
    raise InputError("this folder has no images, arrays or test_data_set_N folders")


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Its files and its folders of test data, at any depth. Links may lead in a circle."""
    seen.add(folder.resolve())
    entries = _entries(folder)
    # ONNX's model zoo has the same data beside them in another form.
    test_data = [e for e in entries if e.is_dir() and e.name.startswith("test_data_set_")]
    for entry in test_data or entries:
        if test_data or entry.is_file():
            yield entry
        elif entry.is_dir() and entry.resolve() not in seen:
            yield from _walk(entry, seen)


def _rows_of_file(path: Path, specs: list[InputSpec]) -> list[Sample]:
    if path.suffix.lower() in (".npy", ".npz") and any(map(_has_batch_of_one, specs)):
        # Reading it as a sample says what is wrong with it.
        with suppress(OSError, ValueError, EOFError, BadZipFile, zlib.error):
            loaded = np.load(path, mmap_mode="r", allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return _rows(path.name, loaded, specs)
            with loaded:
                return _rows(path.name, dict(loaded), specs)
    return []


def _rows(label: str, arrays: Any, specs: list[InputSpec]) -> list[Sample]:
    """Of a stack of samples for a model with a batch of one, with or without that axis in each."""
    if not specs or not all(map(_has_batch_of_one, specs)):
        return []
    with suppress(InputError):
        stacks = {name: np.asarray(x) for name, x in _by_name(arrays, specs).items()}
        counts = {x.shape[:1] for x in stacks.values()}
        if len(counts) == 1 and (count := counts.pop()) > (1,):

            def read(row: int) -> Arrays:
                one = (np.array(stacks[s.name][row], ndmin=len(s.shape or ())) for s in specs)
                return _matched(tuple(one), specs)

            read(0)
            return [Sample(f"{label}[{row}]", partial(read, row)) for row in range(count[0])]
    return []


def _has_batch_of_one(spec: InputSpec) -> bool:
    return (spec.shape or ())[:1] == (1,)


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
            elif path.suffix.lower() in _TORCH_SUFFIXES:
                raise InputError(Refuse.TORCH_SAMPLE(name="this"))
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
    if not specs:
        items = arrays if isinstance(arrays, tuple) else (arrays,)
        by_position = {f"arr_{index}": x for index, x in enumerate(items)}
        return dict(arrays) if isinstance(arrays, Mapping) else by_position
    named = _by_name(arrays, specs)
    return {spec.name: _converted(named[spec.name], spec) for spec in specs}


def _by_name(arrays: Any, specs: list[InputSpec]) -> dict[str, Any]:
    names = [spec.name for spec in specs]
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
    return {name: arrays[name] for name in names}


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
