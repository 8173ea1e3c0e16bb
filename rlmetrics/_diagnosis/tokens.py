"""The sampled tokens on the host, and the sums that the causes take of any part of them."""

from functools import cached_property

import numpy as np

from rlmetrics._diagnosis.gaps import Gaps, gap_table
from rlmetrics._diagnosis.scores import quantile, shortfall
from rlmetrics._diagnosis.token_sample import TOKEN_HASHES, SampledTokens
from rlmetrics._state.fields import Array

# Above this probability, rounding the log-prob itself outweighs any error in the logits.
NEAR_CERTAIN = 0.9
FEW_CONTEXTS = 6  # pairs of log-probs; two tokens give as many, once they are rounded
SHORT_SAMPLE = 8  # informative tokens
# The optional arguments that a cause may need, and the column of `SampledTokens` that each fills.
OPTIONAL_INPUTS = {
    "policy_lag": "lag",
    "prompt_mask": "is_padded",
    "trainer_entropy": "entropy",
    "token_ids": "token",
    "cu_seqlens": "follows_in_pack",
}


class Tokens:
    """Valid tokens, ordered by sample and position. Each attribute has one entry per token.

    Attributes:
        is_distinct: It is the first with its log-probs and position. A group repeats its tokens,
            and copies are no further evidence.
        is_repeat: Its id came earlier in its sample, as far as that was sampled.
    """

    def __init__(self, facts: SampledTokens, is_distinct: Array, is_repeat: Array) -> None:
        self.facts, self.is_distinct, self.is_repeat = facts, is_distinct, is_repeat
        self.sampler, self.gap = facts.sampler, facts.gap
        self.trainer = np.minimum(facts.sampler + facts.gap, 0)

    @classmethod
    def of(cls, sampled: SampledTokens) -> "Tokens":
        place = sampled.sample << 17 | sampled.position
        valid = np.flatnonzero(np.isfinite(sampled.gap) & np.isfinite(sampled.sampler))
        order = valid[np.unique(place[valid], return_index=True)[1]]
        facts = SampledTokens(*(column[order] for column in sampled))
        sampler, gap = (x.astype(np.float16).view(np.uint16) for x in (facts.sampler, facts.gap))
        content = (facts.position << 16 | sampler) << 16 | gap
        if np.count_nonzero(is_repeat := facts.token >= 0):
            is_repeat &= ~_is_first(facts.sample << 12 | (facts.token + 1))
        return cls(facts, _is_first(content), is_repeat)

    def __len__(self) -> int:
        return len(self.gap)

    def __getitem__(self, chosen: Array) -> "Tokens":
        if len(at := chosen.nonzero()[0]) == len(self):
            return self
        facts = SampledTokens(*(column[at] for column in self.facts))
        return Tokens(facts, self.is_distinct[at], self.is_repeat[at])

    def has(self, argument: str) -> bool:
        """Whether one of `OPTIONAL_INPUTS` was given for any of these tokens."""
        return bool(np.count_nonzero(getattr(self.facts, OPTIONAL_INPUTS[argument]) >= 0))

    @cached_property
    def uncertainty(self) -> Array:
        """One minus the lower of the two probabilities."""
        uncertainty: Array = -np.expm1(np.minimum(self.trainer, self.sampler))
        return uncertainty

    @cached_property
    def is_certain(self) -> Array:
        """The sampler's log-prob is an exact 0."""
        is_certain: Array = self.sampler > -1e-6
        return is_certain

    @cached_property
    def mass_cut(self) -> tuple[float, float]:
        """The share of the trainer's mass that the sampler never draws from, and its z-score."""
        return shortfall(np.exp(self.gap[self.is_distinct].clip(max=4)))

    @cached_property
    def informative(self) -> "Tokens":
        return self[self.is_informative]

    @cached_property
    def sample_numbers(self) -> Array:
        """Each token's sample, numbered from 0."""
        numbers = np.zeros(len(self), dtype=np.int64)
        np.cumsum(self.facts.sample[1:] != self.facts.sample[:-1], out=numbers[1:])
        return numbers

    @property
    def samples(self) -> int:
        return int(self.sample_numbers[-1]) + 1 if len(self) else 0

    @cached_property
    def is_informative(self) -> Array:
        informative: Array = self.is_distinct & (self.uncertainty > 1 - NEAR_CERTAIN)
        return informative

    @cached_property
    def is_lagged(self) -> bool:
        """Learning moves log-probs in patterns of its own, so a lag calls for stronger evidence."""
        return bool((self.facts.lag > 0).any())

    @cached_property
    def has_short_samples(self) -> bool:
        """They hinge on a decision or two, which an update or a rounding moves very unevenly."""
        some = self.informative
        return len(some) < SHORT_SAMPLE * some.samples

    @cached_property
    def sampled_before(self) -> Array:
        """How many earlier tokens of its sample are among these."""
        before: Array = np.arange(len(self)) - np.searchsorted(self.facts.sample, self.facts.sample)
        return before

    @cached_property
    def repeat_share(self) -> float | None:
        """Among tokens with a dozen before them, and beyond what the ids' hashes give by chance."""
        if not self.has("token_ids"):
            return None
        before = self.sampled_before
        is_late = (before >= 12) & (self.facts.token >= 0)
        if is_late.sum() < 100:
            return None
        by_chance = -np.expm1(-before[is_late] / TOKEN_HASHES)
        return max(0.0, float((self.is_repeat[is_late] - by_chance).mean()))

    @property
    def is_fickle(self) -> bool:
        return self.is_lagged and self.has_short_samples

    @cached_property
    def has_impossible_entropy(self) -> bool:
        """A distribution that gives a token `p` has at least the entropy of a coin biased so."""
        if not self.has("trainer_entropy"):
            return False
        p = np.exp(self.trainer)
        is_open = (p > 0.05) & (p < 0.95) & np.isfinite(self.facts.entropy)
        p, entropy = p[is_open], self.facts.entropy[is_open]
        is_too_low = entropy < (-p * np.log(p) - (1 - p) * np.log1p(-p)) / 4
        return bool(is_too_low.sum() >= 8 and is_too_low.mean() > 0.75)

    @cached_property
    def has_entropy_of_more(self) -> bool:
        """A certain token leaves no entropy, unless that is from before the filter."""
        entropy = self.facts.entropy[(self.trainer > -1e-5) & np.isfinite(self.facts.entropy)]
        is_too_high = entropy > 0.02
        return bool(is_too_high.sum() >= 8 and is_too_high.mean() > 0.5)

    @cached_property
    def has_few_contexts(self) -> bool:
        """A collapsed policy meets one choice again and again, and so one rounding error."""
        some = self.informative
        cells = np.rint(some.trainer / 0.05) * 1e4 + np.rint(some.gap / 0.02)
        counts = np.sort(np.unique(cells, return_counts=True)[1])
        is_repetitive = bool(counts[-FEW_CONTEXTS:].sum() >= 0.9 * len(some))
        # An untrained model's tokens are all alike too.
        return is_repetitive and quantile(self.trainer, 0.5) >= -2.5

    def share_of(self, chosen: Array) -> float:
        """Their part of the sampler's summed `1 - p`, which is how a slice's share is known."""
        uncertainty = -np.expm1(self.sampler)
        return float(uncertainty[chosen].sum() / max(uncertainty.sum(), 1e-30))

    def in_shifted_samples(self) -> Array:
        """The tokens of samples whose probabilities match far better once one side is moved."""
        p, q, index = np.exp(self.trainer), np.exp(self.sampler), self.sample_numbers
        in_place, late, early = (
            np.bincount(index[1:], abs(gap) * self._is_pair, index[-1] + 1)
            for gap in (p[1:] - q[1:], p[1:] - q[:-1], p[:-1] - q[1:])
        )
        is_shifted: Array = np.minimum(late, early) < in_place / 2
        return is_shifted[index]

    @cached_property
    def _is_pair(self) -> Array:
        is_pair: Array = (np.diff(self.facts.position) == 1) & (np.diff(self.facts.sample) == 0)
        return is_pair

    def without_entropy(self) -> "Tokens":
        facts = self.facts._replace(entropy=np.full(len(self), np.nan))
        return Tokens(facts, self.is_distinct, self.is_repeat)

    @cached_property
    def gaps(self) -> Gaps:
        distinct = self.is_distinct
        return Gaps.from_table(gap_table(self.sampler[distinct], self.gap[distinct]))

    @cached_property
    def sums(self) -> dict[str, float]:
        """The sums that `misaligned` and `temperature.by_signs` read."""
        p, q = np.exp(self.trainer), np.exp(self.sampler)
        is_pair = self._is_pair
        s, d = self.sampler[self.is_distinct], self.gap[self.is_distinct]
        count = max(1, len(self))
        sums = {
            # How well the probabilities agree in place, and would if one side moved by a token.
            "pairs": is_pair.sum(),
            "prob_gap_in_place": abs(p[1:] - q[1:])[is_pair].sum(),
            "prob_gap_if_late": abs(p[1:] - q[:-1])[is_pair].sum(),
            "prob_gap_if_early": abs(p[:-1] - q[1:])[is_pair].sum(),
            "sum_s": s.sum(),
            "sum_d": d.sum(),
            "sum_ss": (s * s).sum(),
            "sum_dd": (d * d).sum(),
            "sum_sd": (s * d).sum(),
            "logprob_abs_diff_mean": abs(self.gap).sum() / count,
            "sampler_log_ppl": -self.sampler.sum() / count,
        }
        p, q = p - p.sum() / count, q - q.sum() / count
        if (spread := (p * p).sum() * (q * q).sum()) > 1e-24:
            sums["prob_pearson"] = (p * q).sum() / np.sqrt(spread)
        return {name: float(value) for name, value in sums.items()}


def _is_first(values: Array) -> Array:
    is_first = np.zeros(len(values), dtype=bool)
    is_first[np.unique(values, return_index=True)[1]] = True
    return is_first
