"""After a quantizer, a value at a tie flips by a whole step, and that flips more in each layer.

So the candidate has to be about as close to the reference as the reference is to itself, when a
dithered input makes its quantizers round anew.
"""

import numpy as np

from bnfold.arrays import Array
from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.conclusiveness import Inconclusive
from bnfold.verification.numerics.findings import Finding
from bnfold.verification.numerics.reference_run import ReferenceRun
from bnfold.verification.numerics.statistics import as_numbers


def within_quantization_noise(
    reference: ReferenceRun, finding: Finding, found: Array
) -> Finding | None:
    """The finding without its difference, or None if that is more than noise."""
    tensor = reference.tensors[finding.error.name]
    dithered = [results.get(tensor.name) for results in reference.dithered_results]
    others = [y for y in dithered if y is not None and y.shape == tensor.values.shape]
    if not (others and tensor.is_float and tensor.peak and np.isfinite(finding.error.error)):
        return None
    noise = np.max([_deviations(tensor.values, y) for y in others], axis=0)
    limits = tolerances.DITHER_MULTIPLE * noise + tensor.tolerance.output
    if (_deviations(tensor.values, found) > limits).any():
        return None
    if not noise.any():
        return finding.tolerated(Inconclusive.DEAD)
    scale_limit, offset_limit, _, _ = limits
    is_too_loose = max(scale_limit, offset_limit) > tolerances.DITHER_CEILING
    return finding.tolerated(Inconclusive.NOISY if is_too_loose else None)


def _deviations(wanted: Array, found: Array) -> Array:
    """Of the scale, of the offset, on average and at most, each relative to the tensor's size."""
    wanted = wanted.astype(np.float64)
    errors = as_numbers(found) - wanted
    size = np.sqrt(np.mean(wanted**2))
    scale = np.mean(errors * wanted) / size
    return np.abs([scale, errors.mean(), np.sqrt(np.mean(errors**2)), np.abs(errors).max()]) / size
