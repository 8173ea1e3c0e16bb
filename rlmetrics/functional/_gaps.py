"""The per-token terms of every divergence between two log-probs.

Everything is computed from the gap `d = trainer_logprobs - sampler_logprobs` alone. No
probability is formed, so nothing underflows, and no two nearly equal terms are subtracted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rlmetrics._tensors import below, select, working_dtype, zero_unless

# OpenAI-style servers send -9999 for -inf, and bfloat16 rounds that to -9984.
LOGPROB_FLOOR = -9984.0
# Rounding can lift a log-prob a little above 0. Anything higher is a logit or a probability.
LOGPROB_CEILING = 0.01
# Gaps are clamped to this inside exponentials, which keeps even r^2 finite in float32.
GAP_LIMIT = 30.0


class GapTerms(NamedTuple):
    """Per-token functions of the gap `d`, with `r = exp(d)`."""

    ratio: Tensor  # r
    inverse_ratio: Tensor  # 1 / r
    ratio_minus_one: Tensor
    gen_kl: Tensor  # r - 1 - d
    policy_kl: Tensor  # 1/r - 1 + d
    js: Tensor  # log cosh(d/2)
    weighted_js: Tensor  # (1 + r)/2 * ((d/2) tanh(d/2) - log cosh(d/2))


def gap_terms(gap: Tensor) -> GapTerms:
    """Compute every term from one exponential and one logarithm. `gap` must be finite."""
    d = gap.clamp(-GAP_LIMIT, GAP_LIMIT)
    ratio = d.exp()
    inverse = ratio.reciprocal()

    near, even, odd = _near_zero(d)
    backward = select(near, even - odd, (inverse - 1).add_(gap))
    series = even.add_(odd)
    del even, odd  # a trainer has no memory to spare
    direct = ratio - 1
    ratio_minus_one = select(near, series + d, direct)
    forward = select(near, series, direct - gap)
    del near, series, direct

    # cosh(d/2)^2 = 1 + (cosh(d) - 1)/2, and cosh(d) - 1 is the mean of the two KL terms.
    twice_js = (forward + backward).mul_(1 / 4).log1p_()
    # (1 + r) tanh(d/2) = r - 1
    weighted_js = (d * ratio_minus_one).addcmul_(ratio + 1, twice_js, value=-1).mul_(1 / 4)
    js = (gap - d).abs_().add_(twice_js).mul_(1 / 2)
    return GapTerms(ratio, inverse, ratio_minus_one, forward, backward, js, weighted_js)


def ratio_and_kl(gap: Tensor) -> tuple[Tensor, Tensor]:
    """The `ratio` and `gen_kl` of `gap_terms`, for half of its work."""
    d = gap.clamp(-GAP_LIMIT, GAP_LIMIT)
    ratio, (near, even, odd) = d.exp(), _near_zero(d)
    return ratio, select(near, even.add_(odd), (ratio - 1).sub_(gap))


def _near_zero(d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Near 0, exp(d) - 1 - d cancels. Return where, and the series of cosh(d) - 1 and sinh(d) - d.

    Each limit is where the series' error meets the dtype's rounding. expm1 would cancel too.
    """
    square = d * d
    near = below(square, (0.02 if d.dtype == torch.float64 else 0.5) ** 2)
    even = _series(square, 1 / 2, 1 / 24, 1 / 720)
    return near, even, _series(square, 1 / 6, 1 / 120, 1 / 5040).mul_(d)


def _series(x: Tensor, first: float, second: float, third: float) -> Tensor:
    """`first x + second x^2 + third x^3`, in three passes."""
    inner = torch.rsub(x, second, alpha=-third)
    return torch.addcmul(x.new_full((), first), x, inner).mul_(x)


def validity(first: Tensor, second: Tensor) -> Tensor:
    # minimum and maximum pass NaN on, and NaN fails every comparison. In place, a comparison
    # gives floats, which on a CPU is several times faster than giving bools.
    above_floor = torch.minimum(first, second).gt_(LOGPROB_FLOOR)
    return above_floor.mul_(torch.maximum(first, second).le_(LOGPROB_CEILING))


def keep_valid(first: Tensor, second: Tensor, selected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Zero both log-probs outside the valid selected tokens, and return those tokens' mask.

    All three come back in the working dtype, the mask as 0 or 1.
    """
    dtype = working_dtype(first, second)
    first, second = first.to(dtype), second.to(dtype)
    valid = validity(first, second).mul_(selected)
    return zero_unless(valid, first), zero_unless(valid, second), valid
