"""From the evidence of a step to its diagnosis: the findings, their severities and messages."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlmetrics import _warnings
from rlmetrics._diagnosis.cause import Observation
from rlmetrics._diagnosis.causes import (
    CAUSES,
    fixed_positions,
    hidden_sampling,
    is_fault,
    measured,
    no_fault,
    outliers,
    zero_logprobs,
)
from rlmetrics._diagnosis.causes.some_samples import bad_slices
from rlmetrics._diagnosis.detector import Detector, Warn, run_detectors
from rlmetrics._diagnosis.evidence import Evidence
from rlmetrics._diagnosis.gaps import ENOUGH_TOKENS
from rlmetrics._diagnosis.places import placed
from rlmetrics._diagnosis.result import (
    SEVERITIES,
    Diagnosis,
    Finding,
    Numbers,
    Severity,
    WorstToken,
    band_of,
)
from rlmetrics._diagnosis.search import find_faults
from rlmetrics._diagnosis.tokens import Tokens

_LIKE_A_PENALTY = ("position", "later_turns", "sampling_filter")
_LEAVE_ROOM_FOR_OUTLIERS = ("temperature", "sampling_filter", "hidden_sampling")
_HINTED = ("stale", "padding", "hidden_sampling", "penalty")
_ONLY_SUMS = no_fault.UNKNOWN.observed(
    "Only sums are left of the tokens. They give the gap's size, and cannot show a fault.",
    advice="Record more log-probs.",
)
_LOW_ENTROPY = (
    "`trainer_entropy` is negative, or too low for the trainer's log-probs, so hidden sampling "
    "was not checked. Check its sign, and that it is of the same positions."
)
_ENTROPY_OF_MORE = (
    "`trainer_entropy` does not fit the trainer's log-probs: it is high where a token is "
    "certain. So hidden sampling was not checked. Take it from after any top-p or top-k mask."
)


def nothing_to_diagnose() -> Diagnosis:
    advice = "Record some, and end the step first."
    finding = Finding("unknown", "warning", "No log-probs were reported.", advice=advice)
    counts = {"compared_tokens": 0, "invalid_logprob_tokens": 0}
    return _diagnosis([finding], counts, ())


def diagnose_evidence(
    evidence: Evidence,
    kl_bands: Sequence[float],
    remembered: Observation | None = None,
    detectors: Sequence[Detector] = (),
    warn: Warn | None = None,
) -> Diagnosis:
    """Diagnose one step.

    Args:
        remembered: What `History.add` returned for this step.
        warn: Called with a topic and a message when one of `detectors` fails. By default, that
            is a Python warning.
    """
    with np.errstate(under="ignore"):  # tiny probabilities are 0, even if the user's NumPy raises
        return _diagnose(evidence, kl_bands, remembered, detectors, warn or _warn)


def _diagnose(
    evidence: Evidence,
    kl_bands: Sequence[float],
    remembered: Observation | None,
    detectors: Sequence[Detector],
    warn: Warn,
) -> Diagnosis:
    keys = evidence.keys
    count, invalid = keys["compared_tokens"], keys["invalid_logprob_tokens"]
    numbers: dict[str, float] = {"compared_tokens": int(count), "invalid_logprob_tokens": invalid}
    left_out = f" Invalid tokens left out: {invalid:,}." if invalid else ""
    if has_bad_entropy := (is_too_low := evidence.tokens.has_impossible_entropy):
        evidence = evidence.without_entropy()
    observations = _observe(evidence, remembered) if count else []
    # Rounding a log-prob to 0 looks the same, so this only ever takes the place of an alarm.
    is_hidden = any("excess_logprob_sigmas" in each.evidence for each in observations)
    if is_hidden and evidence.tokens.has_entropy_of_more:
        has_bad_entropy, evidence = True, evidence.without_entropy()
        observations = _observe(evidence, remembered)
    tokens = evidence.tokens
    if count:
        numbers["gen_kl_error"] = keys["gen_kl_error"]

    # A filter in the trainer makes the tokens that it cuts invalid. Otherwise the rest says little.
    is_filtered = any(each.cause == "sampling_filter" for each in observations)
    if invalid >= max(count, ENOUGH_TOKENS / 2) and not is_filtered:
        seen = f"{invalid:,} of {count + invalid:,} tokens are invalid."
        advice = (
            "Check for NaN in either model, and that both sides are log-probs: not losses, "
            "probabilities or logits."
        )
        finding = Finding("unknown", "error", seen, advice=advice)
        return _diagnosis([finding], numbers, evidence.worst)
    if not observations:
        seen = f"No valid tokens were compared.{left_out}"
        advice = "Check the mask, and that both are log-probs."
        return _diagnosis([Finding("unknown", "warning", seen, advice=advice)], numbers, ())

    # A run must not be stopped for a handful of tokens, for copies of them, or for one.
    is_thin = min(count, int(tokens.is_distinct.sum()) or count) < ENOUGH_TOKENS
    is_thin = is_thin or _rests_on_one_token(evidence)
    kl = keys["gen_kl_error"]
    band, totals = band_of(kl, kl_bands), f"KL {kl:.2g} over {_tokens(count)}.{left_out}"
    graded = [(_by_kl(each, kl, is_thin), each) for each in observations]
    graded.sort(key=lambda pair: (-SEVERITIES.index(pair[0][band]), -pair[1].explains))
    findings = []
    for by_kl, each in graded:
        advice = ""
        if by_kl[band] != "ok" or each.cause == "unknown":
            advice = each.advice or CAUSES[each.cause].advice
        is_like_one = each.cause in _LIKE_A_PENALTY and "positions" not in each.where
        if is_like_one and not tokens.has("token_ids"):
            advice += " A penalty can look the same; pass `token_ids` to tell."
        findings.append(_finding(each, by_kl[band], totals, advice=advice, by_kl=by_kl))
        numbers = {**each.evidence, **numbers}
    if has_bad_entropy:
        findings = _with_note(findings, _LOW_ENTROPY if is_too_low else _ENTROPY_OF_MORE)
    if measured.are_unfit(evidence.totals):
        findings = _with_note(findings, measured.UNFIT)
    for detector, each in run_detectors(detectors, tokens, keys, warn):
        words = {"headline": detector.headline, "advice": detector.advice}
        findings = [finding for finding in findings if finding.severity != "ok"]
        findings.append(_finding(each, detector.severity, totals, **words))
        findings.sort(key=_rank)
    return replace(_diagnosis(findings, numbers, evidence.worst), unchecked=_unchecked(evidence))


def _finding(found: Observation, severity: Severity, totals: str, **more: Any) -> Finding:
    seen = f"{found.text} {totals}"
    return Finding(found.cause, severity, seen, found.where, found.estimate, **more)


def _rank(finding: Finding) -> tuple[int, bool]:
    """A user's own cause says more than a grade, or than a bare list of positions."""
    is_vague = not is_fault(finding.cause) or "positions" in finding.place
    return -SEVERITIES.index(finding.severity), is_vague


def _warn(topic: str, message: str) -> None:
    _warnings.warn(message)


def _tokens(count: float) -> str:
    return "1 token" if count == 1 else f"{count:,} tokens"


def _with_note(findings: list[Finding], note: str) -> list[Finding]:
    """An argument that cannot be right must not let a fault pass as `ok`."""
    first, *others = findings
    if first.severity == "ok":
        first, others = Finding("unknown", "warning", first.seen, by_kl=first.by_kl), []
    by_kl = tuple("warning" if each == "ok" else each for each in first.by_kl)
    advice = f"{first.advice} {note}".lstrip()
    return [replace(first, advice=advice, by_kl=by_kl), *others]


def _diagnosis(
    findings: list[Finding], numbers: Numbers, worst: tuple[WorstToken, ...]
) -> Diagnosis:
    first = findings[0]
    return Diagnosis(first.cause, first.severity, numbers, first.message, tuple(findings), worst)


def _observe(evidence: Evidence, remembered: Observation | None) -> list[Observation]:
    _, keys, slices, _, tokens = evidence
    gaps, is_exact = tokens.gaps, no_fault.is_exact(keys)
    faults = []
    if gaps.tokens >= ENOUGH_TOKENS:
        local = zero_logprobs.detect(tokens) or fixed_positions.detect(evidence)
        faults = _beside(local, tokens) if local else find_faults(tokens)

    is_drifting = remembered is not None and remembered.cause == "drift"
    in_slices = bad_slices(slices, keys["logprob_abs_diff_max"])
    if not in_slices and remembered and not is_drifting:
        in_slices = [remembered]
    if in_slices:
        faults = placed(faults, in_slices)
    elif remembered and not any(each.cause == "some_samples" for each in faults):
        # Weights that are far apart imitate most faults, but no setting's effect keeps growing.
        faults = [remembered, *(each for each in faults if each.cause == "hidden_sampling")]
    others = [each for each in faults if each.cause != "hidden_sampling"]
    is_elsewhere = all(each.where.keys() & slices.keys() for each in others)
    hidden = hidden_sampling.in_a_slice(slices) if is_elsewhere else None
    if hidden and all(each.where != hidden.where for each in others):
        faults = [*others, hidden]
    faults = measured.with_measurements(faults, evidence)
    has_room = all(each.cause in _LEAVE_ROOM_FOR_OUTLIERS for each in faults)
    if has_room and not is_exact and (wild := outliers.detect(evidence, gaps)):
        faults.append(wild)
    if not (faults or is_exact or gaps.tokens):
        return [_ONLY_SUMS]
    return faults or [no_fault.describe(keys, gaps, _hints(evidence))]


def _beside(local: Observation, tokens: Tokens) -> list[Observation]:
    """A fault of single tokens, and the faults of the other tokens, which it would hide."""
    positions = local.where.get("positions")
    is_hit = np.isin(tokens.facts.position, positions) if positions else tokens.sampler == 0
    rest = tokens[~is_hit]
    others = find_faults(rest) if rest.gaps.tokens >= ENOUGH_TOKENS else []
    # Which tokens an engine accepts depends on their log-probs, so the rest are no fair draws.
    return [local, *(each for each in others if positions or each.cause != "hidden_sampling")]


def _unchecked(evidence: Evidence) -> dict[str, str]:
    needs = {cause: next(iter(CAUSES[cause].needs)) for cause in _HINTED}
    if evidence.totals["top_draws"] and not measured.are_unfit(
        evidence.totals
    ):  # the likeliest tokens show it too
        del needs["hidden_sampling"]
    return {cause: need for cause, need in needs.items() if not evidence.has(need)}


def _hints(evidence: Evidence) -> str:
    hints = [
        f"`{argument}` {purpose}"
        for cause in _HINTED
        for argument, purpose in CAUSES[cause].needs.items()
        if not evidence.has(argument)
    ]
    return f" Pass {'; '.join(hints)}." if hints else ""


def _by_kl(found: Observation, kl: float, is_thin: bool) -> tuple[Severity, ...]:
    """The severity below, between and above the bands."""
    least = CAUSES[found.cause].min_severity
    if least == "error" or found.cause == "exact":
        return least, least, least
    most: Severity = "warning" if is_thin else "error"
    if found.cause == "outliers":
        return (most if kl > outliers.MAX_ROUTINE_KL else least,) * 3
    # A filter's KL can be as small as that of rounding, so sums alone earn no `ok`.
    return "warning" if found is _ONLY_SUMS else least, "warning", most


def _rests_on_one_token(evidence: Evidence) -> bool:
    if not evidence.worst:
        return False
    gap = min(30.0, evidence.worst[0].trainer_logprob - evidence.worst[0].sampler_logprob)
    return (
        math.expm1(gap) - gap
        > 0.8 * evidence.keys["gen_kl_error"] * evidence.keys["compared_tokens"]
    )
