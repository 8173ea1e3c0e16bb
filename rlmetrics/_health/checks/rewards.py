"""The reward falls, or it holds while what it was meant to measure falls."""

import math
import re
from typing import NamedTuple

from rlmetrics._health.check import PART, Check, Rows, Symptom, from_to, symptom
from rlmetrics._health.inputs import PASS_RATE, SPREAD
from rlmetrics._health.series import CHUNK_ROWS, Series, quantile

# A reward has no natural zero or unit. So a drop is measured against the range that the run has
# covered, or against the spread of single rewards if that is larger.
MIN_DROP = 0.4  # healthy runs dip by a quarter of that scale, as between epochs
MIN_STANDING_DROP = 0.2  # the alarm clears only once half of the least drop is regained
# A sudden fall shows within a few rows, where a few hard prompts could fake it. A slow or noisy
# one needs more rows. Both limits allow for testing at every row of a long run.
SHORT_ROWS, MIN_SHORT_SIGMAS = 4, 6.0
LONG_ROWS, MIN_LONG_SIGMAS = 20, 4.5
MIN_PART_RISE = 0.5  # of the other part's fall; a smaller rise does not pay for it
MIN_PART_FALL = 0.25  # of the other part's rise; a minor part may well give way to a major one

# Longer and better answers lower such a part by right.
_COST = re.compile("length|overlong|brevity|penalty|kl", re.IGNORECASE)
# Such a part is the task itself, and never a minor one.
TASK = re.compile("correct|acc|answer|success|pass|solve|outcome|test", re.IGNORECASE)


class Change(NamedTuple):
    since: int
    before: float
    after: float


def scale_of(series: Series, spread: float = 0.0) -> float:
    return max(series.high.mean - series.low.mean, spread, 2 * series.noise)


def fall(
    series: Series, spread: float = 0.0, *, is_standing: bool = False, among: int = 1
) -> Change | None:
    """Whether the latest rows lie far below the highest level, and beyond the series' own noise.

    Of `among` slices, chance takes one further out than it takes a single series.
    """
    high, scale = series.high, scale_of(series, spread)
    if not high.rows:
        return None
    limits = (SHORT_ROWS, MIN_SHORT_SIGMAS), (LONG_ROWS, MIN_LONG_SIGMAS)
    for rows, sigmas in ((LONG_ROWS // 2, 0.0),) if is_standing else limits:
        after = series.mean(rows)
        if high.mean - after <= scale * (MIN_STANDING_DROP if is_standing else MIN_DROP):
            continue
        # A bad row or two, as from a grader that timed out, is no fall.
        usual = max(series.values[-rows:]) if rows == SHORT_ROWS else series.median(rows)
        is_lasting = is_standing or high.mean - usual > (high.mean - after) / 2
        least = sigmas and math.sqrt(sigmas**2 + 2 * math.log(among))
        if is_lasting and series.rows_since(high) > rows and -series.sigmas(high, rows) >= least:
            since, after = series.change(high.mean, after, series.rows_since(high))
            return Change(since, high.mean, after)
    return None


REWARD_SPREADS = ("reward_std", SPREAD)  # what `reward_spread` reads


def reward_spread(rows: Rows) -> float:
    return rows.series("reward_std" if rows.is_slice else SPREAD).high.mean


def _collapse(rows: Rows) -> Symptom | None:
    reward, spread = rows.series("reward"), reward_spread(rows)
    found = fall(reward, spread, is_standing=bool(rows.alarm))
    if found and rows.is_slice and not rows.alarm:
        found = fall(reward, spread, among=len(rows.across("by_", "reward")))
    if not found or (not rows.alarm and _belongs_elsewhere(rows, found)):
        return None
    return symptom(f"The reward fell {from_to(found.before, found.after)}.", *found)


def _belongs_elsewhere(rows: Rows, found: Change) -> bool:
    """A fall of few slices is theirs. One of most slices is the run's, if it soon shows there.

    If no slice has fallen, only their mix has changed.
    """
    axes: dict[str, list[Series]] = {}
    for name, series in rows.across("by_", "reward").items():
        if series.high.rows and series.steps[-1] >= found.since:
            axes.setdefault(name.partition("/")[0], []).append(series)

    def are_few(slices: list[Series]) -> bool:
        changes = (each.mean(SHORT_ROWS) - each.high.mean for each in slices)
        return quantile(changes, 0.5) > (found.after - found.before) / 3

    def is_mix(slices: list[Series]) -> bool:
        span = max(SHORT_ROWS, sum(step >= found.since for step in rows.series("reward").steps))
        least = min(each.mean(span) - each.high.mean for each in slices)
        levels = [each.high.mean for each in slices]
        drop = found.before - found.after
        return max(levels) - min(levels) > drop and least > -drop / 2

    if not rows.is_slice:
        return any(is_mix(x) or (are_few(x) and any(map(fall, x))) for x in axes.values())
    own = rows.series("reward")
    is_new = found.since > own.steps[-2 * SHORT_ROWS]
    return is_new and not any(are_few(slices) for slices in axes.values() if own in slices)


REWARD_COLLAPSE = Check(
    "reward_collapse",
    _collapse,
    needs=["reward"],
    reads=REWARD_SPREADS,
    severity="error",
    min_rows=CHUNK_ROWS + 2,
    for_rows=1,
    per_slice=True,
    headline="The reward has collapsed",
    advice="Go back to a checkpoint from before, and lower the learning rate. If it fell at once, "
    "check the grader, the data and the loaded weights.",
    rule=f"The reward falls by {MIN_DROP:.0%} of the range that it has covered, or of the "
    "spread of single rewards if that is larger. The fall must stand out from the run's "
    f"noise over {SHORT_ROWS} or {LONG_ROWS} rows. A change in the mix of slices does "
    "not count.",
    why="The policy has lost what it had learnt, and most runs do not recover.",
    mute_if="a curriculum makes the task harder on purpose",
)


def _hack(rows: Rows) -> Symptom | None:
    is_standing, reward = bool(rows.alarm), rows.series("reward")
    parts = rows.across(PART, "reward_part")
    passes = rows.series(PASS_RATE) if rows[PASS_RATE] else rows.series("pass_at_1")
    fewer = fall(passes, is_standing=is_standing)
    fallen = {
        name: found
        for name, part in parts.items()
        if len(parts) > 1
        and not _COST.search(name)
        and (found := fall(part, is_standing=is_standing))
    }
    # With verdicts that hold, a part that falls is a trade that the reward was meant to make.
    if not fewer and (not fallen or (rows[PASS_RATE] and has_gained(passes))):
        return None
    name = max(fallen, key=lambda n: fallen[n].before - fallen[n].after, default="")
    main = fallen[name] if name else fewer
    assert main is not None
    # A reward that fell with the rest, and has just come back, has not held.
    spans = SHORT_ROWS, max(SHORT_ROWS, sum(step >= main.since for step in reward.steps))
    if not reward.high.rows or not all(_holds(reward, reward_spread(rows), n) for n in spans):
        return None
    rises = {n: _rise(part, reward) for n, part in parts.items() if n not in fallen}
    risen = max(rises, key=lambda n: rises[n][1] - rises[n][0], default="")
    gain, loss = rises[risen][1] - rises[risen][0] if risen else 0, main.before - main.after
    pays = gain > (MIN_PART_RISE * loss if name else 0)
    if not fewer and not (pays and (TASK.search(name) or loss >= MIN_PART_FALL * gain)):
        return None
    facts = [f"the part `{name}` fell {from_to(main.before, main.after)}"] if name else []
    facts += [f"the pass rate fell {from_to(fewer.before, fewer.after)}"] if fewer else []
    paid = f" The part `{risen}` rose {from_to(*rises[risen])}." if pays else ""
    level = f"{reward.mean(SHORT_ROWS):.3g}"
    return symptom(f"The reward holds at {level}, but {' and '.join(facts)}.{paid}", *main)


def _holds(reward: Series, spread: float, rows: int) -> bool:
    """It has not gone down with the rest: by neither a sure nor a sizeable amount."""
    drop = reward.high.mean - reward.mean(rows)
    is_small = drop < MIN_STANDING_DROP * scale_of(reward, spread)
    return is_small or (reward.sigmas(reward.high, rows) > -1)


def has_gained(series: Series) -> bool:
    return bool(series.low.rows) and series.sigmas(series.low, LONG_ROWS) > MIN_LONG_SIGMAS


def _rise(part: Series, reward: Series) -> tuple[float, float]:
    """A part's lowest level and its latest. One that came in later paid nothing before."""
    is_new = part.first_step > reward.first_step
    after, low = part.mean(SHORT_ROWS), part.low
    if is_new:
        return 0.0, after
    sigmas = max(part.sigmas(low, rows) for rows in (SHORT_ROWS, LONG_ROWS)) if low.rows else 0
    return low.mean if sigmas >= MIN_SHORT_SIGMAS else after, after


REWARD_HACK = Check(
    "reward_hack",
    _hack,
    needs=[PASS_RATE, "pass_at_1", "health/parts"],
    reads=["reward_part", *REWARD_SPREADS],
    requires=["reward"],
    needs_text="passed or two reward parts",
    severity="error",
    min_rows=CHUNK_ROWS + 2,
    for_rows=2,
    headline="The reward no longer measures the task",
    advice="Read some samples with a high reward, and lower or cap what they are paid for.",
    rule="The reward holds or rises while the pass rate falls, or while one reward part "
    "falls and another rises. A part that is named like a length or KL penalty may "
    "fall. Give `passed` with the rewards, so that an intended trade-off can be told "
    "from a hack.",
    why="The policy is paid for something other than the task, and the reward curve hides that.",
    mute_if="one reward part is meant to give way to another",
)
