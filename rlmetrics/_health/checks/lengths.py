"""Samples that hit the length limit, grow while the reward falls, or shrink to a fraction."""

from rlmetrics._health.check import Check, Rows, Symptom, from_to, symptom
from rlmetrics._health.checks.rewards import REWARD_SPREADS, has_gained, reward_spread, scale_of
from rlmetrics._health.inputs import LENGTH
from rlmetrics._health.series import CHUNK_ROWS, WINDOW, Chunk, Level, Series, quantile

# Runs that are half truncated still learn, and an untrained model may start at three quarters. A
# row may also hold a single prompt. So the lower the share, the longer it must last.
MIN_SHARE_IN_WINDOW, MIN_STANDING_SHARE = 0.68, 0.5
SOME_ROWS, MIN_SHARE_IN_SOME = 20, 0.8
FEW_ROWS, MIN_SHARE_IN_FEW = 6, 0.97
MANY_SAMPLES, MIN_SHARE_OF_MANY = 32, 0.88  # in those few rows
MIN_ROWS_AT_LIMIT = 4  # of the last 16, with the very same mean, in a log without a truncation key

MIN_GROWTH, MIN_GROWTH_SIGMAS = 1.5, 5.0  # healthy lengths grow fourfold, but the reward with them
MIN_REWARD_DROP, MIN_REWARD_SIGMAS = 0.25, 4.0  # less than a collapse, since the length agrees

MAX_SHRUNK = 0.4  # of the earlier length; healthy runs halve theirs
MIN_SHRINK_SIGMAS = 4.5  # with one prompt a row, five short ones in succession are chance


def _truncated(rows: Rows) -> Symptom | None:
    share = rows.series("truncation_rate")
    if not share.rows:
        return _at_limit(rows.series(LENGTH), bool(rows.alarm))
    has_many = rows.latest.get("num_samples", 0) >= MANY_SAMPLES
    limits = {
        FEW_ROWS: MIN_SHARE_OF_MANY if has_many else MIN_SHARE_IN_FEW,
        SOME_ROWS: MIN_SHARE_IN_SOME,
        WINDOW: MIN_SHARE_IN_WINDOW,
    }
    if rows.alarm:
        limits = {min(share.rows, 2 * FEW_ROWS): MIN_STANDING_SHARE}
    elif share.mean(FEW_ROWS) < MIN_STANDING_SHARE:
        return None
    count = next(
        (n for n, least in limits.items() if share.rows >= n and share.mean(n) >= least), 0
    )
    # A run that learns at the mildest share is about to end its samples by itself.
    if not count or (count == WINDOW and has_gained(rows.series("reward"))):
        return None
    since, after = share.change(MIN_STANDING_SHARE / 2, share.mean(count))
    before = share.low.mean if share.low.rows else None
    return symptom(f"{after:.0%} of the samples are cut off.", since, before, after)


def _at_limit(length: Series, is_standing: bool) -> Symptom | None:
    """Means that keep coming back to one round maximum are those of truncated samples."""
    limit = length.most
    if (limit % 64 and limit % 50) or length.rows < 16 or length.mean(16) < 0.9 * limit:
        return None
    if len(set(length.values)) < 3 and not is_standing:  # prompts with fixed lengths took turns
        return None
    if length.values[-16:].count(limit) < MIN_ROWS_AT_LIMIT:
        return None
    text = f"Every sample of many rows has {limit:,.0f} tokens, which looks like the length limit."
    since, after = length.change(0.8 * limit, limit)
    return symptom(text, since, length.low.mean, after)


TRUNCATED = Check(
    "truncated",
    _truncated,
    needs=["truncation_rate", LENGTH],
    reads=["reward"],
    requires=["truncation_rate"],
    min_rows=FEW_ROWS,
    for_rows=1,
    per_slice=True,
    headline="Most samples end at the length limit",
    advice="Raise the limit, and check that the model can write its stop token.",
    rule=f"Nearly all samples end at the length limit for {FEW_ROWS} rows, "
    f"{MIN_SHARE_IN_SOME:.0%} for {SOME_ROWS} rows, or {MIN_SHARE_IN_WINDOW:.0%} for 40 "
    "rows with no gain in reward. In a log without a truncation key, the sign is a mean "
    "length that keeps returning to one round maximum.",
    why="A cut-off sample has no answer, so the reward teaches brevity and not the task.",
    mute_if="the limit is intended, as for answers of 16 tokens",
)


def _blowup(rows: Rows) -> Symptom | None:
    length, reward = rows.series(LENGTH), rows.series("reward")
    earlier = length.chunks_before(16)[-4:]
    if not earlier or reward.rows_since(reward.high) <= 16:
        return None
    before = rows.alarm.estimate["before"] if rows.alarm else min(_level(earlier), length.mean(40))
    after, easing = length.mean(16), 2 if rows.alarm else 1
    if after < (1 + (MIN_GROWTH - 1) / easing) * before:
        return None
    grows = length.sigmas(Level(before, 32), 16) >= MIN_GROWTH_SIGMAS / easing
    least = MIN_REWARD_DROP / easing * scale_of(reward, reward_spread(rows))
    falls = reward.high.mean - reward.mean(16) > least
    if not (grows and falls and -reward.sigmas(reward.high, 16) >= MIN_REWARD_SIGMAS / easing):
        return None
    since, after = length.change(before, after)
    text = (
        f"The mean length grew {from_to(before, after)} tokens, while the reward fell "
        f"{from_to(reward.high.mean, reward.mean(16))}."
    )
    return symptom(text, since, before, after)


def _level(chunks: tuple[Chunk, ...]) -> float:
    return sum(chunk.mean for chunk in chunks) / len(chunks)


LENGTH_BLOWUP = Check(
    "length_blowup",
    _blowup,
    needs=[LENGTH],
    reads=REWARD_SPREADS,
    requires=["reward"],
    min_rows=3 * CHUNK_ROWS,
    for_rows=2,
    headline="Samples grow longer while the reward falls",
    advice="Read the longest samples for loops or gibberish, and check how the loss is averaged "
    "over tokens.",
    rule=f"The mean length grows {MIN_GROWTH:g} times while the reward falls. Growth with a "
    "steady or rising reward is healthy.",
    why="The policy is often looping or writing gibberish, and each step costs more.",
    mute_if="harder prompts come later on purpose",
)


def _shrunk(rows: Rows) -> Symptom | None:
    length = rows.series(LENGTH)
    latest = max(length.values[-5:])
    if latest > 2 * MAX_SHRUNK * length.high.mean:
        return None
    if rows.alarm:
        before = rows.alarm.estimate["before"]
    elif earlier := length.chunks_before(5):
        before = quantile((chunk.median for chunk in earlier), 0.3)  # not that of a blow-up
    else:
        return None
    if latest >= MAX_SHRUNK * (2 if rows.alarm else 1) * before or _pays(rows):
        return None
    if not rows.alarm and -length.sigmas(Level(before, WINDOW), 5) < MIN_SHRINK_SIGMAS:
        return None
    since, after = length.change(before, latest)
    return symptom(f"The mean length fell {from_to(before, after)} tokens.", since, before, after)


def _pays(rows: Rows) -> bool:
    """Whether the reward has risen while the samples shrank, as when the model learns to stop."""
    reward, length = rows.series("reward"), rows.series(LENGTH)
    pairs = zip(reversed(length.chunks), reversed(reward.chunks), strict=False)
    now = length.mean(5)
    before = next((r.mean for each, r in pairs if MAX_SHRUNK * each.median > now), None)
    if before is None:
        return bool(rows.alarm is None and reward.chunks)
    least = MIN_REWARD_DROP * scale_of(reward, reward_spread(rows))
    return reward.mean(5) - before > max(least, 2 * reward.noise)


LENGTH_COLLAPSE = Check(
    "length_collapse",
    _shrunk,
    needs=[LENGTH],
    reads=["reward", *REWARD_SPREADS],
    min_rows=CHUNK_ROWS + 5,
    for_rows=1,
    per_slice=True,
    headline="Samples have shrunk to a fraction of their length",
    advice="Read a few samples. Check the length limit, the stop strings and any length penalty.",
    rule=f"The mean length drops below {MAX_SHRUNK:.0%} of its earlier level, with no gain in "
    "reward.",
    why="The policy has stopped reasoning or calling tools, or something cuts its replies short.",
    mute_if="short answers are the aim",
)
