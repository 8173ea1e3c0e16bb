"""The two sides' log-probs are not those of the same tokens: they are shifted, or unrelated."""

import numpy as np

from rlmetrics._diagnosis.cause import Cause, Observation
from rlmetrics._diagnosis.gaps import ENOUGH_TOKENS
from rlmetrics._diagnosis.result import Numbers
from rlmetrics._diagnosis.tokens import Tokens
from rlmetrics._state.fields import Array

SHIFTED = Cause(
    "shifted",
    headline="The two sides' log-probs are off by one token",
    advice="Check where each side is sliced: the first generated token is scored by the logits at "
    "the last prompt position.",
    rule="Each token's log-prob matches that of its neighbour on the other side.",
    origin="One side is sliced a position early or late. If the shift begins within a "
    "sample, the text was decoded and encoded again.",
)
MAX_GAP_AFTER_SHIFT = 0.5  # over the gap in place; unrelated sides give about 1


def shifted(sums: Numbers) -> Observation | None:
    """Detect a shift: each token matches the other side's neighbour far better than its own."""
    left = _gap_after_shift(sums)
    if left is None or left >= MAX_GAP_AFTER_SHIFT:
        return None
    late, early = sums["prob_gap_if_late"], sums["prob_gap_if_early"]
    return SHIFTED.observed(
        f"The trainer's log-probs sit one position too {'late' if late < early else 'early'} "
        "relative to the sampler's.",
        {"share_of_gap_left_after_shift": left},
    )


MIN_TAIL_TOKENS, MIN_TAIL_GAP = 8, 1.0  # in nats; fewer or smaller ones match a neighbour by chance


def shifted_tails(tokens: Tokens) -> Observation | None:
    """Detect samples that, from some token on, match the other side one or two places further."""
    is_far = abs(tokens.gap) > MIN_TAIL_GAP
    if not np.count_nonzero(is_far):
        return None
    samples, counts = np.unique(tokens.facts.sample[is_far], return_counts=True)
    shifted_samples = 0
    for sample in samples[2 * counts >= MIN_TAIL_TOKENS]:
        at = np.flatnonzero(tokens.facts.sample == sample)
        at = at[tokens.facts.position[at[-1]] - tokens.facts.position[at] == at[-1] - at]
        trainer, sampler = tokens.trainer[at], tokens.sampler[at]
        pairs = ((trainer, sampler), (sampler, trainer))
        shifted_samples += any(_tail_matches(*pair, by) for pair in pairs for by in (1, 2))
    if not shifted_samples:
        return None
    return SHIFTED.observed(
        f"In {shifted_samples} of the samples, the two sides slip apart by a token or two midway.",
        advice="Train on the token ids that the engine returned. Text that is decoded and encoded "
        "again can give other tokens.",
        is_partial=True,
    )


def _tail_matches(late: Array, early: Array, by: int) -> bool:
    in_place = abs(late - early)[: by - 1 : -1].cumsum()
    moved = abs(late[by:] - early[:-by])[::-1].cumsum()
    sizes = np.arange(1, len(moved) + 1)
    is_tail = (sizes >= MIN_TAIL_TOKENS) & (in_place >= MIN_TAIL_GAP * sizes)
    return bool((is_tail & (moved < MAX_GAP_AFTER_SHIFT / 2 * in_place)).any())


UNRELATED = Cause(
    "unrelated",
    headline="Sampler and trainer do not score the same tokens",
    advice="Check that the logits are shifted against the labels, that rows keep their order, that "
    "`mask` leaves out the padding, and that both sides hold the same model.",
    rule="The gaps are large, and the two sides are not correlated.",
    origin="Logits that are not shifted against the labels, reordered rows, or another model.",
)
MAX_CORRELATION = 0.6  # of the probabilities; the coarsest quantisation keeps more
MIN_GAP = 0.5  # in nats, or half of the log-perplexity if that is less
# A few fast updates can halve the correlation, and reorder tokens that are all near-certain.
MAX_CORRELATION_UNDER_LAG, MIN_GAP_UNDER_LAG = 0.25, 0.25
HUGE_GAP = 3.0  # where one side's probabilities are all tiny, one token can make them correlate
MAX_NEIGHBOUR_GAP = 1.65  # over the gap in place; more shows that each token has its counterpart


def unrelated(sums: Numbers, *, is_lagged: bool = False) -> Observation | None:
    """A token's own counterpart predicts it no better than some other token does."""
    correlation, gap = sums.get("prob_pearson", 1.0), sums["logprob_abs_diff_mean"]
    neighbour = _gap_after_shift(sums) or 1.0
    least = max(MIN_GAP_UNDER_LAG if is_lagged else 0, min(MIN_GAP, sums["sampler_log_ppl"] / 2))
    is_uncorrelated = correlation < (MAX_CORRELATION_UNDER_LAG if is_lagged else MAX_CORRELATION)
    is_far = gap > HUGE_GAP and neighbour < 1.1
    if not (is_uncorrelated or is_far) or neighbour > MAX_NEIGHBOUR_GAP or gap < least:
        return None
    return UNRELATED.observed(
        "The two sides do not score the same tokens.",
        {"prob_pearson": correlation, "logprob_abs_diff_mean": gap},
    )


def _gap_after_shift(sums: Numbers) -> float | None:
    """The probabilities' gap after the better shift by one token, over their gap in place."""
    if sums["pairs"] < ENOUGH_TOKENS / 2 or not sums["prob_gap_in_place"]:
        return None
    best: float = min(sums["prob_gap_if_late"], sums["prob_gap_if_early"])
    return best / float(sums["prob_gap_in_place"])
