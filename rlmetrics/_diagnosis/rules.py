"""One rule per cause, each derived from how that fault acts on log-probs.

Healthy noise is not quite unbiased: one rounding of the weights meets the same phrases again and
again. So no rule rests on statistical significance alone. Each also needs an effect that noise
does not reach, however many tokens there are.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from rlmetrics._diagnosis.gaps import lean, quantile
from rlmetrics._diagnosis.result import Cause, Diagnosis, Severity
from rlmetrics._state import Totals
from rlmetrics.functional._histograms import LEVEL_STARTS, Counts, js_of_worst

_ENOUGH_TOKENS = 64
_ENOUGH_IN_A_GROUP = 12
_SEVERITY: dict[Cause, Severity] = {
    "exact": "ok",
    "outliers": "warning",  # routine in mixture-of-experts models
    "temperature": "error",
    "sampling_filter": "error",
    "shifted": "error",
    "unrelated": "error",
    "padding": "error",
}

Keys = Mapping[str, float]


class _Finding(NamedTuple):
    cause: Cause
    message: str
    evidence: Keys


def diagnose_totals(
    totals: Totals, values: Mapping[str, float | None], kl_bands: tuple[float, float]
) -> Diagnosis:
    """Diagnose a merged `LogprobMismatch` state, given with the values derived from it."""
    keys = {key: value for key, value in values.items() if value is not None}
    tokens, invalid = keys["compared_tokens"], keys["invalid_logprob_tokens"]
    evidence: dict[str, float] = {"compared_tokens": int(tokens), "invalid_logprob_tokens": invalid}
    left_out = f" {invalid} invalid tokens were left out." if invalid else ""
    if not tokens:
        message = "No valid tokens were compared. Check the mask, and that both are log-probs."
        return Diagnosis("unknown", "warning", evidence, message + left_out)

    finding = next(found for rule in _RULES if (found := rule(totals, keys)))
    kl = evidence["gen_kl_error"] = keys["gen_kl_error"]
    graded: Severity = "ok" if kl <= kl_bands[0] else "warning" if kl <= kl_bands[1] else "error"
    return Diagnosis(
        finding.cause,
        _SEVERITY.get(finding.cause, graded),
        evidence | dict(finding.evidence),
        f"{finding.message} KL {kl:.2g} over {tokens:,} tokens.{left_out}",
    )


def _exact(totals: Totals, keys: Keys) -> _Finding | None:
    """Two float32 implementations differ by about 1e-5, and float16 by a hundred times that."""
    largest = keys["logprob_abs_diff_max"]
    if largest > 2e-3 or keys["gen_kl_error"] > 1e-8:
        return None
    message = "Sampler and trainer agree up to float32 rounding."
    return _Finding("exact", message, {"logprob_abs_diff_max": largest})


def _too_thin(totals: Totals, keys: Keys) -> _Finding | None:
    if totals["tokens"] >= _ENOUGH_TOKENS:
        return None
    return _Finding("unknown", "There are too few tokens to name a cause; about 500 will do.", {})


def _neighbour_gaps(totals: Totals) -> tuple[float, float] | None:
    if (pairs := totals["pairs"]) < _ENOUGH_TOKENS / 2:
        return None
    return totals["abs_prob_gap_if_late"] / pairs, totals["abs_prob_gap_if_early"] / pairs


def _shifted(totals: Totals, keys: Keys) -> _Finding | None:
    """Each token matches the other side's neighbour far better than the token in its own place."""
    neighbours, aligned = _neighbour_gaps(totals), keys["prob_abs_diff_mean"]
    if neighbours is None or min(neighbours) >= aligned / 2:
        return None
    late, early = neighbours
    return _Finding(
        "shifted",
        f"The trainer's log-probs sit one position too {'late' if late < early else 'early'} "
        "relative to the sampler's. Check where each side is sliced: the first generated token "
        "is scored by the logits at the last prompt position.",
        {"prob_abs_diff_mean": aligned, "prob_abs_diff_mean_if_shifted": min(neighbours)},
    )


def _padding(totals: Totals, keys: Keys) -> _Finding | None:
    """Attended padding changes the context, which moves tokens both ways, in padded rows only."""
    unpadded, padded = totals["levels_by_padding"]
    if min(unpadded.sum(), padded.sum()) < _ENOUGH_IN_A_GROUP:
        return None
    clean, affected = quantile(unpadded, 0.75), quantile(padded, 0.75)
    if affected < max(0.2, 4 * clean):
        return None
    # A filter may spare a row of near-certain tokens too, but its gaps are one-sided and bounded.
    if affected < 2 and not 0.05 < lean(totals["gap_table"], +1, 0.125).share < 0.95:
        return None
    return _Finding(
        "padding",
        "Rows with a padded prompt disagree, and unpadded rows do not. Check that both sides get "
        "the attention mask, and position ids that skip the padding.",
        {"relative_gap_padded": affected, "relative_gap_unpadded": clean},
    )


def _unrelated(totals: Totals, keys: Keys) -> _Finding | None:
    """A token's own counterpart predicts it no better than some other token does."""
    correlation, gap = keys.get("prob_pearson", 1.0), keys["logprob_abs_diff_mean"]
    neighbours = _neighbour_gaps(totals)
    if correlation > 0.6 or gap < min(0.5, keys["sampler_log_ppl"] / 2):
        return None
    if neighbours and keys["prob_abs_diff_mean"] < 0.6 * min(neighbours):
        return None
    return _Finding(
        "unrelated",
        "The two sides do not score the same tokens. Check that the logits are shifted against "
        "the labels, that rows keep their order, and that both sides hold the same model.",
        {"prob_pearson": correlation, "logprob_abs_diff_mean": gap},
    )


def _outliers(totals: Totals, keys: Keys) -> _Finding | None:
    """A few tokens lie far outside the bulk of the gaps, and hold most of the divergence."""
    table = totals["gap_table"]
    bulk = quantile(table, 0.9)
    far = lean(table, +1, max(1.0, 6 * bulk)).tokens
    if not far or keys["logprob_abs_diff_max"] < 1:
        return None
    share = js_of_worst(totals["js_histogram"], far, totals["js"])[0] / totals["js"]
    if share < 0.5:
        return None
    return _Finding(
        "outliers",
        f"{far:,.0f} of the tokens carry {share:.0%} of the divergence, and the others agree. "
        "Check expert routing (replay the sampler's choices in the trainer), and look at the "
        "worst tokens for forced tokens or edits after sampling.",
        {"outlier_tokens": far, "outlier_share_of_js": share, "relative_gap_bulk": bulk},
    )


def _likely_tokens(table: Counts) -> tuple[Counts, int]:
    """The bands of the likeliest tokens, and the direction in which most of those moved."""
    likely: Counts = table[:1] if table[0].sum() >= 3 * _ENOUGH_IN_A_GROUP else table[:2]
    return likely, +1 if lean(likely, +1).share > 0.5 else -1


def _temperature(totals: Totals, keys: Keys) -> _Finding | None:
    """Scaling the logits by b moves a log-prob by about (b - 1) (log p + entropy).

    So all likely tokens move one way, and the rare ones move the other way.
    """
    table = totals["gap_table"]
    likely, direction = _likely_tokens(table)
    size = quantile(likely, 0.75)
    moved = lean(likely, direction, max(size / 8, LEVEL_STARTS[1]))
    if moved.share < 0.92 or moved.sigmas < 3.5 or size < 0.05:
        return None
    # Where the direction turns depends on the entropy, so try each set of the rarest bands.
    rare = max(
        (lean(table[band:], -direction, size / 8) for band in range(len(likely), len(table))),
        key=lambda found: found.sigmas,
    )
    # Under a strong temperature few rare tokens are drawn, but each moves further than noise could.
    far = lean(table[1:], -direction, max(0.25, size / 4)).along
    strong = size >= 0.5 and moved.share >= 0.97 and far >= max(2, 0.04 * table[1:].sum())
    if not strong and (rare.share < 0.75 or rare.sigmas < 3):
        return None
    sharper, flatter = ("trainer", "sampler")[::direction]
    return _Finding(
        "temperature",
        f"The {sharper}'s distribution is sharper than the {flatter}'s: a temperature is applied "
        f"on one side only (below 1 on the {sharper}, or above 1 on the {flatter}). Divide both "
        "sides' logits by the same temperature, and check whether the engine returns log-probs "
        "from before or after it.",
        {"likely_tokens_moved_one_way": moved.share, "rare_tokens_moved_back": rare.share},
    )


def _sampling_filter(totals: Totals, keys: Keys) -> _Finding | None:
    """Renormalising over the kept tokens raises each of them, rare or likely, and lowers none."""
    table = totals["gap_table"]
    likely, direction = _likely_tokens(table)
    others = table[len(likely) :]
    if lean(likely, direction).share < 0.6:
        return None
    # Noise hides the positions where little is cut off, so look above each size in turn.
    for size in LEVEL_STARTS[LEVEL_STARTS <= 0.25][1:]:
        moved, overall = lean(others, direction, size), lean(table, direction, size)
        common = moved.along >= 0.05 * others.sum() and overall.sigmas >= 5
        if common and moved.share >= 0.88 and moved.sigmas >= 3 and overall.share >= 0.9:
            side, other = ("trainer", "sampler")[::direction]
            return _Finding(
                "sampling_filter",
                f"The {side}'s probabilities are higher than the {other}'s for likely and rare "
                f"tokens alike: top-p, top-k or min-p is renormalised on the {side} only. Turn "
                "the filter off (top_p=1, no top_k), or apply it on both sides.",
                {
                    "tokens_moved_one_way": overall.share,
                    "sampling_importance_ratio": keys["sampling_importance_ratio"],
                },
            )
    return None


def _stale(totals: Totals, keys: Keys) -> _Finding | None:
    """Older weights look like noise, so only the reported lag can tell them apart."""
    if not (lag := keys.get("policy_lag_max")):
        return None
    return _Finding(
        "stale",
        f"The sampler's weights are up to {lag:g} updates behind, and no fault shows. If the gap "
        "is too large, sync more often, or correct for it with importance weights.",
        {"policy_lag_max": lag},
    )


def _noise(totals: Totals, keys: Keys) -> _Finding:
    """Rounding moves tokens both ways. A strong lean that fits no rule above is left unnamed."""
    likely, direction = _likely_tokens(totals["gap_table"])
    moved = lean(likely, direction, 0.125)
    evidence = {"relative_gap_median": quantile(totals["gap_table"], 0.5)}
    if moved.share >= 0.97 and moved.along >= max(_ENOUGH_IN_A_GROUP, likely.sum() / 2):
        return _Finding(
            "unknown",
            f"The likely tokens are consistently {'higher' if direction > 0 else 'lower'} in the "
            "trainer, but no known cause fits. Check temperature, filters, penalties and greedy "
            "decoding, or record more varied text.",
            evidence,
        )
    return _Finding(
        "noise",
        "The gaps go both ways, as they do from reduced precision or quantisation. If they are "
        "too large, check the sampler's precision, that its weights are synced, and pass "
        "`policy_lag` and `prompt_mask` so that staleness and padding can be told apart.",
        evidence,
    )


# The first rule that fits decides. Faults that break everything come before the subtle ones.
_RULES: tuple[Callable[[Totals, Keys], _Finding | None], ...] = (
    _exact,
    _too_thin,
    _shifted,
    _padding,
    _unrelated,
    _outliers,
    _temperature,
    _sampling_filter,
    _stale,
    _noise,
)
