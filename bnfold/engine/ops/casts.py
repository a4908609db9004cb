"""Conversions between float types. A change passes them, and then lives in the other type."""

from dataclasses import dataclass, field

from bnfold.engine.ir.graph import Changes, Value, bypass, remove
from bnfold.engine.ir.precision import Precision
from bnfold.engine.ops.affine import Affine
from bnfold.engine.ops.pass_through import Filter


@dataclass(eq=False)
class Cast(Filter):
    source: Precision = field(kw_only=True)
    target: Precision = field(kw_only=True)


def coarsest_met(node: Affine, changes: Changes) -> Precision:
    casts = [value.producer for value in changes if isinstance(value.producer, Cast)]
    met = [node.precision, *(end for cast in casts for end in (cast.source, cast.target))]
    return min(met, key=lambda precision: (precision.max_cancellation, precision.max_gain))


def is_wrapped_in(node: Affine, precision: Precision) -> bool:
    """Its input comes from this type and its result goes back, so both are known to fit it."""
    (x,), (y,) = node.inputs, node.outputs
    comes = isinstance(x.producer, Cast) and x.producer.source == precision
    goes = all(isinstance(user, Cast) and user.target == precision for user in y.users)
    return comes and goes and not y.fixed


def cancel_casts(wide: Value) -> None:
    """Remove a cast to a wider type and back, once the node between the two has gone."""
    up = wide.producer
    if (
        not isinstance(up, Cast)
        or up.locked
        or up.source.dtype.itemsize >= up.target.dtype.itemsize
    ):
        return
    for down in wide.users:
        (x,) = up.inputs
        is_inverse = isinstance(down, Cast) and down.target == up.source and not down.locked
        if is_inverse and not (x.fixed and down.outputs[0].fixed):
            wide.readers.remove(down)
            down.inputs = [x]
            x.readers.append(down)
            bypass(down)
            if not wide.readers and not wide.fixed:
                remove(up)
