"""Sampling settings, told by which way likely and rare tokens move. These need no entropy."""

from rlmetrics._diagnosis.causes import Seen
from rlmetrics._diagnosis.gaps import ENOUGH_TOKENS, LEVEL_STARTS, Gaps, Tally
from rlmetrics._diagnosis.result import Numbers


def temperature(sums: Numbers, gaps: Gaps) -> Seen | None:
    """Scaling the logits by b moves a log-prob by about (b - 1) (log p + entropy).

    So all likely tokens move one way, and the rare ones move the other way.
    """
    for likely, rarer, direction, size in gaps.splits:
        moved = likely.tally(direction, size / 8)
        # A small shift must be unanimous to stand out from a biased rounding, and a large one
        # leaves noise little room to move a token back.
        needed = 0.99 if size < 0.15 else 0.92 if size < 0.5 else 0.95
        if size < 0.05 or moved.share < needed or moved.sigmas < 3.5:
            continue
        # Where the direction turns depends on the entropy, so try each set of the rarest bands.
        backs = (rarer[band:].tally(-direction, size / 8) for band in range(len(rarer)))
        back = max(backs, key=lambda found: found.sigmas)
        # A strong temperature draws few rare tokens, but moves each further than noise could.
        far = rarer.tally(-direction, max(0.25, size / 4)).along
        strong = size >= 0.5 and moved.share >= 0.97 and far >= max(2, 0.04 * rarer.tokens)
        if strong or (back.share >= 0.8 and back.sigmas >= 3):
            shares = {"likely_moved_one_way": moved.share, "rare_moved_back": back.share}
            return _temperature_finding(direction, shares)
    return _temperature_of_flat_model(sums, gaps)


def _temperature_of_flat_model(totals: Numbers, gaps: Gaps) -> Seen | None:
    """An untrained model has no likely tokens, but one entropy: its gap is linear in log p."""
    if gaps.tokens < ENOUGH_TOKENS / 2:
        return None
    tokens, gap, logprob = gaps.tokens, totals["sum_d"], totals["sum_s"]
    logprob_spread = totals["sum_ss"] - logprob**2 / tokens
    gap_spread = totals["sum_dd"] - gap**2 / tokens
    if logprob_spread <= 1e-5 * totals["sum_ss"] or totals["sampler_log_ppl"] < 1.5:
        return None
    covariance = totals["sum_sd"] - gap * logprob / tokens
    slope = covariance / logprob_spread
    # The line must cross zero among the tokens, as one distribution cannot lie above another.
    crosses = 0.05 < gaps.tally(+1).share < 0.95
    if abs(slope) < 0.02 or slope * covariance < 0.75 * gap_spread or not crosses:
        return None
    return _temperature_finding(+1 if slope > 0 else -1, {"logit_scale": 1 + slope})


def _temperature_finding(direction: int, evidence: Numbers) -> Seen:
    sharper, flatter = ("trainer", "sampler")[::direction]
    return Seen(
        "temperature",
        f"The {sharper}'s distribution is sharper than the {flatter}'s: a temperature is applied "
        f"on one side only (below 1 on the {sharper}, or above 1 on the {flatter}).",
        evidence,
    )


def sampling_filter(gaps: Gaps, *, is_lagged: bool = False) -> Seen | None:
    """Renormalising over the kept tokens raises each of them, rare or likely, and lowers none."""
    for split in gaps.splits:
        if _cuts_everywhere(*split) or (not is_lagged and _cuts_in_places(*split[:3])):
            side = "trainer" if split.direction > 0 else "sampler"
            return filter_on(side, {"tokens_moved_one_way": gaps.tally(split.direction).share})
    return None


def filter_on(side: str, evidence: Numbers) -> Seen:
    text = (
        f"The {side}'s probabilities are raised as if others had been cut: top-p, top-k or min-p "
        f"is renormalised on the {side} only."
    )
    return Seen("sampling_filter", text, evidence, explains=0.9)


def _cuts_everywhere(likely: Gaps, rarer: Gaps, direction: int, size: float) -> bool:
    """Top-p cuts a similar mass at every position: a lot for a likely token, little for others."""
    moved, others = likely.tally(direction, size / 4), rarer.tally(direction)
    stands_out = size >= 0.25 and moved.share >= 0.95 and moved.sigmas >= 5
    follows = others.share >= 0.65 and others.sigmas >= 3
    return stands_out and follows and rarer[-2:].tally(direction).share >= 0.55


def _cuts_in_places(likely: Gaps, rarer: Gaps, direction: int) -> bool:
    """Top-k cuts much only where the entropy is high. Above the noise, all gaps are one-sided."""
    if likely.tally(direction).share < 0.6:
        return False
    for size in LEVEL_STARTS[1 : LEVEL_STARTS.index(0.5)]:
        moved, top = rarer.tally(direction, size), likely.tally(direction, size)
        both = Tally(moved.along + top.along, moved.against + top.against)
        common = moved.along >= 0.05 * rarer.tokens and moved.sigmas >= 3 and both.sigmas >= 5
        # Below the size of ordinary noise, a biased rounding can be as lopsided as nine to one.
        if common and min(moved.share, both.share) >= (0.9 if size > 0.1 else 0.95):
            return True
    return False
