"""The old operators whose opset onnx's converter raises wrongly, or not at all."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from bnfold.errors import InputError
from bnfold.onnx_model import protos
from bnfold.onnx_model.analysis.constants import Constants
from bnfold.onnx_model.analysis.names import FreshNames
from bnfold.onnx_model.analysis.shapes import TensorType
from bnfold.onnx_model.building import Builder, set_attributes

# Attributes that opset 11 has made operands, in their order.
_NOW_OPERANDS = {"Clip": ("min", "max"), "Pad": ("pads", "value")}


@dataclass(frozen=True)
class Rewriter:
    types: dict[str, TensorType]
    constants: Constants
    fresh: FreshNames
    current: int
    opset: int

    def instead_of_converter(self, node: NodeProto) -> list[NodeProto] | None:
        if node.op_type == "Scan" and self._crosses(9):
            raise _unreachable(node, "Scan has had no batch axis since opset 9")
        if node.op_type in _NOW_OPERANDS and self._crosses(11):
            return self._with_operands(node)
        if node.op_type == "GroupNormalization" and self._crosses(21):
            return self._by_channel(node)
        return None

    def after_converter(self, new: NodeProto, old: NodeProto) -> None:
        """Keep the way that an old Resize samples.

        Before opset 11, onnxruntime rounds down along an axis that grows, and up if it shrinks.
        """
        if old.op_type not in ("Resize", "Upsample") or not self._crosses(11):
            return
        is_nearest = protos.attributes(old).get("mode", b"nearest") == b"nearest"
        may_shrink = old.op_type == "Resize" and is_nearest
        if may_shrink and old.input[1] not in self.constants:
            raise _unreachable(old, "how it rounds depends on scales that it gets at run time")
        scales = self.constants[old.input[1]] if may_shrink else np.ones(1)
        if scales.min() < 1 < scales.max():
            raise _unreachable(old, "it shrinks one axis and enlarges another, which round apart")
        rounding = "ceil" if scales.min() < 1 else "floor"
        set_attributes(new, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)

    def _crosses(self, opset: int) -> bool:
        return self.current < opset <= self.opset

    def _with_operands(self, node: NodeProto) -> list[NodeProto]:
        """The converter would make them float32, whatever the input is."""
        given, roles = protos.attributes(node), _NOW_OPERANDS[node.op_type]
        elem_type = self.types.get(node.input[0], TensorType()).elem_type or TensorProto.FLOAT
        dtype = helper.tensor_dtype_to_np_dtype(elem_type)
        with np.errstate(over="ignore"):
            operands = [
                np.array(given[role], np.int64 if role == "pads" else dtype)
                if role in given
                else None
                for role in roles
            ]
        answer = self._reading(node, operands)
        protos.remove_named(answer[-1].attribute, set(roles))
        return answer

    def _by_channel(self, norm: NodeProto) -> list[NodeProto]:
        """From opset 21, its scale and bias have a value for each channel, not for each group."""
        channels = (self.types.get(norm.input[0], TensorType()).shape or (None, None))[1]
        if not isinstance(channels, int) or not all(n in self.constants for n in norm.input[1:]):
            raise _unreachable(norm, "its channels or its parameters are only known at run time")
        by_group = (self.constants[name] for name in norm.input[1:])
        return self._reading(norm, [x.repeat(channels // x.size) for x in by_group])

    def _reading(self, node: NodeProto, operands: list[Any]) -> list[NodeProto]:
        """A copy that reads these after its first input, with a Constant for each but None."""
        new, add = copy.deepcopy(node), Builder(self.fresh, f"opset{self.opset}")
        new.input[1:] = ["" if x is None else add.constant(x, x.dtype) for x in operands]
        while not new.input[-1]:
            new.input.pop()
        return [*add.nodes, new]


def _unreachable(node: NodeProto, cause: str) -> InputError:
    return InputError(f"the opset of {node.name or node.op_type} cannot be raised: {cause}")
