"""Every number that a verdict depends on, under the name that docs/verification.md gives it.

Each tolerance has a planted fault that it must still catch, in `test_tolerances.py`.
"""

from typing import NamedTuple


class TypeTolerance(NamedTuple):
    # Relative: errors that are always allowed, as a share of a channel's size.
    region: float
    output: float
    # An input is inconclusive if rounding alone would allow an error of this much.
    ceiling: float
    # Ties: how far an input is moved to find them, in units of the last place.
    tie_nudge: int
    # Denormals: an error this small comes from values that are flushed, or have lost their digits.
    denormal: float


BY_TYPE = {
    "bfloat16": TypeTolerance(region=5e-2, output=5e-2, ceiling=3e-1, tie_nudge=2, denormal=1e-30),
    "float16": TypeTolerance(region=1e-2, output=1e-2, ceiling=1e-1, tie_nudge=2, denormal=1e-7),
    "float32": TypeTolerance(region=1e-5, output=1e-4, ceiling=1e-2, tie_nudge=16, denormal=1e-30),
    "float64": TypeTolerance(region=1e-9, output=1e-9, ceiling=1e-2, tie_nudge=16, denormal=1e-30),
}


# Relative: an offset that all values share counts for this share of itself towards their size.
OFFSET_SHARE = 0.1

# After a region has used this share of its limit, the outputs are compared as if none covered them.
NEAR_MISS = 0.5

# Largest term: a value may be off by this many units in the last place of its largest term.
ROUNDING_UNITS = 4
# The terms are measured in this many runs with jittered constants.
JITTER_RUNS = 4
# A SiLU or a GELU is a sum with terms up to this size, also where its result is next to nothing.
ACTIVATION_TERM = 20

# Measured noise: an error may be this many times what a nudge of the input does.
NOISE_MULTIPLE = 10
# One sample of the noise can be small by luck, so a suspect tensor gets all of these nudges.
NUDGES = (1, 1, -1, -1, 2, 2, -2, -2)

# Small channel: one that is small by luck counts as up to this many times its response.
RESPONSE_MULTIPLE = 10

# A probability this close to 0 or 1 says nothing about what came before it.
SATURATION = 1e-3

# Masked logits: -1e4, -1e9 and -inf come to the same.
LOWEST_LOGIT = -1e3

# Ties: pairs of opposite nudges that look for them.
TIE_PAIRS = 4
# Jumps in up to this share of a tensor's values are ties. More are noise.
TIE_SHARE = 0.25
# If one integer in this many differs at what may be a tie, the input is inconclusive.
TIE_RATE = 10_000

# Tied order: of what TopK or NMS chooses, this share may be another choice.
TIE_CHOICES = 0.1

# Float16 against float32: an output may be off by this share of its size. A channel counts as
# large as the tensor, up to this many times the median channel.
NARROWED = 5e-2
NARROWED_SPREAD = 10
# Where no region covers it, only by this many times the reference's own rounding in these runs.
NARROWED_MULTIPLE = 4
NARROWED_RUNS = 3
# In a region, only one side rounds, and by half a unit, so less measured noise is allowed.
NARROWED_NOISE = 2
# Rare outliers: where regions agree, this share of such an output may be further off.
OUTLIER_SHARE = 0.01

# Quantization noise: an error may be this many times the largest of this many dithered runs.
DITHER_MULTIPLE = 4
DITHER_RUNS = 8
# The input is inconclusive if that would let a wrong scale of this much pass.
DITHER_CEILING = 0.1
