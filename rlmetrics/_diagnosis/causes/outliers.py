"""A few tokens lie far outside the bulk of the gaps, and hold most of the divergence."""

import math

from rlmetrics._diagnosis.cause import Cause, Observation
from rlmetrics._diagnosis.evidence import Evidence
from rlmetrics._diagnosis.gaps import ENOUGH_TOKENS, Gaps
from rlmetrics._diagnosis.histograms import JS_CENTRES, js_of_worst

OUTLIERS = Cause(
    "outliers",
    min_severity="warning",
    headline="A few tokens disagree wildly",
    advice="Check expert routing (replay the sampler's choices in the trainer), and look at the "
    "worst tokens for forced or edited ones, text that was decoded and encoded again, padding "
    "inside the mask, or swapped rows.",
    rule="A few tokens carry most of the divergence. The finding is an error above a KL of 0.1.",
    origin="A mixture of experts (MoE) that routes differently, or forced or edited tokens.",
)

MIN_GAP = 1.0  # in nats; rounding alone moves no token by a factor of e
MIN_GAP_UNDER_LAG = 2.0  # an update moves a few rare tokens far, most of all after convergence
MIN_RATIO_TO_BULK = 6.0  # over the 90th percentile of the relative gaps, beyond any normal tail
MAX_TOKEN_SHARE = 0.1  # more tokens than that are a second bulk
MIN_DIVERGENCE_SHARE = 0.5  # with less, mending the outliers would not close the gap
# In near-certain text, one token in the tail of ordinary noise can hold half the divergence.
MIN_SHARE_OF_ONE, MIN_GAP_OF_ONE = 0.9, 3.0
MAX_ROUTINE_KL = 0.1  # mild outliers are routine in mixture-of-experts models, and no error


def detect(evidence: Evidence, gaps: Gaps) -> Observation | None:
    totals, keys, bulk = evidence.totals, evidence.keys, gaps.typical(0.9)
    is_lagged = bool(keys.get("policy_lag_max"))
    if keys["compared_tokens"] < ENOUGH_TOKENS or (is_lagged and gaps[1:].tokens < ENOUGH_TOKENS):
        return None
    least = max(MIN_GAP_UNDER_LAG if is_lagged else MIN_GAP, MIN_RATIO_TO_BULK * bulk)
    far = float(totals["js_histogram"][math.log(math.cosh(least / 2)) <= JS_CENTRES].sum())
    if not 0 < far < MAX_TOKEN_SHARE * totals["tokens"]:
        return None
    share = js_of_worst(totals["js_histogram"], far, totals["js"])[0] / totals["js"]
    is_weak = (
        far == 1 and share < MIN_SHARE_OF_ONE and keys["logprob_abs_diff_max"] < MIN_GAP_OF_ONE
    )
    if share < MIN_DIVERGENCE_SHARE or is_weak:
        return None
    verb = "carries" if far == 1 else "carry"
    return OUTLIERS.observed(
        f"{far:,.0f} of the tokens {verb} {share:.0%} of the divergence.",
        {"outlier_tokens": far, "outlier_share_of_js": share, "relative_gap_bulk": bulk},
        explains=share / 2,
    )
