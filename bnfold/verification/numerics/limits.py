"""How far each channel of a float tensor may be off.

    limit = max(relative * size, 4 * unit * largest term, denormal) + 10 * noise

At first the size and the largest term are the channel's peak and the noise is zero, which settles
most tensors. They are only measured for one that is over that, or that no region covers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bnfold.arrays import Array
from bnfold.report.messages import Message, Note
from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.channels import channel_peaks, median_channel
from bnfold.verification.numerics.statistics import ErrorStatistics


@dataclass(frozen=True)
class Tolerance:
    """The user's own numbers replace the limit of the outputs with `atol + rtol * size`."""

    rtol: float | None = None
    atol: float | None = None

    # It allows for the rounding of this type, or of the reference's if that is coarser.
    precision: ClassVar[str] = "float64"
    noise_multiple: ClassVar[int] = tolerances.NOISE_MULTIPLE

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def limits(self, tensor: ErrorStatistics) -> Array:
        sizes, noise = _sizes_and_noise(tensor)
        users_limit = (self.atol or 0) + (self.rtol or 0) * sizes
        if tensor.role != "inner":
            if self.is_given:
                return users_limit
            sizes = without_shared_offset(tensor, sizes)
        rounding = tolerances.ROUNDING_UNITS * tensor.unit * _largest_terms(tensor)
        fixed = np.maximum(_relative(tensor, noise) * sizes, rounding)
        limits = np.maximum(fixed, tensor.tolerance.denormal) + self.noise_multiple * noise
        return np.maximum(limits, users_limit)

    def excuse(
        self, tensor: ErrorStatistics, found: Array, is_amplified: Callable[[], bool]
    ) -> Message | None:
        """Why an output may be over its limit, if every region ahead of it agrees."""
        return Note.AMPLIFIED_ROUNDING(name=tensor.name) if is_amplified() else None


def _relative(tensor: ErrorStatistics, noise: Array) -> float:
    """A region whose noise cannot be measured, as behind integer inputs, gets the wider one."""
    is_unmeasurable = tensor.response is not None and not noise.any()
    if tensor.role == "inner" and not is_unmeasurable:
        return tensor.tolerance.region
    return tensor.tolerance.output


def _sizes_and_noise(tensor: ErrorStatistics) -> tuple[Array, Array]:
    """A channel may be small by luck, as a logit near zero is. Then it moves far with the input."""
    median = median_channel(tensor.peaks)
    if tensor.response is None:
        # An output that has not been measured is one that regions cover.
        sizes = tensor.peaks if tensor.role == "inner" else np.maximum(tensor.peaks, median)
        return sizes, tensor.noise
    by_response = np.minimum(median, tolerances.RESPONSE_MULTIPLE * tensor.response)
    # Where its own noise cannot be measured, the median channel stands for it.
    is_measured = (tensor.noise > 0) & (tensor.precision in ("float32", "float64"))
    sizes = np.maximum(tensor.peaks, np.where(is_measured, by_response, median))
    return sizes, np.maximum(tensor.noise, np.where(is_measured, 0, median_channel(tensor.noise)))


def without_shared_offset(tensor: ErrorStatistics, sizes: Array) -> Array:
    span = tensor.span
    if tensor.response is not None:
        span = max(span, float(tensor.response.max()))
    return np.clip(span, tolerances.OFFSET_SHARE * sizes, sizes) if span else sizes


def _largest_terms(tensor: ErrorStatistics) -> Array:
    terms = np.maximum(tensor.peaks, tensor.terms)
    if tensor.role != "inner":
        # Those of a deep model add up to far more than it rounds by, so they only serve to give a
        # small channel the limit of the largest.
        most = tensor.tolerance.output * tensor.peak / (tolerances.ROUNDING_UNITS * tensor.unit)
        terms = np.maximum(tensor.peaks, np.minimum(terms, max(most, tolerances.ACTIVATION_TERM)))
    if tensor.role != "output":
        return terms
    # Runtimes compute Sigmoid and Tanh to a rounding error of 1, however small the result.
    return np.where(squashed_channels(tensor), np.maximum(terms, 1), terms)


def squashed_channels(tensor: ErrorStatistics) -> Array:
    """Those whose values look like a Sigmoid's, a Softmax's or a Tanh's."""
    is_positive = channel_peaks(np.maximum(-tensor.values, 0)) == 0
    reaches_minus_one = tensor.values.min(initial=0) < tolerances.SATURATION - 1
    is_tanh = reaches_minus_one and tensor.peak <= 1 + 1e-6
    return (tensor.peaks <= 1 + 1e-6) & (is_positive | is_tanh)
