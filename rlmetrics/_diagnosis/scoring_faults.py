"""Rules for faults in what is scored: its position, its context, or its path through the model."""

import math

from rlmetrics._diagnosis.gaps import ENOUGH_IN_A_GROUP, ENOUGH_TOKENS, Gaps
from rlmetrics._diagnosis.result import Finding, Numbers
from rlmetrics._kernels.histograms import JS_CENTRES, js_of_worst
from rlmetrics._state.layout import Totals


def _gap_after_shift(totals: Totals) -> float | None:
    """The probabilities' gap after the better shift by one token, over their gap in place."""
    if totals["pairs"] < ENOUGH_TOKENS / 2 or not totals["prob_gap_in_place"]:
        return None
    best: float = min(totals["prob_gap_if_late"], totals["prob_gap_if_early"])
    return best / float(totals["prob_gap_in_place"])


def shifted(totals: Totals, keys: Numbers, gaps: Gaps) -> Finding | None:
    """Each token matches the other side's neighbour far better than the token in its own place."""
    left = _gap_after_shift(totals)
    if left is None or left >= 0.5:
        return None
    late, early = totals["prob_gap_if_late"], totals["prob_gap_if_early"]
    return Finding(
        "shifted",
        f"The trainer's log-probs sit one position too {'late' if late < early else 'early'} "
        "relative to the sampler's.",
        "Check where each side is sliced: the first generated token is scored by the logits at "
        "the last prompt position.",
        {"share_of_gap_left_after_shift": left},
    )


def padding(totals: Totals, keys: Numbers, gaps: Gaps) -> Finding | None:
    """Attended padding changes the context, which moves tokens both ways, in padded rows only."""
    unpadded, padded = map(Gaps.from_table, totals["gaps_by_padding"])
    if min(unpadded.tokens, padded.tokens) < ENOUGH_IN_A_GROUP:
        return None
    clean, affected = unpadded.typical(0.75), padded.typical(0.75)
    # Unpadded rows of near-certain tokens alone agree under any noise, and so say little.
    least = 0.3 if unpadded[1:].tokens >= ENOUGH_IN_A_GROUP else 0.6
    if affected < max(least, 3.5 * clean):
        return None
    # A filter may spare a row of near-certain tokens too, but its gaps are one-sided and bounded.
    if affected < 2 and not 0.05 < gaps.tally(+1, 0.125).share < 0.95:
        return None
    return Finding(
        "padding",
        "Rows with a padded prompt disagree, and unpadded rows do not.",
        "Check that both sides get the attention mask, and position ids that skip the padding.",
        {"relative_gap_padded": affected, "relative_gap_unpadded": clean},
    )


def unrelated(totals: Totals, keys: Numbers, gaps: Gaps) -> Finding | None:
    """A token's own counterpart predicts it no better than some other token does."""
    correlation, gap = keys.get("prob_pearson", 1.0), keys["logprob_abs_diff_mean"]
    neighbour = _gap_after_shift(totals) or 1.0
    # Where one side's probabilities are all tiny, a single token can make a high correlation.
    uncorrelated = correlation < 0.6 or (gap > 3 and neighbour < 1.1)
    if not uncorrelated or neighbour > 1.65 or gap < min(0.5, keys["sampler_log_ppl"] / 2):
        return None
    return Finding(
        "unrelated",
        "The two sides do not score the same tokens.",
        "Check that the logits are shifted against the labels, that rows keep their order, that "
        "`mask` leaves out the padding, and that both sides hold the same model.",
        {"prob_pearson": correlation, "logprob_abs_diff_mean": gap},
    )


def outliers(totals: Totals, keys: Numbers, gaps: Gaps) -> Finding | None:
    """A few tokens lie far outside the bulk of the gaps, and hold most of the divergence."""
    bulk = gaps.typical(0.9)
    far_js = math.log(math.cosh(max(1.0, 6 * bulk) / 2))
    far = float(totals["js_histogram"][far_js <= JS_CENTRES].sum())
    if not 0 < far < totals["tokens"] / 10:
        return None
    share = js_of_worst(totals["js_histogram"], far, totals["js"])[0] / totals["js"]
    # In near-certain text, one token in the tail of ordinary noise can hold half the divergence.
    is_weak = far == 1 and share < 0.9 and keys["logprob_abs_diff_max"] < 3
    if share < 0.5 or is_weak:
        return None
    return Finding(
        "outliers",
        f"{far:,.0f} of the tokens carry {share:.0%} of the divergence, and the others agree.",
        "Check expert routing (replay the sampler's choices in the trainer), and look at the "
        "worst tokens for forced or edited ones, padding inside the mask, or swapped rows.",
        {"outlier_tokens": far, "outlier_share_of_js": share, "relative_gap_bulk": bulk},
    )
