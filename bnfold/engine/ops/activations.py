"""Activations, and what the hard-swish pass needs to know of those that it reads and writes."""

import math
from dataclasses import dataclass, field

from bnfold.engine.ir.graph import Node
from bnfold.engine.ir.precision import Precision
from bnfold.engine.ops.affine import Map
from bnfold.engine.ops.pass_through import Filter

SIXTH = 1 / 6
# How far apart, as a share, two spellings of one constant may be: 0.1666667 is a sixth. Runtimes
# lack the operators for the other types.
ROUNDING = {"float16": 2**-10, "float32": 2**-21}


class Relu(Filter):
    """One without a leak."""

    is_elementwise = True


class Leaky(Filter):
    is_elementwise = True


class Activation(Node):
    """Like any node without a rule, it blocks every change."""

    is_elementwise = True


@dataclass(eq=False)
class Clamp(Activation):
    """`clip(inner(x), low, high)`."""

    low: float
    high: float
    precision: Precision
    inner: Map = field(default_factory=Map)
    # It is part of a hard-swish that the writer has no operator for.
    awaits_hard_swish: bool = False

    def is_close(self, found: float, wanted: float) -> bool:
        rounding = ROUNDING[self.precision.dtype.name]
        return math.isclose(found, wanted, rel_tol=rounding, abs_tol=0 if wanted else rounding)


@dataclass(eq=False)
class HardActivation(Activation):
    """A new HardSigmoid or HardSwish."""

    slope: float = SIXTH
