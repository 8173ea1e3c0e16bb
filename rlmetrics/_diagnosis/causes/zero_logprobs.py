"""The sampler reports a log-prob of exactly 0 in place of one that it did not compute."""

import numpy as np

from rlmetrics._diagnosis.cause import Cause, Observation
from rlmetrics._diagnosis.tokens import Tokens

ZERO_LOGPROBS = Cause(
    "zero_logprobs",
    headline="The sampler reports 0 in place of some log-probs",
    advice="Turn speculative decoding off, since some engines report 0 for the tokens that it "
    "accepts. Also check that `mask` leaves out forced tokens and tools' output.",
    rule="The sampler reports exactly 0.0 for tokens that the trainer is unsure of. The "
    "finding estimates their `share`.",
    origin="Tokens that speculative decoding accepted, or forced tokens inside the mask.",
)

MAX_TRAINER_LOGPROB = -0.7  # a filter leaves a single token only where that one is likely
MIN_TOKENS = 8
MIN_INNER_SHARE = 0.5  # of them lie before a token with a log-prob; padding does not
MAX_OTHERS_GAP = 0.25  # relative; a cold sampler is also certain, but moves the other tokens too


def detect(tokens: Tokens) -> Observation | None:
    is_zero = tokens.sampler == 0
    is_odd = is_zero & (tokens.trainer < MAX_TRAINER_LOGPROB) & tokens.is_distinct
    if is_odd.sum() < MIN_TOKENS or len(others := tokens[~is_zero].informative) < MIN_TOKENS:
        return None
    index, last = tokens.sample_numbers, np.full(tokens.samples, -1)
    np.maximum.at(last, index[~is_zero], tokens.facts.position[~is_zero])
    is_inner = tokens.facts.position < last[index]
    others_gap = np.median(abs(others.gap) / others.uncertainty)
    if is_inner[is_odd].mean() < MIN_INNER_SHARE or others_gap > MAX_OTHERS_GAP:
        return None
    share = float((is_zero & (tokens.trainer < -1e-3)).mean())
    return ZERO_LOGPROBS.observed(
        f"For {share:.0%} of the tokens, the sampler reports exactly 0.0 and the trainer does not.",
        estimate={"share": share},
    )
