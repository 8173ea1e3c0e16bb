"""All statistics of the gap between sampler and trainer."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from rlmetrics import _checks
from rlmetrics._families.base import Family, main_layout, sums
from rlmetrics._families.js_divergence import WHY_INVALID, js_values
from rlmetrics._families.values import (
    Count,
    Values,
    extreme,
    ratio,
)
from rlmetrics._inputs.convert import Data, to_tensor
from rlmetrics._inputs.masks import has_padding
from rlmetrics._inputs.samples import Samples
from rlmetrics._inputs.tokens import read_tokens
from rlmetrics._kernels.evidence import EVIDENCE, GAP_TABLE, evidence_sums
from rlmetrics._kernels.histograms import JS_BINS, js_of_worst
from rlmetrics._kernels.mismatch import SUMS, mismatch_sums
from rlmetrics._kernels.tensors import (
    masked_max,
    masked_sum,
    working_dtype,
)
from rlmetrics._kernels.tiles import Tiles
from rlmetrics._state.fields import Max, Sum
from rlmetrics._state.layout import Layout, Totals
from rlmetrics._state.measurement import Measurement


@dataclass(frozen=True)
class MismatchFamily(Family):
    tail_ratio: float = 0.01
    compile: bool = False

    name = "logprobs"
    why_invalid = WHY_INVALID
    layout: ClassVar[Layout] = main_layout(
        *sums(*SUMS, *EVIDENCE, "lag", "lag_samples"),
        Sum("js_histogram", (JS_BINS,)),
        Sum("gap_table", GAP_TABLE),
        Sum("gaps_by_padding", (2, *GAP_TABLE)),
        *(Max("largest_gap"), Max("worst_sample"), Max("largest_lag")),
    )

    def __post_init__(self) -> None:
        self._set(tail_ratio=_checks.number("tail_ratio", self.tail_ratio, above=0, below=1))
        _checks.flag("compile", self.compile)

    def measure(
        self,
        trainer_logprobs: Data,
        sampler_logprobs: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
        prompt_mask: Data | None = None,
        policy_lag: Data | float | None = None,
    ) -> Measurement:
        logprobs = {"trainer_logprobs": trainer_logprobs, "sampler_logprobs": sampler_logprobs}
        values, selected, samples = read_tokens(logprobs, mask, sample_mask, cu_seqlens)
        found = {} if policy_lag is None else _lag_sums(policy_lag, samples)
        padded = None if prompt_mask is None else has_padding("prompt_mask", prompt_mask, samples)
        if selected.numel():
            tiles = Tiles(selected, fixed_width=self.compile)
            dtype = working_dtype(*values.values())
            trainer, sampler = (tiles.cut(side).to(dtype) for side in values.values())
            segments = None if samples.segments is None else tiles.cut(samples.segments)
            found |= mismatch_sums(
                tiles,
                trainer,
                sampler,
                segments=segments,
                num_samples=samples.count,
                compile=self.compile,
            )
            found |= evidence_sums(tiles, trainer, sampler, segments=segments, padded=padded)
        return Measurement(samples.device, [self._main_part(found, samples.device)], samples.faults)

    def values(self, totals: Totals) -> Values:
        tokens = totals["tokens"]
        rare, unlikely = totals["rare"], totals["unlikely"]
        tail, bulk = self._tail_and_bulk(totals) if tokens else (None, None)
        gen_kl = totals["kl_rare"] + totals["kl_mid"] + totals["kl_likely"]
        ess = ratio(totals["ratio"] ** 2, tokens * totals["ratio_squared"])
        return {
            "compared_tokens": Count(tokens),
            **js_values(totals),
            "gen_kl_error": ratio(gen_kl, tokens),
            "policy_kl_error": ratio(totals["policy_kl"], tokens),
            "token_mult_prob_error": ratio(totals["mult_error"], tokens),
            "sampling_importance_ratio": ratio(totals["ratio"], tokens),
            "logprob_diff_mean": ratio(totals["gap"], tokens),
            "logprob_abs_diff_mean": ratio(totals["abs_gap"], tokens),
            "logprob_abs_diff_max": totals["largest_gap"] if tokens else None,
            "prob_abs_diff_mean": ratio(totals["abs_prob_gap"], tokens),
            "prob_pearson": _pearson(totals) if tokens else None,
            "ess_fraction": ess and min(ess, 1.0),
            "chi_square": ratio(totals["chi_square"], tokens),
            "max_seq_mult_prob_error": totals["worst_sample"] if tokens else None,
            "trainer_log_ppl": ratio(0 - totals["sampler_logprob"] - totals["gap"], tokens),
            "sampler_log_ppl": ratio(0 - totals["sampler_logprob"], tokens),
            "js_tail_mean": tail,
            "js_bulk_mean": bulk,
            "gen_kl_by_prob/rare": ratio(totals["kl_rare"], rare),
            "gen_kl_by_prob/mid": ratio(totals["kl_mid"], unlikely - rare),
            "gen_kl_by_prob/likely": ratio(totals["kl_likely"], tokens - unlikely),
            "policy_lag_mean": ratio(totals["lag"], totals["lag_samples"]),
            "policy_lag_max": extreme(totals["largest_lag"]),
        }

    def _tail_and_bulk(self, totals: Totals) -> tuple[float, float]:
        tokens, mean = totals["tokens"], totals["js"] / totals["tokens"]
        tail, bulk = js_of_worst(totals["js_histogram"], self.tail_ratio * tokens, totals["js"])
        tail_mean = tail / (self.tail_ratio * tokens)
        bulk_mean = bulk / ((1 - self.tail_ratio) * tokens)
        # Within one bin, the estimates may fall on the wrong sides of the mean.
        return (tail_mean, bulk_mean) if tail_mean > mean else (mean, mean)


def _pearson(totals: Totals) -> float | None:
    tokens, p, q = totals["tokens"], totals["p"], totals["q"]
    p_spread, q_spread = totals["pp"] - p * p / tokens, totals["qq"] - q * q / tokens
    if p_spread <= 1e-12 * totals["pp"] or q_spread <= 1e-12 * totals["qq"]:
        return None  # one side is constant, up to rounding
    covariance: float = totals["pq"] - p * q / tokens
    return max(-1.0, min(1.0, covariance / math.sqrt(p_spread) / math.sqrt(q_spread)))


def _lag_sums(policy_lag: Any, samples: Samples) -> dict[str, Tensor]:
    lag = to_tensor("policy_lag", policy_lag)
    lag = samples.vector("policy_lag", lag.expand(samples.count) if lag.ndim == 0 else lag)
    samples.require("policy_lag", (lag >= 0) & (lag < math.inf))
    return {
        "lag": masked_sum(lag, samples.keep),
        "lag_samples": samples.keep.sum(),
        "largest_lag": masked_max(lag, samples.keep),
    }
