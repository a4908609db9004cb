"""How far each channel of a float tensor may be off.

    limit = max(relative * size, 4 * unit * largest term, denormal) + 10 * noise

At first the size and the largest term are the channel's peak and the noise is zero, which settles
most tensors. They are only measured for one that is over that, or that no region covers.
"""

import numpy as np

from bnfold.arrays import Array, epsilon
from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.channels import channel_peaks, median_channel, of_each_value
from bnfold.verification.numerics.statistics import ErrorStatistics
from bnfold.verification.numerics.tolerances import UserTolerance


def channel_limits(tensor: ErrorStatistics, user: UserTolerance) -> Array:
    sizes, noise = _sizes_and_noise(tensor)
    users_limit = (user.atol or 0) + (user.rtol or 0) * sizes
    if user.is_given and tensor.role != "inner":
        return users_limit
    if user.allows_float16 and tensor.role != "inner":
        return _narrowed_limits(tensor)
    if tensor.role != "inner":
        sizes = _without_shared_offset(tensor, sizes)
    rounding = tolerances.ROUNDING_UNITS * tensor.unit * _largest_terms(tensor)
    fixed = np.maximum(_relative(tensor, noise) * sizes, rounding)
    multiple = tolerances.NARROWED_NOISE if user.allows_float16 else tolerances.NOISE_MULTIPLE
    limits = np.maximum(fixed, tensor.tolerance.denormal) + multiple * noise
    return np.maximum(limits, users_limit)


def _narrowed_limits(tensor: ErrorStatistics) -> Array:
    """Noise is no excuse here: a model that amplifies float16's rounding is wrong in float16."""
    floor = min(tensor.peak, tolerances.NARROWED_SPREAD * median_channel(tensor.peaks))
    sizes = _without_shared_offset(tensor, np.maximum(tensor.peaks, floor))
    limits = tolerances.NARROWED * np.maximum(sizes, 1 if tensor.role == "logits" else 0)
    of_one = tolerances.ROUNDING_UNITS * epsilon("float16") * _squashed_channels(tensor)
    return np.maximum(limits, np.maximum(of_one, tolerances.BY_TYPE["float16"].denormal))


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
    median_noise = median_channel(tensor.noise)
    # Another runtime's Sigmoid may be noisier, which shows in a faint channel such as a SiLU's
    # tail. The cap keeps a noisy candidate from loosening its own check.
    foreign = np.minimum(tensor.foreign_noise, median_noise)
    return sizes, np.maximum(tensor.noise, np.where(is_measured, foreign, median_noise))


def _without_shared_offset(tensor: ErrorStatistics, sizes: Array) -> Array:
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
        terms = np.maximum(tensor.peaks, np.minimum(terms, most))
    if tensor.role != "output":
        return terms
    # Runtimes compute Sigmoid and Tanh to a rounding error of 1, however small the result.
    return np.where(_squashed_channels(tensor), np.maximum(terms, 1), terms)


def _squashed_channels(tensor: ErrorStatistics) -> Array:
    """Those whose values look like a Sigmoid's, a Softmax's or a Tanh's."""
    is_positive = channel_peaks(np.maximum(-tensor.values, 0)) == 0
    reaches_minus_one = tensor.values.min(initial=0) < tolerances.SATURATION - 1
    is_tanh = reaches_minus_one and tensor.peak <= 1 + 1e-6
    return (tensor.peaks <= 1 + 1e-6) & (is_positive | is_tanh)


def has_rare_outliers(tensor: ErrorStatistics, found: Array, user: UserTolerance) -> bool:
    if found.shape != tensor.original.shape:
        return False
    if not tensor.is_float:
        return bool(np.mean(found != tensor.original) <= tolerances.OUTLIER_SHARE)
    limits = of_each_value(channel_limits(tensor, user), found.shape)
    return bool(np.mean(tensor.distances(found) > limits) <= tolerances.OUTLIER_SHARE)
