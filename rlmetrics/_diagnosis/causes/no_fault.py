"""The verdicts for a gap that no fault explains. Its KL decides their severity."""

from rlmetrics._diagnosis.cause import Cause, Observation
from rlmetrics._diagnosis.gaps import ENOUGH_TOKENS, Gaps
from rlmetrics._diagnosis.result import Numbers

EXACT = Cause(
    "exact",
    min_severity="ok",
    headline="Sampler and trainer agree",
    advice="",
    rule="No gap is above 2e-3, and the KL is under 1e-8.",
    origin="Both sides use the same float32 weights.",
)
NOISE = Cause(
    "noise",
    min_severity="ok",
    headline="Sampler and trainer disagree more than rounding usually explains",
    advice="The gaps cannot tell these apart: coarse quantisation, dropout, old weights "
    "everywhere, a stale prefix cache, a BOS or chat template that differs, a wrong RoPE base. "
    "Send the trainer's own token ids to a freshly started engine at full precision, and then put "
    "your settings back one by one.",
    rule="The gaps have no pattern. Nearly every healthy run has this cause, with the severity "
    "`ok`. The headline and the advice apply only above the first of the `kl_bands`.",
    origin="Reduced precision, quantisation, different kernels, or dropout.",
)
STALE = Cause(
    "stale",
    min_severity="ok",
    needs={"policy_lag": "to tell stale weights from noise"},
    headline="The sampler lags behind the trainer, as the run declares, and the gap is wide",
    advice="A fault without a pattern would look the same, so check once with a lag of 0. Then "
    "sync more often, or correct for the gap with importance weights.",
    rule="The gaps have no pattern, and `policy_lag` is above 0.",
    origin="Asynchronous rollouts.",
)
UNKNOWN = Cause(
    "unknown",
    min_severity="ok",
    headline="Something is off between sampler and trainer, and the cause is unclear",
    advice="Check the mask, temperature, filters and penalties.",
    rule="There are under 64 tokens, or a one-sided gap or a KL above 1 fits no rule.",
    origin="Padding inside the mask, which can also look like `position` or `some_samples`.",
)

# Two float32 implementations differ by about 1e-5, and float16 by a hundred times that.
MAX_EXACT_GAP, MAX_EXACT_KL = 2e-3, 1e-8
MAX_NOISE_KL = 1.0  # int8 activations in a small model reach 0.6
MAX_NOISE_GAP = 0.5  # the median relative gap; a few wild tokens can make the KL alone
# Below these KLs, gaps of one sign come from rounding near-certain tokens, or from learning.
MIN_ONE_SIDED_KL, MIN_ONE_SIDED_KL_UNDER_LAG = 5e-3, 5e-2
MIN_ONE_SIDED_SHARE, MIN_ONE_SIDED_TOKENS = 0.97, 24  # no biased rounding is that unanimous
MIN_LEAN = 0.8  # the mean gap over its mean size, from which nine tenths of it has one sign
MIN_FAR_SHARE = 0.1  # of all tokens; fewer far ones are outliers


def is_exact(keys: Numbers) -> bool:
    return keys["logprob_abs_diff_max"] <= MAX_EXACT_GAP and keys["gen_kl_error"] <= MAX_EXACT_KL


def describe(keys: Numbers, gaps: Gaps, hints: str) -> Observation:
    """Describe a gap in which no fault was found.

    `hints` names the arguments that would let more causes be checked.
    """
    lag, kl = keys.get("policy_lag_max"), keys["gen_kl_error"]
    if is_exact(keys):
        text = "On these tokens, sampler and trainer agree up to float32 rounding."
        return EXACT.observed(text, {"logprob_abs_diff_max": keys["logprob_abs_diff_max"]})
    if keys["compared_tokens"] < ENOUGH_TOKENS:
        text = "There are too few tokens to name a cause."
        return UNKNOWN.observed(text, advice="Record 500 or more.")
    # Against a filler of 0, every relative gap is about 1 or more, and all have the same sign.
    far = max((gaps.tally(direction, 0.5) for direction in (+1, -1)), key=lambda t: t.along)
    is_common = far.along >= max(MIN_ONE_SIDED_TOKENS, MIN_FAR_SHARE * gaps.tokens)
    is_large = kl > (MIN_ONE_SIDED_KL_UNDER_LAG if lag else MIN_ONE_SIDED_KL)
    if far.share >= MIN_ONE_SIDED_SHARE and is_common and is_large:
        text = f"{far.along / gaps.tokens:.0%} of the tokens are far apart, all in one direction."
        advice = f"Check that `mask` leaves out the padding. {UNKNOWN.advice}"
        return UNKNOWN.observed(text, {"share_far_apart": far.along / gaps.tokens}, advice=advice)
    numbers = {"relative_gap_median": gaps.typical(0.5)}
    if kl > MAX_NOISE_KL and gaps.typical(0.5) > MAX_NOISE_GAP:
        text = "The gaps are too large for rounding or a lag, and no known cause fits."
        advice = f"Check the mask, and that both sides hold the same model.{hints}"
        return UNKNOWN.observed(text, numbers, advice=advice)
    if lag:
        text = f"The sampler's weights are up to {lag:g} updates behind, and no fault was found."
        return STALE.observed(text, {"policy_lag_max": lag}, advice=STALE.advice + hints)
    if is_large:
        for likely, _, direction, _ in gaps.splits:
            moved = likely.tally(direction, 0.25)
            is_common = moved.along >= max(MIN_ONE_SIDED_TOKENS, likely.tokens / 2)
            if moved.share >= MIN_ONE_SIDED_SHARE and is_common:
                side = "higher" if direction > 0 else "lower"
                text = (
                    f"Likely tokens are consistently {side} in the trainer, "
                    "but no known cause fits."
                )
                return UNKNOWN.observed(text, numbers, advice=UNKNOWN.advice + hints)
    lean = keys["logprob_diff_mean"] / max(keys["logprob_abs_diff_mean"], 1e-300)
    signs = "The gaps go both ways"
    if abs(lean) >= MIN_LEAN:
        side = "higher" if lean > 0 else "lower"
        extent = "have one sign" if abs(lean) > 0.999 else "mostly have one sign"
        signs = (
            f"The gaps {extent}, with the trainer {side} by {abs(keys['logprob_diff_mean']):.2g}"
        )
    text = f"{signs}, in no pattern that names a cause."
    return NOISE.observed(text, numbers, advice=NOISE.advice + hints)
