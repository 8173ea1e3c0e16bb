"""The cause `penalty`: one side makes the tokens that are already in a sample less likely."""

import math

import numpy as np

from rlmetrics._diagnosis.cause import Cause, Observation
from rlmetrics._diagnosis.causes.temperature import explained_by_noise
from rlmetrics._diagnosis.scores import quantile, rank_sigmas
from rlmetrics._diagnosis.temperature_fit import Fit, fit_upper_edge
from rlmetrics._diagnosis.tokens import Tokens
from rlmetrics._state.fields import Array

PENALTY = Cause(
    "penalty",
    needs={"token_ids": "to check for penalties"},
    headline="Repeated tokens are penalised on one side only",
    advice="Turn the penalties off: `repetition_penalty=1` (llama-server's `repeat_penalty`), "
    "`presence_penalty=0`, `frequency_penalty=0`.",
    rule="Tokens that already occur in their sample stand out, or hardly any token repeats.",
    origin="A repetition, presence or frequency penalty.",
)

MIN_TOKENS = 11  # of the repeated ones, and of the new ones, for a median of each
MIN_SIZE = 0.15  # in logits; a biased rounding stays below it
MIN_SIZE_UNDER_LAG = 0.3  # learning to repeat, or to stop repeating, moves repeats too
MIN_SIGMAS = 6.0  # the test runs at every step of a long run
# A strong penalty tilts the temperature's fit as well, so its residuals need only lean its way.
STRONG_SIZE, MIN_SIGMAS_IF_STRONG = 0.8, 3.0
# A temperature that explains this much spreads the gaps, so only what it leaves shows a penalty.
CLEAR_TEMPERATURE = 0.6
# A strong penalty leaves too few repeats for their ranks, but puts them beyond the new tokens.
BEYOND_QUANTILE, MIN_BEYOND, MIN_BEYOND_SHARE = 0.97, 8, 0.45

# For a penalty that forbids repeats outright:
MAX_REPEATS_UNDER_BAN = 0.05  # in ordinary text, a tenth to a half of the tokens repeat
MIN_BANNED_MASS, MIN_BANNED_SIGMAS = 0.048, 3.0  # what the sampler never draws from
# A filter acts from the first token on, and a ban grows. So early tokens must stand out.
EARLY_POSITIONS, MIN_EARLY_TOKENS, MIN_EARLY_SIGMAS = 8, 16, 2.4
WILD_GAP, MAX_WILD_SHARE = 2.5, 0.1  # a broken context moves tokens further than a ban does


def detect(tokens: Tokens, fitted: Fit) -> Observation | None:
    return _repeats_stand_out(tokens, fitted) or _repeats_are_banned(tokens, fitted)


def _repeats_stand_out(tokens: Tokens, fitted: Fit) -> Observation | None:
    """Compare repeated tokens with new ones by rank, since a penalty's size varies widely.

    Repeated tokens are also likelier, so the difference must outlast taking a temperature away.
    """
    some = tokens.informative
    repeated = some.is_repeat
    if min(repeated.sum(), (~repeated).sum()) < MIN_TOKENS or tokens.has_short_samples:
        return None
    clear = max(CLEAR_TEMPERATURE, explained_by_noise(fitted, is_disturbed=False))
    relative = (fitted.residuals if fitted.explained > clear else some.gap) / some.uncertainty
    size = quantile(relative[repeated], 0.5) - quantile(relative[~repeated], 0.5)
    if abs(size) < (MIN_SIZE_UNDER_LAG if tokens.is_lagged else MIN_SIZE):
        return None
    sign = math.copysign(1, size)
    residuals = sign * fitted.residuals / some.uncertainty
    outlasts = _are_higher(residuals, repeated) or (
        abs(size) >= STRONG_SIZE and rank_sigmas(residuals, repeated) >= MIN_SIGMAS_IF_STRONG
    )
    if not (outlasts and _are_higher(sign * relative, repeated)):
        return None
    return PENALTY.observed(
        f"Tokens that are already in their sample are less likely on the "
        f"{'sampler' if size > 0 else 'trainer'}'s side, by about {abs(size):.2g} in their logits.",
        {"repeated_token_gap": size},
        explains=0.95,
    )


def _repeats_are_banned(tokens: Tokens, fitted: Fit) -> Observation | None:
    """A repetition penalty scales the logits, so where those are large it forbids repeats."""
    share = tokens.repeat_share
    if share is None or share > MAX_REPEATS_UNDER_BAN:
        return None
    cut, sigmas = tokens.mass_cut
    is_early = tokens.informative.facts.position < EARLY_POSITIONS
    has_both = MIN_EARLY_TOKENS <= is_early.sum() < len(is_early) / 2
    if cut < MIN_BANNED_MASS or sigmas < MIN_BANNED_SIGMAS or not has_both:
        return None
    left = (fit_upper_edge(tokens) or fitted).residuals
    is_wild = (abs(left) > WILD_GAP).mean() > MAX_WILD_SHARE
    if is_wild or rank_sigmas(left, is_early) < MIN_EARLY_SIGMAS:
        return None
    return PENALTY.observed(
        "Hardly a token repeats within its sample, and the sampler raises the others more as a "
        "sample goes on.",
        {"repeated_token_share": share, "sampling_importance_ratio": 1 - cut},
        explains=0.95,
    )


def _are_higher(values: Array, chosen: Array) -> bool:
    beyond = values[chosen] > np.quantile(values[~chosen], BEYOND_QUANTILE)
    are_beyond = beyond.sum() >= MIN_BEYOND and beyond.mean() >= MIN_BEYOND_SHARE
    return bool(are_beyond) or rank_sigmas(values, chosen) >= MIN_SIGMAS
