"""A few of the check's inputs with the original's outputs, as ONNX's `test_data_set_N`."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from google.protobuf.message import DecodeError
from onnx import ValueInfoProto, helper, numpy_helper

from bnfold.arrays import Arrays, shapes_of
from bnfold.errors import CannotRun, InputError, os_errors_as
from bnfold.inputs.plan import Case, each_that_runs, first_that_runs
from bnfold.inputs.signals import USUAL_SIGNALS
from bnfold.onnx_model.model import OnnxModel
from bnfold.report.messages import Refuse
from bnfold.runtime.onnx_draws import has_draws
from bnfold.verification.comparison import Comparison

_SETS = 3
_MARK = "written by bnfold"


def require_own_folder(folder: Path) -> None:
    """Fail before the work starts."""
    with os_errors_as(f"cannot write {folder}"):
        if not folder.is_dir() and (folder.exists() or not folder.parent.is_dir()):
            raise OSError("it is no folder, or the folder above it does not exist")
        for entry in folder.glob("test_data_set_*"):
            if entry.is_symlink() or not entry.is_dir() or not all(map(_is_own, entry.iterdir())):
                raise InputError(Refuse.FOREIGN_TEST_DATA(path=entry))


def _is_own(file: Path) -> bool:
    with suppress(DecodeError):
        is_tensor = re.fullmatch(r"(in|out)put_\d+\.pb", file.name)
        return bool(is_tensor) and onnx.load_tensor(file).doc_string == _MARK
    return False


def _data_sets(whole: Comparison) -> list[tuple[Arrays, Arrays]]:
    """The user's inputs or the example first, and generated ones if the user has given none."""
    plan, found = whole.cases, list[tuple[Arrays, Arrays]]()

    def add(case: Case) -> None:
        feed = whole.candidate.nearest(case.feed)
        whole.candidate.open()(feed)
        found.append((whole.candidate.graph_feed(feed), whole.reference.open()(feed)))

    ran = list(each_that_runs(islice(plan.requested(), _SETS), add))
    if ran and not plan.samples:
        for signal in USUAL_SIGNALS[1 : 1 + _SETS - len(ran)]:
            with suppress(CannotRun):
                first_that_runs(plan.generated(signal, [shapes_of(ran[0].feed)]), add)
    return found


def write_data_sets(folder: Path, whole: Comparison, file: OnnxModel) -> None:
    """In the order and in the types of the file's inputs and outputs."""
    if has_draws(file.proto) or not (sets := _data_sets(whole)):
        raise InputError(Refuse.NO_TEST_DATA())
    require_own_folder(folder)
    with os_errors_as(f"cannot write {folder}"):
        folder.mkdir(exist_ok=True)
        # The earlier sets go only once all new ones are written.
        with TemporaryDirectory(".tmp", ".bnfold-", folder) as scratch:
            places = [Path(scratch, f"test_data_set_{number}") for number in range(len(sets))]
            for place, (inputs, outputs) in zip(places, sets, strict=True):
                place.mkdir()
                _write_tensors(place, "input", file.proto.graph.input, inputs)
                _write_tensors(place, "output", file.proto.graph.output, outputs)
            for old in folder.glob("test_data_set_*"):
                shutil.rmtree(old)
            for place in places:
                place.rename(folder / place.name)


def _write_tensors(
    place: Path, kind: str, values: Iterable[ValueInfoProto], arrays: Arrays
) -> None:
    for index, value in enumerate(v for v in values if v.name in arrays):
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        tensor = numpy_helper.from_array(arrays[value.name].astype(dtype), value.name)
        tensor.doc_string = _MARK
        (place / f"{kind}_{index}.pb").write_bytes(tensor.SerializeToString())
