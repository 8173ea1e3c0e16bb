"""The optimisation breaks down: values that are not finite, or that leave their range."""

from rlmetrics._health import inputs
from rlmetrics._health.check import Check, Rows, Symptom, from_to, symptom
from rlmetrics._health.series import CHUNK_ROWS, quantile

# Under float16, the loss scaler skips a few first updates and a rare later one by design.
MIN_BAD_GRADIENTS = 3  # of the last ten rows
SCALER_ROWS = 10
# An engine may fail to score a few samples, now and then.
MIN_INVALID_LOGPROBS, INVALID_LOGPROB_ROWS = 0.1, 3

MIN_HIGH_ROWS = 4  # of the last five; healthy runs have single spikes of 20 times
MIN_GRADIENT_FACTOR = 10.0  # over a high quantile, since steps without signal have a norm near 0
MIN_KL_FACTOR, MIN_KL = 20.0, 1.0  # a healthy KL starts at 0, and so grows manyfold

_NAMES = {
    "reward": "the reward",
    "ref_kl": "the reference KL",
    "entropy": "the entropy",
}


def _nonfinite(rows: Rows) -> Symptom | None:
    latest, bad = rows.latest, rows.series(inputs.BAD_GRADIENTS)
    has_bad_gradients = bool(latest.get(inputs.BAD_GRADIENTS))
    if keys := inputs.nonfinite_keys(latest):
        what = dict.fromkeys(
            _NAMES.get(key, "the loss") for key in keys if key != "invalid_rewards"
        )
        if has_bad_gradients:
            what["the gradients"] = None
        texts = [f"Not finite: {', '.join(what)}."] if what else []
        if count := latest.get("invalid_rewards"):
            texts.append(
                f"{count:.0f} rewards are NaN or infinite. They are left out, and counted as "
                "`invalid_rewards`."
            )
        severity = "warning" if keys == ["invalid_rewards"] and "reward" in latest else "error"
        return symptom(" ".join(texts), rows.step, None, 1.0, severity=severity)
    recent = bad.values[-10:]
    if (
        not has_bad_gradients
        or sum(recent) < MIN_BAD_GRADIENTS
        or (bad.least and bad.rows < SCALER_ROWS)
    ):
        return _invalid_logprobs(rows)
    text = (
        f"The gradients were NaN or infinite in {sum(recent):.0f} of the last {len(recent)} rows."
    )
    since, is_constant = bad.steps[recent.index(1) - len(recent)], all(recent[-MIN_BAD_GRADIENTS:])
    share = sum(recent) / len(recent)
    return symptom(text, since, None, share, severity="error" if is_constant else "warning")


def _invalid_logprobs(rows: Rows) -> Symptom | None:
    shares = rows.series(inputs.INVALID_LOGPROBS)
    recent = shares.values[-INVALID_LOGPROB_ROWS:]
    if len(recent) < INVALID_LOGPROB_ROWS or min(recent) < MIN_INVALID_LOGPROBS:
        return None
    text = (
        f"{recent[-1]:.0%} of the tokens have a log-prob that is missing, not finite or above 0. "
        "They are left out, and counted as `invalid_logprob_tokens`."
    )
    return symptom(text, shares.steps[-len(recent)], None, recent[-1], severity="warning")


NONFINITE = Check(
    "nonfinite",
    _nonfinite,
    needs=[inputs.NONFINITE],
    reads=[inputs.BAD_GRADIENTS, inputs.INVALID_LOGPROBS],
    needs_text="reward, loss or grad_norm",
    for_rows=1,
    headline="Some values are NaN or infinite",
    advice="Look for a division by 0 in the grader or the advantages, an empty mask, or a float16 "
    "overflow. A skipped update learns nothing.",
    rule="A reward, a loss, the entropy or the KL to the reference model is NaN or infinite, "
    f"even if the means skip that value. For gradients, it takes {MIN_BAD_GRADIENTS} of "
    f"{SCALER_ROWS} rows, because float16's loss scaler skips a few updates by design. For "
    f"log-probs, it takes {MIN_INVALID_LOGPROBS:.0%} of the tokens in each of "
    f"{INVALID_LOGPROB_ROWS} rows.",
    why="Either the weights are being destroyed, or updates are skipped and nothing is learnt.",
    mute_if="NaN is how your grader abstains. `sample_mask` is the better way to say that",
)


def _blowup(rows: Rows) -> Symptom | None:
    limits = ("ref_kl", MIN_KL_FACTOR, MIN_KL), ("grad_norm", MIN_GRADIENT_FACTOR, 0.0)
    for key, factor, least in limits:
        series = rows.series(key)
        if len(earlier := series.chunks_before(5)) < 1:
            continue
        latest = sorted(series.values[-5:])[-MIN_HIGH_ROWS]
        if rows.alarm and rows.alarm.place["key"] == key:
            before, latest = rows.alarm.estimate["before"], 2 * latest
        else:
            before = quantile((chunk.top for chunk in earlier), 0.7)
        if latest <= max(factor * before, least) or (not least and _had_no_signal(rows, before)):
            continue
        since, _ = series.change(before, min(latest, 2 * max(factor * before, least)))
        name = "reference KL" if key == "ref_kl" else "gradient norm"
        text = f"The {name} rose {from_to(before, series.median(5))}, and stays there."
        return symptom(text, since, before, series.median(5), where={"key": key})
    return None


def _had_no_signal(rows: Rows, norm: float) -> bool:
    """A gradient that wakes with the rewards has not blown up."""
    chunks = rows.series(inputs.NO_SIGNAL).chunks_before(5)
    return norm <= 0 or (bool(chunks) and quantile((each.mean for each in chunks), 0.3) > 0.8)


KL_GRAD_BLOWUP = Check(
    "kl_grad_blowup",
    _blowup,
    needs=["ref_kl", "grad_norm"],
    reads=[inputs.NO_SIGNAL],
    needs_text="ref_kl or grad_norm",
    severity="error",
    min_rows=CHUNK_ROWS + 5,
    for_rows=1,
    headline="The reference KL or the gradient norm has blown up",
    advice="Go back to a checkpoint from before, and lower the learning rate. Then check the gap "
    "between sampler and trainer.",
    rule=f"In {MIN_HIGH_ROWS} of 5 rows, the gradient norm is {MIN_GRADIENT_FACTOR:g} times "
    f"its usual peaks, or the KL to the reference model is {MIN_KL_FACTOR:g} times its "
    f"usual peaks and above {MIN_KL:g}. Single spikes do not count.",
    why="The updates have become unstable, and gradient clipping only hides that.",
    mute_if="you changed the scale of the loss in mid-run",
)
