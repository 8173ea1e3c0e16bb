"""The cause `some_samples`: a set of samples, or one slice, disagrees far more than the rest."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from rlmetrics._diagnosis.cause import Cause, Observation
from rlmetrics._diagnosis.evidence import Axes, SliceSums
from rlmetrics._diagnosis.scores import quantile
from rlmetrics._diagnosis.splits import (
    GAP_FLOOR,
    MIN_SIDE_TOKENS,
    Candidate,
    best_cut,
    free_choice_limits,
    gap_sizes,
    lag_excuses,
    times,
)
from rlmetrics._diagnosis.tokens import Tokens
from rlmetrics._state.fields import Array

SOME_SAMPLES = Cause(
    "some_samples",
    headline="Some samples disagree with the trainer far more than others",
    advice="Look for a worker on old weights or other settings, and for entries missing from a "
    "reply: llama-server gives none for a token that ends inside a UTF-8 character. Also check "
    "that `mask` leaves out the padding, and that no text is decoded and encoded again.",
    rule="The samples fall into two sets with very different gaps. If the worse set is one slice, "
    "such as a worker, the finding names it.",
    origin="A worker on old weights, or entries missing from a reply.",
)

# A slice's sums cover all its tokens. Its uncertainty is their summed `1 - p`.
MIN_SLICE_UNCERTAINTY = 12.0  # with less, a few tokens set its relative gap
MIN_SLICE_UNCERTAINTY_UNDER_LAG = 48.0  # unless the slice stands out in several steps
MIN_SLICE_GAP, MIN_SLICE_RATIO = 0.1, 3.0  # kinds of text differ by a factor of two by right
MIN_SLICE_BREADTH = 6.0  # its summed gap over the largest; a few wild tokens are outliers

# A sampler's filter or penalty lowers each new token's gap, so samples with many rises are odd.
MIN_RISE, MIN_RISING_SHARE, MIN_RISING_RATIO, MIN_RISING_SCORE = 0.15, 0.05, 8.0, 24.0
MIN_QUIET_SHARE = 0.15  # of the other samples' gaps near 0, to show that the noise is small

_MAX_NAMED = 4


def candidates(tokens: Tokens, sizes: Array) -> Iterator[Candidate]:
    limits, numbers = free_choice_limits(tokens), tokens.informative.sample_numbers
    means = np.bincount(numbers, sizes) / np.bincount(numbers)
    if means.max() - means.min() < math.log(limits[0]):  # then no two sets differ enough
        return
    if found := _worse_samples(tokens, sizes):
        is_worse, cost = found
        text = (
            f"Samples with {is_worse.mean():.0%} of the tokens disagree {{}} as much as the others."
        )
        yield Candidate(SOME_SAMPLES, text, is_worse, *limits, cost=cost, is_free_choice=True)


def worse_half(tokens: Tokens) -> Array | None:
    """The best cut between samples, however little it gains."""
    if 0 < (is_shifted := tokens.in_shifted_samples()).mean() < 1:
        return is_shifted
    some = tokens.informative
    found = len(some) and _worse_samples(tokens, gap_sizes(some, some.gap))
    return found[0] if found else None


def _worse_samples(tokens: Tokens, sizes: Array) -> tuple[Array, float] | None:
    """The tokens of the samples with the larger sizes, and what describing that choice costs."""
    index = tokens.sample_numbers
    chosen = index[tokens.is_informative]
    counts = np.bincount(chosen, minlength=tokens.samples)
    # A few average tokens join each sample, or one with a single token would be an extreme.
    means = (np.bincount(chosen, sizes, tokens.samples) + 2 * quantile(sizes, 0.5)) / (counts + 2)
    levels, ranks = np.unique(means, return_inverse=True)
    if (cut := best_cut(ranks[chosen], sizes)) is None:
        return None
    least = levels[cut]
    worse, known = int((means[counts > 0] >= least).sum()), int((counts > 0).sum())
    cost = math.lgamma(known + 2) - math.lgamma(worse + 1) - math.lgamma(known - worse + 1)
    return (means >= least)[index], cost


def against_renormalising(tokens: Tokens) -> Observation | None:
    """Beside a sampler's filter or penalty, find the samples in which many tokens rise."""
    # A token may also repeat one that was not sampled.
    tokens = tokens[~tokens.is_repeat & (tokens.sampled_before == tokens.facts.position)]
    some = tokens.informative
    relative = some.gap / some.uncertainty
    rises = relative > MIN_RISE
    if len(some) < 2 * MIN_SIDE_TOKENS or tokens.has_short_samples:
        return None
    if not (found := _worse_samples(tokens, rises.astype(float))):
        return None
    is_worse, cost = found
    chosen = is_worse[tokens.is_informative]
    worse, better = rises[chosen].mean(), (rises[~chosen].sum() + 1) / (~chosen).sum()
    score = rises[chosen].sum() * math.log(max(worse, 1e-9) / better) - cost
    is_quiet = (abs(relative[~chosen]) < MIN_RISE / 2).mean() > MIN_QUIET_SHARE
    stands_out = worse >= max(MIN_RISING_SHARE, MIN_RISING_RATIO * better)
    if not stands_out or score < MIN_RISING_SCORE or not is_quiet:
        return None
    # Where most samples rise, that is their noise, and the filter only hides it in the others.
    if lag_excuses(some.facts.lag, chosen) or is_worse.mean() > 0.5:
        return None
    text = (
        f"In samples with about {is_worse.mean():.0%} of the tokens, the trainer is clearly higher "
        f"{times(worse / better)} as often as in the others."
    )
    share = tokens.share_of(is_worse)
    return SOME_SAMPLES.observed(text, explains=0.5, is_partial=True, samples_share=share)


def bad_slices(axes: Axes, largest_gap: float, *, in_one_step: bool = True) -> list[Observation]:
    """The slices of one axis that disagree far more than is typical at no greater lag."""
    found = [
        list(_bad_on_axis(axis, sums, largest_gap, in_one_step)) for axis, sums in axes.items()
    ]
    worst_first = max(filter(None, found), key=lambda ranked: ranked[0][0], default=[])
    return [observation for _, observation in worst_first[:_MAX_NAMED]]


def _is_greedy(own: SliceSums) -> bool:
    """Whether a slice's sampler has no doubt at all, although the trainer is far away."""
    return own.uncertainty < 1 and own.abs_gap >= MIN_SLICE_UNCERTAINTY_UNDER_LAG


def _bad_on_axis(
    axis: str, sums: Mapping[str | int, SliceSums], largest_gap: float, in_one_step: bool
) -> Iterator[tuple[float, Observation]]:
    gaps = {
        label: own.abs_gap / max(own.uncertainty, MIN_SLICE_UNCERTAINTY)
        for label, own in sums.items()
        if own.uncertainty >= MIN_SLICE_UNCERTAINTY or _is_greedy(own)
    }
    ranked = sorted(gaps, key=lambda label: -gaps[label])
    for label in ranked[: len(ranked) // 2]:
        own, typical = sums[label], ranked[(len(ranked) + 1) // 2]
        is_broad = own.abs_gap >= MIN_SLICE_BREADTH * largest_gap and gaps[label] >= MIN_SLICE_GAP
        is_excused = own.lag > 1.25 * sums[typical].lag + 0.1
        if in_one_step and own.lag and not _is_greedy(own):
            is_broad &= own.uncertainty >= MIN_SLICE_UNCERTAINTY_UNDER_LAG
        ratio = (gaps[label] + GAP_FLOOR) / (gaps[typical] + GAP_FLOOR)
        if is_broad and not is_excused and ratio > MIN_SLICE_RATIO:
            text = f"The samples of {axis} {label!r} disagree {times(ratio)} as much as is typical."
            numbers = {"relative_gap_in_slice": gaps[label], "relative_gap_typical": gaps[typical]}
            share = own.uncertainty / sum(each.uncertainty for each in sums.values())
            found = SOME_SAMPLES.observed(text, numbers, where={axis: label}, samples_share=share)
            yield ratio, found
