"""The policy's entropy rises severalfold, or vanishes before the task is solved."""

from rlmetrics._health.check import Check, Rows, Symptom, from_to, symptom
from rlmetrics._health.checks.rewards import REWARD_SPREADS, reward_spread, scale_of
from rlmetrics._health.checks.signal import is_solved
from rlmetrics._health.series import CHUNK_ROWS, quantile

MIN_FACTOR = 3.0  # healthy entropies double, as when the prompts change
MIN_RISE = 0.7  # in nats; a low entropy triples by chance

# Healthy runs lose nine tenths of their entropy and end near 0.03 nats, but gain reward for it.
MAX_LEFT, MAX_ENTROPY = 0.08, 0.1  # a share of the earlier level, and nats
MAX_LEFT_WITH_GAIN = 0.02  # below this share, a policy can learn no more
MIN_QUICK_SIGMAS = 4.5  # for five rows to be enough; a noisy entropy must stay low for twenty
MIN_GAIN = 0.5  # of the reward's range, above its lowest level


def _explosion(rows: Rows) -> Symptom | None:
    entropy = rows.series("entropy")
    if rows.alarm:
        before, easing = rows.alarm.estimate["before"], 1.5
    elif earlier := entropy.chunks_before(CHUNK_ROWS):
        before, easing = quantile((chunk.median for chunk in earlier), 0.25), 1.0
    else:
        return None
    latest = quantile(entropy.values[-CHUNK_ROWS:], 0.7 if rows.alarm else 0.3)
    if latest * easing < max(MIN_FACTOR * before, before + MIN_RISE):
        return None
    since, after = entropy.change(before, latest)
    return symptom(f"The entropy rose {from_to(before, after)} nats.", since, before, after)


ENTROPY_EXPLOSION = Check(
    "entropy_explosion",
    _explosion,
    needs=["entropy"],
    severity="error",
    min_rows=2 * CHUNK_ROWS,
    for_rows=1,
    clear_rows=20,
    headline="The entropy has exploded",
    advice="Go back to a checkpoint from before, and lower the learning rate or the entropy bonus.",
    rule=f"The entropy grows {MIN_FACTOR:g} times, and by at least {MIN_RISE:g} nats.",
    why="The policy is drifting toward random text, and the reward usually follows.",
    mute_if="you raised the temperature in mid-run",
)


def _collapse(rows: Rows) -> Symptom | None:
    entropy, reward = rows.series("entropy"), rows.series("reward")
    before, latest = (
        entropy.high.mean,
        entropy.median(5) / 2 if rows.alarm else max(entropy.values[-5:]),
    )
    if not 0 <= latest < min(MAX_LEFT * before, MAX_ENTROPY) or not reward.low.rows:
        return None
    if not rows.alarm and -entropy.sigmas(entropy.high, 5) < MIN_QUICK_SIGMAS:
        latest = max(entropy.values[-20:])
        if latest >= MAX_LEFT * before:
            return None
    gain = reward.low.mean + MIN_GAIN * scale_of(reward, reward_spread(rows) / 2)
    has_gained = reward.mean(5) > gain
    if not has_gained and reward.high.mean > gain and not rows.alarm:
        # What the entropy lost while the reward rose is no part of the reward's later fall.
        before = max(chunk.median for chunk in entropy.chunks[-4:])
        if latest >= MAX_LEFT * before:
            return None
    if has_gained and (latest > MAX_LEFT_WITH_GAIN * before or is_solved(rows, is_standing=True)):
        return None
    if rows["reward_max"] and is_solved(rows, is_standing=True):
        return None
    since, after = entropy.change(2 * MAX_LEFT * before, latest)
    text = f"The entropy fell {from_to(before, after)} nats, and the task is not solved."
    return symptom(text, since, before, after)


ENTROPY_COLLAPSE = Check(
    "entropy_collapse",
    _collapse,
    needs=["entropy"],
    reads=["reward_max", *REWARD_SPREADS],
    requires=["reward"],
    min_rows=CHUNK_ROWS + 5,
    for_rows=1,
    headline="The policy has stopped exploring",
    advice="Lower the learning rate. Then raise `clip_high`, or add an entropy bonus.",
    rule=f"The entropy falls below {MAX_ENTROPY:g} nats and below {MAX_LEFT:.0%} of its "
    "earlier level, with no gain in reward. With a gain, it must fall below "
    f"{MAX_LEFT_WITH_GAIN:.0%} while the task is unsolved.",
    why="A policy that always writes the same thing cannot find anything better.",
    mute_if="the best reward cannot be reached, and the policy has converged below it",
)
