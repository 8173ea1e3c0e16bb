"""All statistics of the gap between sampler and trainer, and its diagnosis."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rlmetrics import _checks
from rlmetrics._diagnosis.result import DEFAULT_KL_BANDS, Diagnosis
from rlmetrics._diagnosis.rules import diagnose_totals
from rlmetrics._inputs.convert import Data, to_tensor
from rlmetrics._inputs.masks import has_padding
from rlmetrics._inputs.samples import Samples
from rlmetrics._inputs.tokens import read_tokens
from rlmetrics._kernels.evidence import EVIDENCE, GAP_TABLE, evidence_sums
from rlmetrics._kernels.histograms import JS_BINS, js_of_worst
from rlmetrics._kernels.mismatch import SUMS, mismatch_sums
from rlmetrics._kernels.tensors import masked_max, masked_sum, working_dtype
from rlmetrics._kernels.tiles import Tiles
from rlmetrics._state import Layout, Totals
from rlmetrics.metrics._base import MergeableMetric
from rlmetrics.metrics._js_divergence import js_values
from rlmetrics.metrics._mismatch_plot import plot_mismatch
from rlmetrics.metrics._values import Count, Values, extreme, ratio


class LogprobMismatch(MergeableMetric):
    """How far the trainer's log-probs of the sampled tokens are from the sampler's, and why.

    Args:
        tail_ratio: The share of the worst tokens that `js_tail_mean` covers.
        compile: Fuse the per-token maths with `torch.compile`.

    >>> import torch
    >>> mismatch = LogprobMismatch()
    >>> mismatch.update(torch.tensor([[0.5]]).log(), torch.tensor([[0.625]]).log())
    >>> round(float(mismatch.compute()["sampling_importance_ratio"]), 5)
    0.8
    """

    _layout = Layout(
        sums=(*SUMS, *EVIDENCE, "lag", "lag_samples"),
        arrays={
            "js_histogram": (JS_BINS,),
            "gap_table": GAP_TABLE,
            "gaps_by_padding": (2, *GAP_TABLE),
        },
        maxima=("largest_gap", "worst_sample", "largest_lag"),
        checked=(
            *("trainer_logprobs", "sampler_logprobs", "mask", "sample_mask", "cu_seqlens"),
            *("prompt_mask", "policy_lag"),
        ),
    )

    def __init__(self, tail_ratio: float = 0.01, compile: bool = False, **kwargs: Any) -> None:
        tail_ratio = _checks.number("tail_ratio", tail_ratio, above=0, below=1)
        super().__init__(tail_ratio, **kwargs)
        self.tail_ratio = tail_ratio
        self._compile = _checks.flag("compile", compile)  # `compile` is a method of nn.Module

    def update(
        self,
        trainer_logprobs: Data,
        sampler_logprobs: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
        prompt_mask: Data | None = None,
        policy_lag: Data | float | None = None,
    ) -> None:
        """Add the `[batch, length]` log-probs that `mask` selects.

        Args:
            trainer_logprobs: Scored before any update on this rollout.
            prompt_mask: `[batch, prompt length]`. It lets the diagnosis compare padded rows with
                unpadded ones.
            policy_lag: Updates by which the sampler's weights are behind, per sample or for all.
        """
        logprobs = {"trainer_logprobs": trainer_logprobs, "sampler_logprobs": sampler_logprobs}
        values, selected, samples = read_tokens(logprobs, mask, sample_mask, cu_seqlens)
        found = {} if policy_lag is None else _lag_sums(policy_lag, samples)
        padded = None if prompt_mask is None else has_padding("prompt_mask", prompt_mask, samples)
        if selected.numel():
            tiles = Tiles(selected, fixed_width=self._compile)
            dtype = working_dtype(*values.values())
            trainer, sampler = (tiles.cut(side).to(dtype) for side in values.values())
            segments = None if samples.segments is None else tiles.cut(samples.segments)
            found |= mismatch_sums(
                tiles,
                trainer,
                sampler,
                segments=segments,
                num_samples=samples.count,
                compile=self._compile,
            )
            found |= evidence_sums(tiles, trainer, sampler, segments=segments, padded=padded)
        self._add(found, samples.device, samples.faults)

    def diagnose(self, kl_bands: Sequence[float] = DEFAULT_KL_BANDS) -> Diagnosis:
        """Name the cause of the gap. Like `compute`, it syncs, so call it on every rank."""
        bands = _checks.kl_bands(kl_bands)
        totals = self._synced_totals()
        return diagnose_totals(totals, self._values(totals), bands)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draw the gap's histogram and the KL by sampler probability, on two axes.

        Given results of `compute` as `val`, plot those instead. Returns the figure and its axes.
        """
        if val is not None:
            return super().plot(val, ax)
        totals = self._synced_totals()
        return plot_mismatch(totals, self._values(totals), ax)

    def _synced_totals(self) -> Totals:
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._read(self._state)

    def _values(self, totals: Totals) -> Values:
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


def diagnose(
    trainer_logprobs: Data,
    sampler_logprobs: Data,
    mask: Data | None = None,
    *,
    prompt_mask: Data | None = None,
    policy_lag: Data | float | None = None,
    sample_mask: Data | None = None,
    cu_seqlens: Data | None = None,
    kl_bands: Sequence[float] = DEFAULT_KL_BANDS,
) -> Diagnosis:
    """Say why these log-probs disagree. It looks at this rank's batch alone.

    The arguments are those of `LogprobMismatch.update`. About 500 tokens are enough.

    >>> import torch
    >>> sampler = -torch.rand(16, 32, generator=torch.Generator().manual_seed(0))
    >>> diagnose(sampler.roll(1, dims=1), sampler).cause
    'shifted'
    """
    mismatch = LogprobMismatch(sync_on_compute=False)
    mismatch.update(
        trainer_logprobs,
        sampler_logprobs,
        mask,
        prompt_mask=prompt_mask,
        policy_lag=policy_lag,
        sample_mask=sample_mask,
        cu_seqlens=cu_seqlens,
    )
    return mismatch.diagnose(kl_bands)
