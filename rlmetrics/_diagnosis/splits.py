"""Finds a part of the tokens that disagrees far more than the rest. All splits compete on a score.

A token's size is the logarithm of its relative gap, `|d| / (1 - p)`, which is about the error in
its logit and so the same for likely and rare tokens.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rlmetrics._diagnosis.causes import Seen
from rlmetrics._diagnosis.result import Cause
from rlmetrics._diagnosis.tokens import Tokens
from rlmetrics._state.fields import Array

_FLOOR = 0.02  # below this, relative gaps are all harmless, however they compare
_FEWEST = 12
# Healthy rows of real engines differ by a factor of up to 2.2, and positions by 1.2.
_LEAST_RATIO, _LEAST_NAMED_RATIO, _LEAST_FICKLE_RATIO = 2.8, 2.3, 10.0
_LEAST_SLICE_RATIO = 3.0
_LEAST_GAP = 0.15
_LEAST_SCORE = 12.0  # a log-likelihood, less what it costs to describe the split
# A slice's sums cover all its tokens. These are its least summed `1 - p`, and its least gap.
_LEAST_DOUBT, _LEAST_SLICE_GAP = 12.0, 0.1
_LEAST_DOUBT_UNDER_LAG = 48.0  # unless the slice stands out in several steps

_TEXTS: dict[Cause, str] = {
    "padding": "Rows with a padded prompt disagree {} as much as unpadded rows.",
    "packing": "Samples that follow another in their pack disagree {} as much as a pack's first.",
    "later_turns": "From turn {place} on, tokens disagree {} as much as before.",
    "position": "From position {place} on, tokens disagree {} as much as before.",
    "some_samples": "Samples with {share:.0%} of the tokens disagree {} as much as the others.",
}


class Split(NamedTuple):
    seen: Seen
    is_worse: Array  # per token of all
    ratio: float
    score: float


def best_split(tokens: Tokens, gaps: Array | None = None) -> Split | None:
    """`gaps` replaces the informative tokens' own, by what a fit has left of them."""
    some = tokens.informative
    if len(some) < 2 * _FEWEST:
        return None
    sizes = np.log(abs(some.gap if gaps is None else gaps) / some.doubt + _FLOOR)
    if np.sort(sizes)[-_FEWEST // 2] < math.log(_LEAST_GAP):
        return None
    splits = [
        split for each in _candidates(tokens, sizes) if (split := _judged(tokens, sizes, *each))
    ]
    best = max(splits, key=lambda split: split.score, default=None)
    if best is None or best.seen.cause != "some_samples":
        return best
    # A free choice of rows fits best even when it only retraces a split that has a name.
    retraced = [
        split
        for split in splits
        if split is not best
        and (
            2 * split.score > best.score
            or best.is_worse[split.is_worse & tokens.is_informative].mean() > 0.8
        )
    ]
    return max(retraced, key=lambda split: split.score, default=best)


class SliceSums(NamedTuple):
    abs_gap: float
    doubt: float
    lag: float


def worst_slice(
    slices: Mapping[str, Mapping[str | int, SliceSums]],
    largest_gap: float,
    *,
    in_one_step: bool = True,
) -> Seen | None:
    """Find the slice that stands out most from the others of its axis, at no greater lag."""
    best, best_ratio = None, _LEAST_SLICE_RATIO
    for axis, sums in slices.items():
        gaps = {x: s.abs_gap / s.doubt for x, s in sums.items() if s.doubt >= _LEAST_DOUBT}
        if len(gaps) < 2:
            continue
        worst, *others = sorted(gaps, key=lambda label: -gaps[label])
        typical = others[len(others) // 2]
        # A few wild tokens are outliers, and make no slice a bad one.
        is_broad = sums[worst].abs_gap >= 6 * largest_gap and gaps[worst] >= _LEAST_SLICE_GAP
        is_excused = sums[worst].lag > 1.25 * sums[typical].lag + 0.1
        if in_one_step and sums[worst].lag:
            is_broad &= sums[worst].doubt >= _LEAST_DOUBT_UNDER_LAG
        ratio = (gaps[worst] + _FLOOR) / (gaps[typical] + _FLOOR)
        if is_broad and not is_excused and ratio > best_ratio:
            text = (
                f"The samples of {axis} {worst!r} disagree {_times(ratio)} as much as is typical."
            )
            evidence = {"relative_gap_in_slice": gaps[worst], "relative_gap_typical": gaps[typical]}
            share = sums[worst].doubt / sum(each.doubt for each in sums.values())
            best = Seen("some_samples", text, evidence, where={axis: worst}, samples_share=share)
            best_ratio = ratio
    return best


def _candidates(tokens: Tokens, sizes: Array) -> Iterator[tuple[Cause, int | None, Array, float]]:
    """Yield a cause, its place, its worse side among all tokens, and what describing it costs."""
    facts, chosen = tokens.facts, tokens.is_informative
    if (facts.is_padded >= 0).all():
        yield "padding", None, facts.is_padded > 0, 0
    if (facts.follows_in_pack >= 0).all():
        yield "packing", None, facts.follows_in_pack > 0, 0
    for turn in range(1, int(facts.turn.max()) + 1):
        yield "later_turns", turn, facts.turn >= turn, 0
    if cut := _best_cut(facts.position[chosen], sizes):
        # Turns begin at about the same position, and are the likelier cause of the two.
        cost = math.log(1 + facts.position.max()) + 0.1 * len(sizes) * bool(facts.turn.any())
        yield "position", int(cut), facts.position >= cut, cost
    samples, index = np.unique(facts.sample, return_inverse=True)
    counts = np.bincount(index[chosen], minlength=len(samples))
    # A few average tokens join each sample, or one with a single token would be an extreme.
    means = (np.bincount(index[chosen], sizes, len(samples)) + 2 * np.median(sizes)) / (counts + 2)
    if (least := _best_cut(means[index[chosen]], sizes)) is not None:
        worse, known = int((means[counts > 0] >= least).sum()), int((counts > 0).sum())
        cost = math.lgamma(known + 2) - math.lgamma(worse + 1) - math.lgamma(known - worse + 1)
        yield "some_samples", None, (means >= least)[index], cost


def _best_cut(order: Array, sizes: Array) -> float | None:
    """The value of `order` from which on the sizes are larger by the most, in squared error."""
    values, index = np.unique(order, return_inverse=True)
    before = np.bincount(index).cumsum()[:-1]
    lacking = -np.bincount(index, sizes - sizes.mean()).cumsum()[:-1]
    gains = lacking / np.sqrt(before * (len(sizes) - before))
    gains[np.minimum(before, len(sizes) - before) < _FEWEST] = 0
    return float(values[1 + gains.argmax()]) if len(gains) and gains.max() > 0 else None


def _judged(
    tokens: Tokens, sizes: Array, cause: Cause, place: int | None, is_worse: Array, cost: float
) -> Split | None:
    chosen, lags = is_worse[tokens.is_informative], tokens.informative.facts.lag
    worse, better = sizes[chosen], sizes[~chosen]
    if (
        min(len(worse), len(better)) < _FEWEST
        or lags[chosen].mean() > 1.25 * lags[~chosen].mean() + 0.3 > 0
    ):
        return None
    gap, ratio = math.exp(worse.mean()) - _FLOOR, math.exp(worse.mean() - better.mean())
    within = worse.var() * len(worse) + better.var() * len(better)
    score = len(sizes) / 2 * math.log(sizes.var() * len(sizes) / max(within, 1e-9) + 1e-9) - cost
    least_ratio = _LEAST_RATIO if cause == "some_samples" else _LEAST_NAMED_RATIO
    if tokens.is_fickle or (cause == "some_samples" and tokens.has_short_samples):
        least_ratio = _LEAST_FICKLE_RATIO
    if ratio < least_ratio or gap < _LEAST_GAP or score < _LEAST_SCORE:
        return None
    text = _TEXTS[cause].format(_times(ratio), place=place, share=is_worse.mean())
    where: dict[str, str | int] = {}
    if place is not None:
        where = {"turn" if cause == "later_turns" else "position": place}
    evidence = {"relative_gap_worse": gap, "relative_gap_others": (gap + _FLOOR) / ratio - _FLOOR}
    share = tokens.doubt[is_worse].sum() / tokens.doubt.sum() if cause == "some_samples" else 0
    seen = Seen(cause, text, evidence, where=where, is_partial=True, samples_share=share)
    return Split(seen, is_worse, ratio, score)


def _times(ratio: float) -> str:
    return f"at least {math.floor(ratio)} times"
