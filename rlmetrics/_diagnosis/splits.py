"""Judges whether a part of the tokens disagrees far more than the rest.

A token's size is the logarithm of its relative gap, `|d| / (1 - p)`, which is about the error in
its logit and so the same for likely and rare tokens. All candidates compete on one score.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from rlmetrics._diagnosis.cause import Cause, Observation
from rlmetrics._diagnosis.scores import squared_deviation
from rlmetrics._diagnosis.tokens import Tokens
from rlmetrics._state.fields import Array

GAP_FLOOR = 0.02  # below this, relative gaps are all harmless, however they compare
MIN_SIDE_TOKENS = 12  # informative ones, on each side of a split
MIN_FICKLE_TOKENS = 128  # fewer come from a handful of prompts, which an update moves one by one
MIN_SCORE = 12.0  # a log-likelihood, less what it costs to describe the split
# A free choice of samples, and any split under a lag, fits noise more easily.
MIN_FREE_RATIO = 2.3  # healthy rows of real engines differ by a factor of up to 2.2
MIN_FREE_RATIO_IF_SHORT = 10.0  # a short sample hinges on a decision or two
MIN_FREE_GAP = 0.15

_SMALLEST_GAP = 0.1  # no candidate accepts less, so a step below it is not searched


class Candidate(NamedTuple):
    """A way to split the tokens.

    Attributes:
        text: What it would show, with `{}` for "at least 3 times".
        is_worse: One entry for each token.
        min_ratio, min_gap: What the worse side's relative gap must reach without a lag.
        cost: The log of the number of such splits that could have been tried.
    """

    cause: Cause
    text: str
    is_worse: Array
    min_ratio: float
    min_gap: float
    where: Mapping[str, int] = MappingProxyType({})
    cost: float = 0.0
    is_free_choice: bool = False


class Split(NamedTuple):
    observation: Observation
    is_worse: Array
    ratio: float
    score: float
    is_free_choice: bool
    is_of_raw_gaps: bool = False


def best_split(
    tokens: Tokens, gaps: Array, sources: Sequence[Callable[[Tokens, Array], Iterable[Candidate]]]
) -> Split | None:
    """The split of the tokens that best separates large gaps from small ones.

    `gaps` are the informative tokens' own, or what a fit has left of them.
    """
    some = tokens.informative
    if len(some) < (MIN_FICKLE_TOKENS if tokens.is_fickle else 2 * MIN_SIDE_TOKENS):
        return None
    sizes = gap_sizes(some, gaps)
    if np.sort(sizes)[-MIN_SIDE_TOKENS // 2] < math.log(_SMALLEST_GAP):
        return None
    splits = [
        split._replace(is_of_raw_gaps=gaps is some.gap)
        for source in sources
        for candidate in source(tokens, sizes)
        if (split := _judged(tokens, sizes, candidate))
    ]
    best = max(splits, key=lambda split: split.score, default=None)
    if best is None or not best.is_free_choice:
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


def gap_sizes(informative: Tokens, gaps: Array) -> Array:
    sizes: Array = np.log(abs(gaps) / informative.uncertainty + GAP_FLOOR)
    return sizes


def free_choice_limits(tokens: Tokens) -> tuple[float, float]:
    return MIN_FREE_RATIO_IF_SHORT if tokens.has_short_samples else MIN_FREE_RATIO, MIN_FREE_GAP


def lag_excuses(lags: Array, chosen: Array) -> bool:
    return bool(lags[chosen].mean() > 1.25 * lags[~chosen].mean() + 0.3 > 0)


def best_cut(order: Array, sizes: Array) -> int | None:
    """The integer of `order` from which on the sizes are larger by the most, in squared error."""
    counts = np.bincount(order)
    values = counts.nonzero()[0]
    before = counts.cumsum()[values[:-1]]
    lacking = -np.bincount(order, sizes - sizes.sum() / len(sizes)).cumsum()[values[:-1]]
    gains = lacking / np.sqrt(before * (len(sizes) - before))
    gains[np.minimum(before, len(sizes) - before) < MIN_SIDE_TOKENS] = 0
    return int(values[1 + gains.argmax()]) if len(gains) and gains.max() > 0 else None


def _judged(tokens: Tokens, sizes: Array, candidate: Candidate) -> Split | None:
    cause, text, is_worse, min_ratio, min_gap, where, cost, is_free_choice = candidate
    chosen, lags = is_worse[tokens.is_informative], tokens.informative.facts.lag
    worse, better = sizes[chosen], sizes[~chosen]
    if min(len(worse), len(better)) < MIN_SIDE_TOKENS:
        return None
    high, low = worse.sum() / len(worse), better.sum() / len(better)
    gap, ratio = math.exp(high) - GAP_FLOOR, math.exp(high - low)
    if tokens.is_lagged:
        min_ratio, min_gap = free_choice_limits(tokens)
    if ratio < min_ratio or gap < min_gap or lag_excuses(lags, chosen):
        return None
    within = squared_deviation(worse) + squared_deviation(better)
    score = len(sizes) / 2 * math.log(squared_deviation(sizes) / max(within, 1e-9) + 1e-9) - cost
    if score < MIN_SCORE:
        return None
    observation = cause.observed(
        text.format(times(ratio)),
        {"relative_gap_worse": gap, "relative_gap_others": (gap + GAP_FLOOR) / ratio - GAP_FLOOR},
        where=dict(where),
        is_partial=True,
        samples_share=tokens.share_of(is_worse) if is_free_choice else 0,
    )
    return Split(observation, is_worse, ratio, score, is_free_choice)


def times(ratio: float) -> str:
    return f"at least {math.floor(ratio)} times"
