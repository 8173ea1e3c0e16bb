"""The keys of the mismatch. `d` is the trainer's log-prob less the sampler's, and `r = exp(d)`."""

import math

from rlmetrics._diagnosis.causes.measured import are_unfit
from rlmetrics._diagnosis.histograms import js_of_worst
from rlmetrics._state.layout import FieldTotals
from rlmetrics.metrics._keys import BAD_LOGPROB, Count, Key

# `JSDivergence` has the same fields, and these keys too.
JS_ERROR = Key(
    "js_divergence_error", "`log cosh(d/2)`", lambda t: t["js"] / t["tokens"], per_slice=True
)
JS_BOUNDED = Key(
    "js_divergence_bounded",
    "`sum(w g) / sum(w)`, with `w = (1 + r)/2` and `g = (d/2) tanh(d/2) - log cosh(d/2)`",
    lambda t: min(t["weighted_js"] / ((t["tokens"] + t["ratio"]) / 2), math.log(2)),
)
INVALID_LOGPROBS = Key(
    "invalid_logprob_tokens",
    "invalid tokens under the mask",
    lambda t: int(t["selected"] - t["tokens"]),
    why_invalid=f"tokens have {BAD_LOGPROB}",
)


def _gen_kl(totals: FieldTotals) -> float:
    """A slice has only the plain sum, and a state of the first release only the three parts."""
    total: float = totals["kl_rare"] + totals["kl_mid"] + totals["kl_likely"] or totals["gen_kl"]
    return total


def _pearson(totals: FieldTotals) -> float | None:
    tokens, p, q = totals["tokens"], totals["p"], totals["q"]
    p_spread, q_spread = totals["pp"] - p * p / tokens, totals["qq"] - q * q / tokens
    if p_spread <= 1e-12 * totals["pp"] or q_spread <= 1e-12 * totals["qq"]:
        return None  # one side is constant, up to rounding
    covariance: float = totals["pq"] - p * q / tokens
    return max(-1.0, min(1.0, covariance / math.sqrt(p_spread) / math.sqrt(q_spread)))


def _tail_and_bulk(totals: FieldTotals) -> tuple[float, float]:
    tokens, share, mean = totals["tokens"], totals["tail_ratio"], totals["js"] / totals["tokens"]
    if "tail_and_bulk" not in totals:  # two keys read it
        totals["tail_and_bulk"] = js_of_worst(totals["js_histogram"], share * tokens, totals["js"])
    tail, bulk = totals["tail_and_bulk"]
    tail_mean, bulk_mean = tail / (share * tokens), bulk / ((1 - share) * tokens)
    # Within one bin, the estimates may fall on the wrong sides of the mean.
    return (tail_mean, bulk_mean) if tail_mean > mean else (mean, mean)


def _has_spread(totals: FieldTotals) -> bool:
    """A state of the first release has tokens whose spread and samples' ratios are not known."""
    return bool(0 < totals["gaps"].count == totals["tokens"])


def _sample_ess(totals: FieldTotals) -> float:
    effective = math.exp(2 * totals["sample_ratio"] - totals["sample_ratio_squared"])
    return min(1.0, effective / float(totals["compared_samples"]))


KEYS = (
    Key(
        "compared_tokens",
        "valid tokens under the mask",
        lambda t: Count(t["tokens"]),
        per_slice=True,
    ),
    JS_ERROR,
    JS_BOUNDED,
    INVALID_LOGPROBS,
    Key(
        "gen_kl_error",
        "`exp(d) - 1 - d`, which estimates KL(sampler, trainer)",
        lambda t: _gen_kl(t) / t["tokens"],
        per_slice=True,
    ),
    Key(
        "policy_kl_error",
        "`exp(-d) - 1 + d`, a KL only for small gaps",
        lambda t: t["policy_kl"] / t["tokens"],
    ),
    Key(
        "token_mult_prob_error",
        "`exp(abs(d))`, the factor between the two probabilities",
        lambda t: t["mult_error"] / t["tokens"],
    ),
    Key(
        "sampling_importance_ratio", "the importance ratio `r`", lambda t: t["ratio"] / t["tokens"]
    ),
    Key("logprob_diff_mean", "the gap `d`", lambda t: t["gap"] / t["tokens"]),
    Key("logprob_abs_diff_mean", "`abs(d)`", lambda t: t["abs_gap"] / t["tokens"], per_slice=True),
    Key(
        "logprob_abs_diff_max",
        "largest `abs(d)`",
        lambda t: t["largest_gap"] if t["tokens"] else None,
    ),
    Key(
        "prob_abs_diff_mean",
        "absolute difference of the two probabilities",
        lambda t: t["abs_prob_gap"] / t["tokens"],
    ),
    Key(
        "prob_pearson", "correlation of the two probabilities; absent if one is constant", _pearson
    ),
    Key(
        "ess_fraction",
        "`mean(r)^2 / mean(r^2)`, untruncated",
        lambda t: min(t["ratio"] ** 2 / (t["tokens"] * t["ratio_squared"]), 1.0),
    ),
    Key(
        "chi_square",
        "`(r - 1)^2`, which estimates the chi-square divergence",
        lambda t: t["chi_square"] / t["tokens"],
    ),
    Key(
        "max_seq_mult_prob_error",
        "the worst sample's `token_mult_prob_error`",
        lambda t: t["worst_sample"] if t["tokens"] else None,
    ),
    Key(
        "trainer_log_ppl",
        "minus the trainer's log-prob",
        lambda t: (0 - t["sampler_logprob"] - t["gap"]) / t["tokens"],
    ),
    Key(
        "sampler_log_ppl",
        "minus the sampler's log-prob",
        lambda t: (0 - t["sampler_logprob"]) / t["tokens"],
    ),
    Key(
        "js_tail_mean",
        "`js_divergence_error` of the worst `tail_ratio` of the tokens",
        lambda t: _tail_and_bulk(t)[0],
    ),
    Key("js_bulk_mean", "`js_divergence_error` without that tail", lambda t: _tail_and_bulk(t)[1]),
    Key(
        "gen_kl_by_prob/rare",
        "`gen_kl_error` where the sampler's probability is under 0.01",
        lambda t: t["kl_rare"] / t["rare"],
    ),
    Key(
        "gen_kl_by_prob/mid",
        "`gen_kl_error` where the sampler's probability is from 0.01 to under 0.5",
        lambda t: t["kl_mid"] / (t["unlikely"] - t["rare"]),
    ),
    Key(
        "gen_kl_by_prob/likely",
        "`gen_kl_error` where the sampler's probability is 0.5 or more",
        lambda t: t["kl_likely"] / (t["tokens"] - t["unlikely"]),
    ),
    Key(
        "policy_lag_mean",
        "`policy_lag` per sample, where it is known. Of lags per token, a sample has the mean",
        lambda t: t["lag"] / t["lag_samples"],
        per_slice=True,
    ),
    Key("policy_lag_max", "largest lag", lambda t: t["largest_lag"]),
    Key(
        "logprob_diff_std",
        "population standard deviation of `d`",
        lambda t: t["gaps"].std if _has_spread(t) else None,
    ),
    Key(
        "ratio_outside_fraction",
        "share with `r` outside `ratio_bounds`",
        lambda t: t["outside"] / t["tokens"] if _has_spread(t) else None,
    ),
    Key(
        "seq_ess_fraction",
        "`ess_fraction` of the samples' ratios `exp(sum d)`, unclamped",
        lambda t: _sample_ess(t) if _has_spread(t) else None,
    ),
    Key(
        "duplicate_sample_fraction",
        "share of a step's samples that copy another, so 7/8 for groups of 8 equal ones. Samples "
        "are compared by `token_ids`, or else by their log-probs. Above 512 distinct samples, it "
        "is estimated from 512 of them",
        lambda t: t["copies"] / t["hashed_samples"],
    ),
    Key(
        "js_divergence_top_k",
        "Jensen-Shannon divergence over the sampler's top-k tokens and one outcome for the rest; "
        "a lower bound of the true one",
        lambda t: None if are_unfit(t) else t["top_js"] / t["top_tokens"],
    ),
)
