"""Every number that a verdict depends on. docs/verification.md puts them into one formula."""

from typing import NamedTuple


class Limits(NamedTuple):
    # Errors that are always allowed, relative to a channel's size: in a region, and end to end.
    region: float
    output: float
    # An input proves nothing if rounding alone would allow an error of this much.
    ceiling: float
    # How far an input is moved to find its ties, in units of the last place.
    tie_nudge: int
    # An error this small comes from denormals, which are flushed or have lost their digits.
    negligible: float


BY_TYPE = {
    "bfloat16": Limits(5e-2, 5e-2, 3e-1, 2, 1e-30),
    "float16": Limits(1e-2, 1e-2, 1e-1, 2, 1e-7),
    "float32": Limits(1e-5, 1e-4, 1e-2, 16, 1e-30),
    "float64": Limits(1e-9, 1e-9, 1e-2, 16, 1e-30),
}

# An error may be this many times what a nudge of the input does to the reference.
NOISE_MULTIPLE = 10
# One sample of the noise can be small by luck, so a suspect tensor gets all of these nudges.
NUDGES = (1, 1, 1, 1, 2, 2, 2, 2)
# Pairs of opposite nudges that look for ties.
TIE_PAIRS = 4
# Jumps in up to this share of a tensor's values are ties. More are noise.
TIE_SHARE = 0.25
# Of what TopK or NMS chooses, this share may be another choice.
TIE_CHOICES = 0.1
# One integer in this many may differ even where no tie was found.
TIE_RATE = 10_000
# A channel that is small by chance counts as up to this many times its response to the input.
RESPONSE_MULTIPLE = 10
# An offset that all values share counts for this share of itself towards their size.
OFFSET_SHARE = 0.1
# Units in the last place that any value may be off by.
ROUNDING_UNITS = 4
# A probability this close to 0 or 1 says nothing about what came before it.
SATURATION = 1e-3
# A masked logit may be -1e4, -1e9 or -inf, and comes to the same.
LOWEST_LOGIT = -1e3

# A region is run until it has given this many values, since half may be clipped, or this often.
ENOUGH_VALUES, MAX_PROBES = 2**12, 4
# How far a region is widened to reach a normalization: enough for a key's bias in an attention.
MAX_CUTS_TO_A_NORM = 12
# An export's codes flip at ties all the way down, so its outputs need only be this much alike.
QUANTIZED_COSINE = 0.99
