"""The sampler takes the likeliest token, and so reports a log-prob of 0 for each."""

import numpy as np

from rlmetrics._diagnosis.cause import Cause, Observation
from rlmetrics._diagnosis.tokens import Tokens

GREEDY = Cause(
    "greedy",
    headline="The sampler always takes the likeliest token",
    advice="Sample at a temperature above 0 and a top-k other than 1, which is CTranslate2's "
    "default `sampling_topk`; transformers needs `do_sample=True`. Zero padding inside the mask, "
    "in place of the sampler's log-probs, looks the same.",
    rule="The sampler is certain of its tokens, and the trainer is not.",
    origin="A temperature of 0, or a top-k of 1.",
)

MIN_INFORMATIVE_TOKENS = 12  # a converged policy is rightly certain of all the others
MIN_CERTAIN_SHARE = 0.98  # a tie between two logits leaves a greedy sampler uncertain
MIN_CERTAIN_SHARE_OF_INFORMATIVE = 0.95  # a filter leaves a single token far less often


def detect(tokens: Tokens) -> Observation | None:
    informative = tokens.informative
    if len(informative) < MIN_INFORMATIVE_TOKENS or not np.count_nonzero(tokens.is_certain):
        return None
    share, of_informative = float(tokens.is_certain.mean()), informative.is_certain.mean()
    if share < MIN_CERTAIN_SHARE or of_informative < MIN_CERTAIN_SHARE_OF_INFORMATIVE:
        return None
    text = "The sampler is certain of its tokens, where the trainer is not."
    return GREEDY.observed(text, {"share_certain": share})
