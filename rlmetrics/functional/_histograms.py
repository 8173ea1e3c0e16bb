"""The two fixed-size histograms of the mismatch: where a token falls, and how to read the counts.

Counts merge exactly, which a sorted list of tokens or a sample of them would not.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Counts: TypeAlias = npt.NDArray[Any]

# The JS histogram. Bins grow by a tenth, so each one's centre is within 4.8% of all that it holds.
# They span log cosh(d/2) from 1e-17, a gap of 1e-8, past the largest gap between valid log-probs.
JS_BINS = 504
_JS_GROWTH = 1.1
_JS_SMALLEST = 1e-17
JS_CENTRES = _JS_SMALLEST * _JS_GROWTH ** np.arange(JS_BINS) * 2 * _JS_GROWTH / (1 + _JS_GROWTH)
JS_CENTRES[0] = 0.0

# The gap table, by the sampler's probability, the gap's sign, and the size of the relative gap.
# The bands run from the likeliest tokens to the rarest.
BAND_EDGES = (0.9, 0.5, 0.1, 0.01)
BANDS = len(BAND_EDGES) + 1
LEVELS = 13
# Level 0 holds the negligible gaps. Each further one starts at twice the size of the one before.
_FIRST_EXPONENT = -9
LEVEL_STARTS = 2.0 ** np.arange(_FIRST_EXPONENT, _FIRST_EXPONENT + LEVELS)
GAP_TABLE = (BANDS, 2, LEVELS)


def js_bin(js: Tensor) -> Tensor:
    position = (js * (1 / _JS_SMALLEST)).clamp_(min=1).log_().mul_(1 / math.log(_JS_GROWTH))
    return position.int()


def gap_level(size: Tensor, lower_probability: Tensor) -> Tensor:
    """The level of the relative gap, `|d| / (1 - p)`.

    An error `e` in a token's logit moves its log-prob by about `e (1 - p)`. Dividing by that puts
    likely and rare tokens on one scale. The 0.001 keeps rounding on certain tokens small.
    """
    relative = (size / (1.001 - lower_probability)).float().abs_()
    relative.clamp_(2.0**_FIRST_EXPONENT, 2.0 ** (_FIRST_EXPONENT + LEVELS - 1))
    # A float32's exponent bits are its base-2 logarithm, rounded down, plus 127.
    return (relative.view(torch.int32) >> 23).sub_(127 + _FIRST_EXPONENT)


def js_of_worst(histogram: Counts, tokens: float, total: float) -> tuple[float, float]:
    """Split the `total` of `log cosh(d/2)` between the worst `tokens` and the rest."""
    above = histogram[::-1].cumsum()[::-1] - histogram
    worst = (tokens - above).clip(0, histogram)
    tail, bulk = float(worst @ JS_CENTRES), float((histogram - worst) @ JS_CENTRES)
    # The larger part is taken from the exact total. It then carries only the smaller part's error.
    return (total - bulk, bulk) if tail > bulk else (tail, total - tail)
