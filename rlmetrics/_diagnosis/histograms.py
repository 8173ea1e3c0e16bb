"""A fixed-size histogram of `log cosh(d/2)`. Counts merge exactly, which a sorted list would not.

Each doubling is cut into ten equal bins, so a bin's centre is within 4.8% of all that it holds.
The bins span from 2^-53, a gap of 3e-8, past the largest gap between valid log-probs.
"""

import numpy as np
import torch
from torch import Tensor

from rlmetrics._state.fields import Array

_PER_OCTAVE = 10
_FIRST, _END = ((127 + exponent) * _PER_OCTAVE for exponent in (-53, 13))
JS_BINS = _END - _FIRST

_octaves, _steps = np.divmod(np.arange(_FIRST, _END + 1), _PER_OCTAVE)
JS_EDGES = 2.0 ** (_octaves - 127) * (1 + _steps / _PER_OCTAVE)
JS_CENTRES = 2 / (1 / JS_EDGES[:-1] + 1 / JS_EDGES[1:])
JS_CENTRES[0] = 0.0  # this bin also holds everything smaller


def count_js_bins(js: Tensor) -> Tensor:
    """Count `[tiles, width]` values in every bin, from that of 0 on."""
    # Read as an integer, a float32 grows by 2^23 per doubling, evenly within each.
    bins = js.float().view(torch.int32).float().mul_(_PER_OCTAVE / 2**23)
    if bins.is_cpu:  # bincount takes a sixth of the time, but on a GPU it waits for the device
        return torch.bincount(bins.short().flatten(), minlength=_END)
    # Each column counts by itself, or a GPU's atomic adds would queue at the padding's bin.
    bins = bins.long()
    counts = bins.new_zeros(_END, bins.shape[1])
    return counts.scatter_add_(0, bins, bins.new_ones(()).expand_as(bins)).sum(1)


def js_histogram(bin_counts: Tensor, tokens: Tensor) -> Tensor:
    """Build the histogram of `tokens` valid tokens. The others were counted with a gap of 0."""
    counts = bin_counts[_FIRST + 1 :].double()
    return torch.cat([(tokens - counts.sum())[None], counts])


def js_of_worst(histogram: Array, tokens: float, total: float) -> tuple[float, float]:
    """Split the `total` of `log cosh(d/2)` between the worst `tokens` and the rest."""
    above = histogram[::-1].cumsum()[::-1] - histogram
    worst = (tokens - above).clip(0, histogram)
    tail, bulk = float(worst @ JS_CENTRES), float((histogram - worst) @ JS_CENTRES)
    # The larger part is taken from the exact total. It then carries only the smaller part's error.
    return (total - bulk, bulk) if tail > bulk else (tail, total - tail)
