"""Sizes that follow from a Reshape keeping the number of values.

onnx gives up on a -1 as soon as any size is free. Yet in `x.flatten(2).reshape(n, -1, h, w)` the
free sizes cancel. So each new size is written as a product of powers of the earlier ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction

from onnx import GraphProto, TensorShapeProto

from bnfold.onnx_model import protos

Dim = TensorShapeProto.Dimension


@dataclass
class _Product:
    factor: Fraction = Fraction(1)
    powers: Counter[str] = field(default_factory=Counter)

    def multiply(self, dims: Iterable[Dim], exponent: int, known: dict[str, _Product]) -> None:
        for dim in dims:
            free = _Product(powers=Counter([dim.dim_param]))
            size = (
                known.get(dim.dim_param, free)
                if dim.dim_param
                else _Product(Fraction(dim.dim_value))
            )
            self.factor *= size.factor**exponent
            self.powers.update({name: power * exponent for name, power in size.powers.items()})

    @property
    def number(self) -> int | None:
        is_fixed = not any(self.powers.values()) and self.factor.denominator == 1
        return int(self.factor) if is_fixed else None


def solve_sizes(inferred: GraphProto) -> None:
    """Each size in it that is free only by its name becomes a number."""
    infos = (*inferred.input, *inferred.value_info)
    shapes = {info.name: info.type.tensor_type.shape.dim for info in infos}
    seen = {dim.dim_param for value in inferred.input for dim in shapes[value.name]}
    known: dict[str, _Product] = {}
    for node in inferred.node:
        if protos.op_of(node) == "Reshape" and node.input and node.output:
            before, after = shapes.get(node.input[0], ()), shapes.get(node.output[0], ())
            new = [dim for dim in after if dim.dim_param and dim.dim_param not in seen]
            is_named = all(dim.dim_param or dim.dim_value > 0 for dim in (*before, *after))
            if before and is_named and len(new) == 1:
                size = _Product()
                size.multiply(before, 1, known)
                size.multiply((dim for dim in after if dim != new[0]), -1, known)
                known[new[0].dim_param] = size
        seen.update(dim.dim_param for name in node.output for dim in shapes.get(name, ()))
    for dim in (dim for shape in shapes.values() for dim in shape):
        if dim.dim_param in known and (number := known[dim.dim_param].number):
            dim.dim_value = number
