"""Tries one rule per cause, each derived from how that fault acts on log-probs.

Healthy noise is not quite unbiased: one rounding of the weights meets the same phrases again and
again. So no rule rests on statistical significance alone. Each also needs an effect that noise
does not reach, however many tokens there are.
"""

from collections.abc import Callable, Mapping

from rlmetrics._diagnosis import sampling_faults, scoring_faults
from rlmetrics._diagnosis.gaps import ENOUGH_IN_A_GROUP, ENOUGH_TOKENS, Gaps
from rlmetrics._diagnosis.result import Cause, Diagnosis, Finding, Keys, Severity
from rlmetrics._state import Totals

_SEVERITY: dict[Cause, Severity] = {
    "exact": "ok",
    "outliers": "warning",  # routine in mixture-of-experts models
    "temperature": "error",
    "sampling_filter": "error",
    "shifted": "error",
    "unrelated": "error",
    "padding": "error",
}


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

    gaps = Gaps.from_table(totals["gap_table"])
    finding = next(found for rule in _RULES if (found := rule(totals, keys, gaps)))
    kl = evidence["gen_kl_error"] = keys["gen_kl_error"]
    graded: Severity = "ok" if kl <= kl_bands[0] else "warning" if kl <= kl_bands[1] else "error"
    severity = _SEVERITY.get(finding.cause, graded)
    message = f"{finding.seen} KL {kl:.2g} over {tokens:,} tokens.{left_out}"
    if severity != "ok" or finding.cause == "unknown":
        message += f" {finding.advice}"
    return Diagnosis(finding.cause, severity, evidence | dict(finding.evidence), message)


def _exact(totals: Totals, keys: Keys, gaps: Gaps) -> Finding | None:
    """Two float32 implementations differ by about 1e-5, and float16 by a hundred times that."""
    largest = keys["logprob_abs_diff_max"]
    if largest > 2e-3 or keys["gen_kl_error"] > 1e-8:
        return None
    message = "Sampler and trainer agree up to float32 rounding."
    return Finding("exact", message, "", {"logprob_abs_diff_max": largest})


def _too_thin(totals: Totals, keys: Keys, gaps: Gaps) -> Finding | None:
    if gaps.tokens >= ENOUGH_TOKENS:
        return None
    return Finding(
        "unknown", "There are too few tokens to name a cause.", "Record 500 or more.", {}
    )


def _stale(totals: Totals, keys: Keys, gaps: Gaps) -> Finding | None:
    """Older weights look like noise, so only the reported lag can tell them apart."""
    if not (lag := keys.get("policy_lag_max")):
        return None
    return Finding(
        "stale",
        f"The sampler's weights are up to {lag:g} updates behind, and no fault shows.",
        "Sync more often, or correct for the gap with importance weights.",
        {"policy_lag_max": lag},
    )


def _noise(totals: Totals, keys: Keys, gaps: Gaps) -> Finding:
    """Rounding moves tokens both ways. A strong lean that fits no rule above is left unnamed."""
    evidence = {"relative_gap_median": gaps.typical(0.5)}
    for likely, _, direction, _ in gaps.splits:
        moved = likely.lean(direction, 0.25)
        if moved.share >= 0.97 and moved.along >= max(2 * ENOUGH_IN_A_GROUP, likely.tokens / 2):
            return Finding(
                "unknown",
                f"The likely tokens are consistently {'higher' if direction > 0 else 'lower'} in "
                "the trainer, but no known cause fits.",
                "Check temperature, filters, penalties and greedy decoding.",
                evidence,
            )
    return Finding(
        "noise",
        "The gaps go both ways, as they do from reduced precision or quantisation.",
        "Check the sampler's precision and that its weights are synced. Pass `policy_lag` and "
        "`prompt_mask`, so that staleness and padding can be told from noise.",
        evidence,
    )


# The first rule that fits decides. Faults that break everything come before the subtle ones.
_RULES: tuple[Callable[[Totals, Keys, Gaps], Finding | None], ...] = (
    _exact,
    _too_thin,
    scoring_faults.shifted,
    scoring_faults.padding,
    scoring_faults.unrelated,
    scoring_faults.outliers,
    sampling_faults.temperature,
    sampling_faults.sampling_filter,
    sampling_faults.temperature_of_flat_model,
    _stale,
    _noise,
)
