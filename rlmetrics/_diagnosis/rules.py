"""Tries one rule per cause, each derived from how that fault acts on log-probs.

Healthy noise is not quite unbiased: one rounding of the weights meets the same phrases again and
again. So no rule rests on statistical significance alone. Each also needs an effect that noise
does not reach, however many tokens there are.
"""

from collections.abc import Callable, Mapping, Sequence

from rlmetrics._diagnosis import sampling_faults, scoring_faults
from rlmetrics._diagnosis.gaps import ENOUGH_IN_A_GROUP, ENOUGH_TOKENS, Gaps
from rlmetrics._diagnosis.result import Cause, Diagnosis, Finding, Numbers, Severity
from rlmetrics._state.layout import Totals

_ROUTINE_OUTLIER_KL = 0.1  # mild outliers are routine in mixture-of-experts models
_LOUDEST_NOISE_KL = 1.0  # int8 activations in a small model reach 0.6
_SEVERITY: dict[Cause, Severity] = {
    "exact": "ok",
    "outliers": "warning",
    "temperature": "error",
    "sampling_filter": "error",
    "shifted": "error",
    "unrelated": "error",
    "padding": "error",
}


def diagnose_totals(
    totals: Totals, values: Mapping[str, float | None], kl_bands: Sequence[float]
) -> Diagnosis:
    """Diagnose a merged `LogprobMismatch` state, given with the values derived from it."""
    keys = {key: value for key, value in values.items() if value is not None}
    tokens, invalid = keys["compared_tokens"], keys["invalid_logprob_tokens"]
    evidence: dict[str, float] = {"compared_tokens": int(tokens), "invalid_logprob_tokens": invalid}
    left_out = f" {invalid:,} invalid tokens were left out." if invalid else ""
    mostly_invalid = invalid >= max(tokens, ENOUGH_TOKENS / 2)
    finding = None
    if tokens:
        gaps = Gaps.from_table(totals["gap_table"])
        finding = next(found for rule in _RULES if (found := rule(totals, keys, gaps)))
        evidence["gen_kl_error"] = keys["gen_kl_error"]

    # A filter in the trainer makes the tokens that it cuts invalid. Otherwise the rest says little.
    if mostly_invalid and (finding is None or finding.cause != "sampling_filter"):
        message = (
            f"{invalid:,} of {tokens + invalid:,} tokens are invalid. Check for NaN in either "
            "model, and that both sides are log-probs: not losses, probabilities or logits."
        )
        return Diagnosis("unknown", "error", evidence, message)
    if finding is None:
        message = "No valid tokens were compared. Check the mask, and that both are log-probs."
        return Diagnosis("unknown", "warning", evidence, message + left_out)

    kl = keys["gen_kl_error"]
    graded: Severity = "ok" if kl <= kl_bands[0] else "warning" if kl <= kl_bands[1] else "error"
    severity = _SEVERITY.get(finding.cause, graded)
    if finding.cause == "outliers" and kl > _ROUTINE_OUTLIER_KL:
        severity = "error"
    message = f"{finding.seen} KL {kl:.2g} over {tokens:,} tokens.{left_out}"
    if severity != "ok" or finding.cause == "unknown":
        message += f" {finding.advice}"
    return Diagnosis(finding.cause, severity, evidence | dict(finding.evidence), message)


def _exact(totals: Totals, keys: Numbers, gaps: Gaps) -> Finding | None:
    """Two float32 implementations differ by about 1e-5, and float16 by a hundred times that."""
    largest = keys["logprob_abs_diff_max"]
    if largest > 2e-3 or keys["gen_kl_error"] > 1e-8:
        return None
    message = "On these tokens, sampler and trainer agree up to float32 rounding."
    return Finding("exact", message, "", {"logprob_abs_diff_max": largest})


def _too_thin(totals: Totals, keys: Numbers, gaps: Gaps) -> Finding | None:
    if gaps.tokens >= ENOUGH_TOKENS:
        return None
    return Finding(
        "unknown", "There are too few tokens to name a cause.", "Record 500 or more.", {}
    )


def _one_sided_part(totals: Totals, keys: Numbers, gaps: Gaps) -> Finding | None:
    """Against a filler of 0, every relative gap is about 1 or more, and all have the same sign."""
    far = max((gaps.tally(direction, 0.5) for direction in (+1, -1)), key=lambda tally: tally.along)
    if far.share < 0.97 or far.along < max(2 * ENOUGH_IN_A_GROUP, gaps.tokens / 10):
        return None
    return Finding(
        "unknown",
        f"{far.along / gaps.tokens:.0%} of the tokens are far apart, all in one direction.",
        "Check that `mask` leaves out the padding. Then check temperature, filters, penalties and "
        "greedy decoding.",
        {"share_far_apart": far.along / gaps.tokens},
    )


def _stale(totals: Totals, keys: Numbers, gaps: Gaps) -> Finding | None:
    """Older weights look like noise, so only the reported lag can tell them apart."""
    if not (lag := keys.get("policy_lag_max")):
        return None
    return Finding(
        "stale",
        f"The sampler's weights are up to {lag:g} updates behind, and no fault shows.",
        "Sync more often, or correct for the gap with importance weights.",
        {"policy_lag_max": lag},
    )


def _noise(totals: Totals, keys: Numbers, gaps: Gaps) -> Finding:
    """Rounding moves tokens both ways. A strong lean that fits no rule above is left unnamed."""
    evidence = {"relative_gap_median": gaps.typical(0.5)}
    for likely, _, direction, _ in gaps.splits:
        moved = likely.tally(direction, 0.25)
        if moved.share >= 0.97 and moved.along >= max(2 * ENOUGH_IN_A_GROUP, likely.tokens / 2):
            return Finding(
                "unknown",
                f"The likely tokens are consistently {'higher' if direction > 0 else 'lower'} in "
                "the trainer, but no known cause fits.",
                "Check temperature, filters, penalties and greedy decoding.",
                evidence,
            )
    advice = "Check that the weights are synced, that dropout is off, and the sampler's precision."
    if "policy_lag_max" not in keys:
        advice += " Pass `policy_lag` to tell stale weights from noise."
    if not totals["gaps_by_padding"].any():
        advice += " Pass `prompt_mask` to check the padding."
    if keys["gen_kl_error"] > _LOUDEST_NOISE_KL:
        seen = "The gaps are too large for rounding, and no known cause fits."
        advice = f"Check the mask, and whether some rows are shifted or swapped. {advice}"
        return Finding("unknown", seen, advice, evidence)
    seen = "The gaps go both ways, as they do from reduced precision or quantisation."
    return Finding("noise", seen, advice, evidence)


# The first rule that fits decides. Faults that break everything come before the subtle ones.
_RULES: tuple[Callable[[Totals, Numbers, Gaps], Finding | None], ...] = (
    _exact,
    _too_thin,
    scoring_faults.shifted,
    scoring_faults.padding,
    scoring_faults.unrelated,
    scoring_faults.outliers,
    sampling_faults.temperature,
    sampling_faults.sampling_filter,
    sampling_faults.temperature_of_flat_model,
    _one_sided_part,
    _stale,
    _noise,
)
