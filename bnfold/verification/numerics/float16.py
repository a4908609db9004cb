"""How far a float16 candidate may be off its float32 reference."""

from collections.abc import Callable

import numpy as np

from bnfold.arrays import Array, epsilon
from bnfold.report.messages import Message, Note
from bnfold.verification.numerics import tolerances
from bnfold.verification.numerics.channels import median_channel, of_each_value
from bnfold.verification.numerics.limits import Tolerance, squashed_channels, without_shared_offset
from bnfold.verification.numerics.statistics import ErrorStatistics


class Float16Tolerance(Tolerance):
    precision = "float16"
    noise_multiple = tolerances.NARROWED_NOISE

    def limits(self, tensor: ErrorStatistics) -> Array:
        """Noise is no excuse for an output: a model that amplifies this rounding is wrong in it."""
        if self.is_given or tensor.role == "inner":
            return super().limits(tensor)
        floor = min(tensor.peak, tolerances.NARROWED_SPREAD * median_channel(tensor.peaks))
        sizes = without_shared_offset(tensor, np.maximum(tensor.peaks, floor))
        sizes = np.maximum(sizes, 1 if tensor.role == "logits" else 0)
        share = tolerances.NARROWED
        if tensor.narrowing is not None and sizes.all():
            own = max(float((tensor.narrowing / sizes).max()), epsilon("float16") / 2)
            share = min(share, tolerances.NARROWED_MULTIPLE * own)
        limits = share * sizes
        of_one = tolerances.ROUNDING_UNITS * epsilon("float16") * squashed_channels(tensor)
        return np.maximum(limits, np.maximum(of_one, tolerances.BY_TYPE["float16"].denormal))

    def excuse(
        self, tensor: ErrorStatistics, found: Array, is_amplified: Callable[[], bool]
    ) -> Message | None:
        """What follows a choice or a steep activation may still jump."""
        if self.is_given:
            return super().excuse(tensor, found, is_amplified)
        if not tensor.lineage.effects.isdisjoint(["choose", "quantize"]):
            return Note.AMPLIFIED_ROUNDING(name=tensor.name)
        if found.shape != tensor.original.shape:
            return None
        is_over = found != tensor.original
        if tensor.is_float:
            is_over = tensor.distances(found) > of_each_value(self.limits(tensor), found.shape)
        is_rare = np.mean(is_over) <= tolerances.OUTLIER_SHARE
        return Note.RARE_OUTLIERS(name=tensor.name) if is_rare else None
