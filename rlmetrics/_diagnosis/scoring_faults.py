"""Rules for faults in what is scored: its position, its context, or its path through the model."""

import math

from rlmetrics._diagnosis.gaps import (
    ENOUGH_IN_A_GROUP,
    ENOUGH_TOKENS,
    lean,
    typical_gap,
)
from rlmetrics._diagnosis.result import Finding, Keys
from rlmetrics._state import Totals
from rlmetrics.functional._histograms import JS_CENTRES, js_of_worst


def _neighbour_gaps(totals: Totals) -> tuple[float, float] | None:
    if (pairs := totals["pairs"]) < ENOUGH_TOKENS / 2:
        return None
    return totals["abs_prob_gap_if_late"] / pairs, totals["abs_prob_gap_if_early"] / pairs


def shifted(totals: Totals, keys: Keys) -> Finding | None:
    """Each token matches the other side's neighbour far better than the token in its own place."""
    neighbours, aligned = _neighbour_gaps(totals), keys["prob_abs_diff_mean"]
    if neighbours is None or min(neighbours) >= aligned / 2:
        return None
    late, early = neighbours
    return Finding(
        "shifted",
        f"The trainer's log-probs sit one position too {'late' if late < early else 'early'} "
        "relative to the sampler's.",
        "Check where each side is sliced: the first generated token "
        "is scored by the logits at the last prompt position.",
        {"prob_abs_diff_mean": aligned, "prob_abs_diff_mean_if_shifted": min(neighbours)},
    )


def padding(totals: Totals, keys: Keys) -> Finding | None:
    """Attended padding changes the context, which moves tokens both ways, in padded rows only."""
    unpadded, padded = totals["gaps_by_padding"]
    if min(unpadded.sum(), padded.sum()) < ENOUGH_IN_A_GROUP:
        return None
    clean, affected = typical_gap(unpadded, 0.75), typical_gap(padded, 0.75)
    # Unpadded rows of near-certain tokens alone agree under any noise, and so say little.
    least = 0.3 if unpadded[1:].sum() >= ENOUGH_IN_A_GROUP else 0.6
    if affected < max(least, 3.5 * clean):
        return None
    # A filter may spare a row of near-certain tokens too, but its gaps are one-sided and bounded.
    if affected < 2 and not 0.05 < lean(totals["gap_table"], +1, 0.125).share < 0.95:
        return None
    return Finding(
        "padding",
        "Rows with a padded prompt disagree, and unpadded rows do not.",
        "Check that both sides get the attention mask, and position ids that skip the padding.",
        {"relative_gap_padded": affected, "relative_gap_unpadded": clean},
    )


def unrelated(totals: Totals, keys: Keys) -> Finding | None:
    """A token's own counterpart predicts it no better than some other token does."""
    correlation, gap = keys.get("prob_pearson", 1.0), keys["logprob_abs_diff_mean"]
    neighbours = _neighbour_gaps(totals)
    like_a_stranger = keys["prob_abs_diff_mean"] / (min(neighbours) or 1) if neighbours else 1
    # Where one side's probabilities are all tiny, a single token can make a high correlation.
    uncorrelated = correlation < 0.6 or (gap > 3 and like_a_stranger > 0.9)
    if not uncorrelated or like_a_stranger < 0.6 or gap < min(0.5, keys["sampler_log_ppl"] / 2):
        return None
    return Finding(
        "unrelated",
        "The two sides do not score the same tokens.",
        "Check that the logits are shifted against "
        "the labels, that rows keep their order, and that both sides hold the same model.",
        {"prob_pearson": correlation, "logprob_abs_diff_mean": gap},
    )


def outliers(totals: Totals, keys: Keys) -> Finding | None:
    """A few tokens lie far outside the bulk of the gaps, and hold most of the divergence."""
    bulk = typical_gap(totals["gap_table"], 0.9)
    far_js = math.log(math.cosh(max(1.0, 6 * bulk) / 2))
    far = float(totals["js_histogram"][far_js <= JS_CENTRES].sum())
    if not 0 < far < totals["tokens"] / 10:
        return None
    share = js_of_worst(totals["js_histogram"], far, totals["js"])[0] / totals["js"]
    if share < 0.5:
        return None
    return Finding(
        "outliers",
        f"{far:,.0f} of the tokens carry {share:.0%} of the divergence, and the others agree.",
        "Check expert routing (replay the sampler's choices in the trainer), and look at the "
        "worst tokens for forced tokens or edits after sampling.",
        {"outlier_tokens": far, "outlier_share_of_js": share, "relative_gap_bulk": bulk},
    )
