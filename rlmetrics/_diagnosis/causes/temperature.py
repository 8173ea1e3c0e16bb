"""The two sides divide their logits by different temperatures."""

import math

from rlmetrics._diagnosis.cause import PROCESSED_LOGPROBS, Cause, Observation
from rlmetrics._diagnosis.gaps import ENOUGH_TOKENS, Gaps
from rlmetrics._diagnosis.result import Numbers
from rlmetrics._diagnosis.temperature_fit import Fit
from rlmetrics._diagnosis.tokens import Tokens

TEMPERATURE = Cause(
    "temperature",
    headline="Sampler and trainer use different temperatures",
    advice="Divide both sides' logits by the same temperature. By default, engines return "
    f"log-probs from before it; ask for those after it, with {PROCESSED_LOGPROBS}. A logit soft "
    "cap on one side looks the same.",
    rule="The gap is linear in the log-prob and the entropy. The finding estimates "
    "`temperature`, the sampler's divided by the trainer's.",
    origin="The trainer omits the temperature, or the engine reports log-probs from before it.",
)

MIN_SIGMAS = 6.0  # the test runs at every step of a long run
MIN_LOG_RATIO = 0.04  # of the two temperatures; nobody sets a temperature of 0.97
MIN_LOG_RATIO_IF_DISTURBED = 0.08  # a lag or a penalty tilts the fit too
# Noise never looks like a colder sampler, so the fit need explain only this share of the gaps.
MIN_EXPLAINED_IF_COLDER, MIN_EXPLAINED_IF_COLDER_AND_DISTURBED = 0.15, 0.42
MIN_EXPLAINED_IF_FICKLE = 0.85  # one update can sharpen all of a small task

# Without the entropy, the signs of the gaps decide:
MIN_SHIFT, MIN_SHIFT_SIGMAS = 0.05, 3.5  # the likely tokens' relative gap
MIN_BACK_SHARE, MIN_BACK_SIGMAS = 0.8, 3.0  # the rare tokens that move the other way
# A strong temperature draws few rare tokens, but moves each further than noise could.
STRONG_SHIFT, MIN_STRONG_SHARE, MIN_FAR_SHARE = 0.5, 0.97, 0.04
# An untrained model has no likely tokens. Its gaps must lie on a line in the log-prob.
MIN_FLAT_LOG_PPL, MIN_FLAT_SLOPE, MIN_FLAT_EXPLAINED = 1.5, 0.02, 0.75


def detect(tokens: Tokens, fitted: Fit | None, *, beside_penalty: bool) -> Observation | None:
    if fitted is None:
        return None if tokens.is_lagged else by_signs(tokens.sums, tokens.gaps)
    is_disturbed = tokens.is_lagged or beside_penalty
    least = MIN_LOG_RATIO_IF_DISTURBED if is_disturbed else MIN_LOG_RATIO
    if abs(fitted.log_temperature) < (least if fitted.has_entropy or tokens.is_lagged else 0):
        return None
    is_clear = fitted.temperature_sigmas >= MIN_SIGMAS
    is_clear &= fitted.explained >= explained_by_noise(fitted, is_disturbed=is_disturbed)
    if tokens.is_fickle and fitted.log_temperature > 0:
        is_clear &= fitted.explained >= MIN_EXPLAINED_IF_FICKLE
    signs = None
    if not fitted.has_entropy and not beside_penalty and (is_clear or not tokens.is_lagged):
        signs = by_signs(tokens.sums, tokens.gaps)
    if not (is_clear if fitted.has_entropy else signs):
        return None
    value = math.exp(fitted.log_temperature)
    sharper, flatter = ("sampler", "trainer") if value < 1 else ("trainer", "sampler")
    text = (
        f"The {sharper}'s distribution is sharper than the {flatter}'s: the sampler's temperature "
        f"is {'about' if fitted.has_entropy else 'roughly'} {value:.2f} times the trainer's."
    )
    if not fitted.has_entropy:
        text += " Pass `trainer_entropy` for a closer value."
    return TEMPERATURE.observed(
        text,
        {"explained_by_temperature": fitted.explained, **(signs.evidence if signs else {})},
        estimate={"temperature": value},
    )


def explained_by_noise(fitted: Fit, *, is_disturbed: bool) -> float:
    """The largest share of the gaps that the fit could explain with no temperature at work.

    A token that noise made likelier is drawn more often, and then looks rarer to the trainer. So
    noise and learning tilt the line as a hotter sampler would. Such a tilt explains about as much
    of the gaps as it is steep, and a real temperature far more.
    """
    tilt = -math.expm1(-fitted.log_temperature)
    if tilt < 0:
        return MIN_EXPLAINED_IF_COLDER_AND_DISTURBED if is_disturbed else MIN_EXPLAINED_IF_COLDER
    return min(0.9, 0.45 + 1.5 * tilt) if is_disturbed else min(0.9, 0.2 + 1.6 * tilt)


def by_signs(sums: Numbers, gaps: Gaps) -> Observation | None:
    """Detect a temperature from the signs of the gaps.

    Scaling the logits by b moves a log-prob by about (b - 1) (log p + entropy).

    So all likely tokens move one way, and the rare ones move the other way.
    """
    for likely, rarer, direction, size in gaps.splits:
        moved = likely.tally(direction, size / 8)
        # A small shift must be unanimous to stand out from a biased rounding, and a large one
        # leaves noise little room to move a token back.
        needed = 0.99 if size < 0.15 else 0.92 if size < 0.5 else 0.95
        if size < MIN_SHIFT or moved.share < needed or moved.sigmas < MIN_SHIFT_SIGMAS:
            continue
        # Where the direction turns depends on the entropy, so try each set of the rarest bands.
        backs = (rarer[band:].tally(-direction, size / 8) for band in range(len(rarer)))
        back = max(backs, key=lambda found: found.sigmas)
        far = rarer.tally(-direction, max(0.25, size / 4)).along
        is_strong = size >= STRONG_SHIFT and moved.share >= MIN_STRONG_SHARE
        is_strong &= far >= max(2, MIN_FAR_SHARE * rarer.tokens)
        if is_strong or (back.share >= MIN_BACK_SHARE and back.sigmas >= MIN_BACK_SIGMAS):
            shares = {"likely_moved_one_way": moved.share, "rare_moved_back": back.share}
            return _one_side_is_sharper(direction, shares)
    return _in_flat_model(sums, gaps)


def _in_flat_model(sums: Numbers, gaps: Gaps) -> Observation | None:
    if gaps.tokens < ENOUGH_TOKENS / 2 or sums["sampler_log_ppl"] < MIN_FLAT_LOG_PPL:
        return None
    tokens, gap, logprob = gaps.tokens, sums["sum_d"], sums["sum_s"]
    logprob_spread = sums["sum_ss"] - logprob**2 / tokens
    gap_spread = sums["sum_dd"] - gap**2 / tokens
    if logprob_spread <= 1e-5 * sums["sum_ss"]:
        return None
    covariance = sums["sum_sd"] - gap * logprob / tokens
    slope = covariance / logprob_spread
    is_line = abs(slope) >= MIN_FLAT_SLOPE and slope * covariance >= MIN_FLAT_EXPLAINED * gap_spread
    # The line must cross zero among the tokens, as one distribution cannot lie above another.
    if not is_line or not 0.05 < gaps.tally(+1).share < 0.95:
        return None
    return _one_side_is_sharper(+1 if slope > 0 else -1, {"logit_scale": 1 + slope})


def _one_side_is_sharper(direction: int, evidence: Numbers) -> Observation:
    sharper, flatter = ("trainer", "sampler")[::direction]
    return TEMPERATURE.observed(
        f"The {sharper}'s distribution is sharper than the {flatter}'s: a temperature is applied "
        f"on one side only (below 1 on the {sharper}, or above 1 on the {flatter}).",
        evidence,
    )
