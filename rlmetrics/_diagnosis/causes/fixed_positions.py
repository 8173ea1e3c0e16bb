"""The gap is large at the same few positions of every sample."""

from collections import Counter

import numpy as np

from rlmetrics._diagnosis.cause import Observation
from rlmetrics._diagnosis.causes.split_causes import POSITION
from rlmetrics._diagnosis.evidence import Evidence
from rlmetrics._diagnosis.scores import quantile
from rlmetrics._diagnosis.splits import gap_sizes

MIN_SAMPLES = 4  # at one position; fewer large gaps meet there by chance
MIN_SHARE = 0.6  # of that position's samples; a wrong logit may hit near the right one
MIN_RATIO, MIN_GAP = 5.0, 0.3  # relative; over the upper quartile of all tokens, and in itself
MAX_POSITION_SHARE = 0.15  # more than that is a stretch, and no few positions
MIN_WORST_TOGETHER = 12  # of the 16 worst tokens, that share their position with another

_ADVICE = (
    "Look where the sequence is cut: the last token of each shard under context parallelism, the "
    "edges of chunked scoring, and speculative decoding. Also check that `mask` leaves out the "
    "padding."
)


def detect(evidence: Evidence) -> Observation | None:
    tokens = evidence.tokens
    some = tokens.informative
    if len(some) < 8 * MIN_SAMPLES or tokens.has_short_samples:
        return None
    sizes = np.exp(gap_sizes(some, some.gap))
    least = max(MIN_GAP, MIN_RATIO * quantile(sizes, 0.75))
    is_large, at = sizes > least, some.facts.position
    large, all_ = np.bincount(at, is_large), np.bincount(at)
    is_fixed = (large >= MIN_SAMPLES) & (large >= MIN_SHARE * all_)
    found = set(np.flatnonzero(is_fixed).tolist())
    if large[is_fixed].sum() < is_large.sum() / 2:
        found = set()
    if evidence.keys["compared_tokens"] > 2 * len(tokens):
        found = _among_worst(evidence, least) or found
    if not found:
        return None
    # A turn's first token feels a changed history most, and that is `later_turns`.
    starts_turn = (np.diff(tokens.facts.turn) > 0) & (np.diff(tokens.facts.sample) == 0)
    found -= set(tokens.facts.position[1:][starts_turn].tolist())
    is_stretch = len(found) > 1 and max(found) - min(found) < 2 * len(found)
    if not found or len(found) > MAX_POSITION_SHARE * (at.max() + 1) or is_stretch:
        return None
    positions = sorted(found)
    listed = ", ".join(map(str, positions[:16]))
    if len(positions) > 16:
        listed += ", ..."
    text = f"Most samples have a large gap at the same generated tokens (the first is 0): {listed}."
    return POSITION.observed(text, where={"positions": positions}, advice=_ADVICE)


def _among_worst(evidence: Evidence, least: float) -> set[int]:
    """The positions that the worst tokens share.

    In a large step, the sampled tokens seldom meet at one position. The worst ones still do.
    """
    # Copies of a sample have the same tokens with the same log-probs.
    worst = {(x.position, x.sampler_logprob, x.trainer_logprob) for x in evidence.worst}
    counts = Counter(at for at, sampler, trainer in worst if abs(trainer - sampler) > least)
    is_together = sum(n for n in counts.values() if n > 1) >= MIN_WORST_TOGETHER
    return {at for at, n in counts.items() if n > 1} if is_together else set()
