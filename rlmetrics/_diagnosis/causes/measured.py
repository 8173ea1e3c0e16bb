"""What the sampler's k likeliest tokens measure directly, over all tokens of a step."""

import math
from dataclasses import replace

from rlmetrics._diagnosis.cause import Observation
from rlmetrics._diagnosis.causes.greedy import GREEDY
from rlmetrics._diagnosis.causes.hidden_sampling import HIDDEN_SAMPLING
from rlmetrics._diagnosis.causes.penalty import PENALTY
from rlmetrics._diagnosis.causes.sampling_filter import SAMPLING_FILTER
from rlmetrics._diagnosis.causes.temperature import MIN_LOG_RATIO, TEMPERATURE
from rlmetrics._diagnosis.evidence import Evidence
from rlmetrics._diagnosis.gaps import ENOUGH_TOKENS
from rlmetrics._state.layout import FieldTotals

MIN_EXPLAINED = 0.6  # of the squared gaps between a position's tokens; noise tilts them far less
MIN_CUT_SHARE = 0.05  # of the positions; a few may have a banned token, such as an early stop
MIN_SIGMAS = 5.0  # the tests run at every step of a long run
MIN_SHIFT = 0.08  # of the expected count; a temperature of 0.9 gives about as much
MIN_GREEDY_SHARE = 0.99  # a tie between two logits may go to the other

_SETTINGS = ("temperature", "sampling_filter", "hidden_sampling", "penalty", "greedy")


UNFIT = (
    "The likeliest tokens do not fit the sampled ones, and are left out. Check that they are "
    "log-probs, of the same positions and at the same temperature."
)


def are_unfit(totals: FieldTotals) -> bool:
    """Whether the top log-probs contradict the sampled ones.

    A tenth of the positions is more than ties and rounding explain.
    """
    return bool(10 * totals["top_unfit"] > totals["top_given"])


def with_measurements(faults: list[Observation], evidence: Evidence) -> list[Observation]:
    """Replace guesses by measurements of the same cause, unless a fault has a place."""
    totals = evidence.totals
    if are_unfit(totals):
        return faults
    if any(each.is_partial or each.where or each.cause not in _SETTINGS for each in faults):
        return faults
    found = {each.cause: each for each in faults}
    if totals["top_tokens"] >= ENOUGH_TOKENS and "greedy" not in found:
        is_lagged = bool(evidence.keys.get("policy_lag_max"))
        scaled = _temperature(totals, is_known="temperature" in found, is_lagged=is_lagged)
        found |= {each.cause: each for each in (scaled, _cut(totals)) if each}
    if totals["top_draws"] >= ENOUGH_TOKENS and (drawn := _draws(evidence)):
        if drawn.cause != "hidden_sampling":  # it explains why the tokens looked off-policy
            found.pop("hidden_sampling", None)
        found.setdefault(drawn.cause, drawn)
    return list(found.values())


def _temperature(totals: FieldTotals, *, is_known: bool, is_lagged: bool) -> Observation | None:
    xx, xy, yy = (totals[name] for name in ("top_xx", "top_xy", "top_yy"))
    if not (xx > 0 and xy > 0):
        return None
    value = xx / xy
    explained = (1 / value - 1) ** 2 * xx / max(xx - 2 * xy + yy, 1e-30)
    # Learning sharpens a policy as a temperature does, so under a lag this names none by itself.
    is_clear = explained >= MIN_EXPLAINED and (is_known or not is_lagged)
    if not is_clear or abs(math.log(value)) < MIN_LOG_RATIO:
        return None
    return TEMPERATURE.observed(
        f"In the top tokens, the sampler's temperature is {value:.2f} times the trainer's.",
        {"explained_by_temperature": explained},
        estimate={"temperature": value},
    )


def _cut(totals: FieldTotals) -> Observation | None:
    cuts = {"sampler": totals["top_cut"], "trainer": totals["top_trainer_cut"]}
    side = max(cuts, key=cuts.__getitem__)
    share = cuts[side] / totals["top_tokens"]
    # With the same filter on both sides, rounding moves a token across the limit either way.
    if share < MIN_CUT_SHARE or min(cuts.values()) > cuts[side] / 4:
        return None
    return SAMPLING_FILTER.observed(
        f"At {share:.0%} of the positions, only the {side} has cut some of the likeliest tokens.",
        estimate={"cut_fraction": share},
        explains=0.9,
    )


def _draws(evidence: Evidence) -> Observation | None:
    """Compare what was drawn with the chances that the sampler itself reported."""
    totals = evidence.totals
    # Copies of a sample repeat one draw.
    distinct = min(1.0, evidence.distinct_samples / max(1, totals["compared_samples"]))

    def test(name: str) -> tuple[float, float, str]:
        seen, due, variance = (totals[f"top_{name}_{x}"] for x in ("seen", "due", "variance"))
        sigmas = (seen - due) * math.sqrt(distinct / max(variance, 1.0))
        told = f"{seen:,.0f} times, where the sampler's log-probs give {due:,.0f}."
        is_sizeable = abs(seen - due) >= MIN_SHIFT * due
        return sigmas if is_sizeable else 0.0, seen, told

    (first, firsts, of_first), (repeat, _, of_repeats) = test("first"), test("repeat")
    if first >= MIN_SIGMAS and firsts >= MIN_GREEDY_SHARE * totals["top_draws"]:
        text = f"The likeliest token was drawn at nearly every position: {of_first}"
        return GREEDY.observed(text, {"likeliest_token_sigmas": first})
    # A hotter sampler also draws fewer repeats, but it avoids the likeliest token more.
    if repeat <= -MIN_SIGMAS and repeat < first:
        text = f"A likely token that is already in its sample was drawn {of_repeats}"
        found = PENALTY.observed(text, {"repeated_token_sigmas": repeat})
        return replace(found, advice=f"{PENALTY.advice} These log-probs are from before them.")
    if abs(first) >= MIN_SIGMAS:
        text = f"The likeliest token was drawn {of_first}"
        return HIDDEN_SAMPLING.observed(text, {"likeliest_token_sigmas": first}, explains=0.0)
    return None
